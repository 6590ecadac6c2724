"""Turns a request's parameters into vLLM's SamplingParams."""

import dataclasses
import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import msgspec

from tsvllm.config import Limits
from tsvllm.config.text import nearest
from tsvllm.engine.generation.request import read_packed
from tsvllm.engine.requests.owner import OWNER
from tsvllm.errors import RequestError

# vLLM's bookkeeping, or options for outputs that Triton's protocol does not have.
_NOT_FOR_CLIENTS = {"output_kind", "skip_clone", "output_text_buffer_length", "flat_logprobs"}
_NOT_FOR_CLIENTS |= {"prompt_logprob_token_ids", "prompt_logprob_start"}
_NOT_FOR_CLIENTS |= {"routed_experts_prompt_start"}
# Each is searched for after every token, on the loop that serves all requests.
MAX_STOP_STRINGS = 256
_MAX_BIAS = 100.0


@cache
def _types() -> dict[str, Any]:
    from vllm.sampling_params import SamplingParams

    return {
        field.name: field.type
        for field in msgspec.structs.fields(SamplingParams)
        if not field.name.startswith("_") and field.name not in _NOT_FOR_CLIENTS
    }


def sampling_params(parameters: Mapping[str, Any], limits: Limits) -> Any:
    """SamplingParams checks few types, and a wrong one would fail in the engine's process."""
    from vllm.sampling_params import SamplingParams

    if owner := OWNER.get():
        preset = {name: value for name, value in owner.preset_fields.items() if name in _types()}
        parameters = {**preset, **parameters}
    values = {
        name: _value(name, value, limits)
        for name, value in parameters.items()
        if name != "lora_name"
    }
    if values.get("n", 1) > limits.max_n:
        raise RequestError(f"'n' must be at most {limits.max_n} (limits.max_n), not {values['n']}")
    if isinstance(values.get("stop"), list) and len(values["stop"]) > MAX_STOP_STRINGS:
        raise RequestError(f"'stop' takes at most {MAX_STOP_STRINGS} strings")
    if biases := values.get("logit_bias"):
        values["logit_bias"] = {k: max(-_MAX_BIAS, min(v, _MAX_BIAS)) for k, v in biases.items()}
    return SamplingParams(**values)


def _value(name: str, value: Any, limits: Limits) -> Any:
    if name not in _types():
        advice = nearest(name[:100], [*_types(), "lora_name"])
        raise RequestError(f"unknown parameter '{name[:100]}'. {advice}")
    if name == "structured_outputs" and value is not None:
        return _structured_outputs(value, limits)
    if name in ("logprobs", "prompt_logprobs") and isinstance(value, bool):
        return int(value)
    try:
        value = msgspec.convert(value, _types()[name], str_keys=True)
    except msgspec.ValidationError:
        try:
            # Triton's own sample client sends numbers as strings.
            value = msgspec.convert(value, _types()[name], str_keys=True, strict=False)
        except msgspec.ValidationError as error:
            raise RequestError(f"bad value for parameter '{name}': {error}") from None
    if not _in_range(value):
        raise RequestError(f"bad value for parameter '{name}': a number is out of range")
    return value


def _in_range(value: Any) -> bool:
    if isinstance(value, dict):
        return _in_range([*value, *value.values()])
    if isinstance(value, list):
        return all(map(_in_range, value))
    if isinstance(value, float):
        return math.isfinite(value)
    return not isinstance(value, int) or -(2**63) <= value < 2**63


def _structured_outputs(value: Any, limits: Limits) -> Any:
    from vllm.sampling_params import StructuredOutputsParams

    if isinstance(value, str):
        value = read_packed(value, "structured_outputs", limits)
    if not isinstance(value, dict):
        raise RequestError("'structured_outputs' must hold a JSON object")
    known = [field.name for field in dataclasses.fields(StructuredOutputsParams) if field.init]
    for key in value:
        if key not in known:
            advice = nearest(key[:100], known)
            raise RequestError(f"unknown key '{key[:100]}' in 'structured_outputs'. {advice}")
    try:
        return StructuredOutputsParams(**value)
    except ValueError as error:
        raise RequestError(f"bad value for parameter 'structured_outputs': {error}") from None
