"""Reads a generate request, from Triton's JSON body or from its tensors."""

from collections.abc import Mapping
from typing import Any

from tsvllm.config import Limits
from tsvllm.engine.generation.request import GenerateRequest, Values, parse_strictly, read_packed
from tsvllm.errors import RequestError
from tsvllm.triton.protocol.tensors import EXTRAS, INPUTS, Tensor

_INPUTS = {tensor.name: tensor for tensor in INPUTS}
_KINDS = {"STRING": (str, "a string"), "BOOL": (bool, "true or false")}


def read_body(body: bytes) -> tuple[Values, dict[str, Any]]:
    """Splits a JSON body into inputs and request parameters, as Triton's HTTP front end does."""
    fields = parse_strictly(body, "the request body")
    if not isinstance(fields, dict):
        raise RequestError("the request body must be a JSON object")
    if not isinstance(fields.get("id", ""), str):
        raise RequestError("'id' must be a string")
    nested = fields.pop("parameters", {})
    if not isinstance(nested, dict):
        raise RequestError("'parameters' must be a JSON object")
    inputs: Values = {}
    parameters: dict[str, Any] = {}
    for name, value in (*fields.items(), *nested.items()):
        if name in inputs:
            raise RequestError(f"input '{name}' is given twice: at the top and in 'parameters'")
        if name in _INPUTS:
            inputs[name] = _elements(_INPUTS[name], value)
        elif isinstance(value, (str, int, float)):
            parameters[name] = value
        else:
            raise RequestError(
                f"parameter '{name}' has invalid type: it must be a string, a number or a "
                "boolean. Send a list or an object inside the JSON string 'sampling_parameters'."
            )
    return inputs, parameters


def _elements(tensor: Tensor, value: Any) -> list[Any]:
    elements = value if isinstance(value, list) else [value]
    kind, wanted = _KINDS[tensor.kind]
    if not all(isinstance(element, kind) for element in elements):
        advice = " that holds JSON" if tensor.name in ("sampling_parameters", "messages") else ""
        raise RequestError(f"input '{tensor.name}' must be {wanted}{advice}")
    if len(elements) != 1 and not tensor.many:
        raise RequestError(f"input '{tensor.name}' takes one value, not {len(elements)}")
    return elements


def read_request(inputs: Values, parameters: Mapping[str, Any], limits: Limits) -> GenerateRequest:
    def one(name: str, default: Any = None) -> Any:
        return inputs[name][0] if inputs.get(name) else default

    if "embedding_request" in parameters:
        raise RequestError("'embedding_request' is not supported; use /v1/embeddings on tsvllm")
    text, chat, stream = one("text_input"), one("messages"), one("stream", False)
    if (text is None) == (chat is None):
        raise RequestError("exactly one of the inputs 'text_input' and 'messages' is required")
    exclude_input = one("exclude_input_in_output", stream)
    if stream and not exclude_input:
        raise RequestError("When streaming, `exclude_input_in_output` = False is not allowed.")
    sampling = {name: value for name, value in parameters.items() if name != "id"}
    if (packed := one("sampling_parameters")) is not None:
        sampling = read_packed(packed, "sampling_parameters", limits)
        if not isinstance(sampling, dict):
            raise RequestError("'sampling_parameters' must hold a JSON object")
    return GenerateRequest(
        text=text,
        messages=None if chat is None else _messages(read_packed(chat, "messages", limits)),
        images=inputs.get("image", []),
        stream=stream,
        echo="" if exclude_input else text or "",
        extras=frozenset(extra.name for extra in EXTRAS if one(f"return_{extra.name}")),
        parameters=sampling,
    )


def _messages(chat: Any) -> list[dict[str, Any]]:
    if not isinstance(chat, list) or not chat:
        raise RequestError("'messages' must hold a JSON list of at least one message")
    for index, message in enumerate(chat):
        kinds = {k: type(v) for k, v in message.items()} if isinstance(message, dict) else {}
        if kinds != {"role": str, "content": str}:
            raise RequestError(f"'messages[{index}]' must have two strings: 'role' and 'content'")
    return chat
