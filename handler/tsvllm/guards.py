"""Refuses a body that is too large or too costly, before it can slow other requests."""

import json
from itertools import accumulate
from typing import Any

import msgspec

from tsvllm.config import Limits
from tsvllm.errors import RequestError

_ALL_BUT_MARKS = bytes(set(range(256)) - set(b'[]{}",'))
_STEP = dict.fromkeys(b"[{", 1) | dict.fromkeys(b"]}", -1)
# Fields that hold one prompt or a list of them.
_PROMPT_FIELDS = ["prompt", "prompt_embeds", "input", "texts", "inputs", "documents", "queries"]
_PROMPT_FIELDS += ["items", "text_1", "text_2", "data_1", "data_2"]
# These routes need a limit on their text. On the others, the model's context length is the limit.
_TOKENIZERS = ("/tokenize", "/v1/messages/count_tokens")
# The fields of a content part that hold media, in OpenAI's API and in Anthropic's.
_MEDIA_FIELDS = ("image_url", "audio_url", "video_url", "input_audio", "source")


class Refusal(RequestError):
    """A request that a limit or a key kept from the model. `reason` labels it in the metrics."""

    def __init__(self, reason: str, message: str, status: int = 400, retry_s: int = 0) -> None:
        super().__init__(message, status, headers={"retry-after": str(retry_s)} if retry_s else {})
        self.reason = reason
        self.is_unavailable = reason in ("max_in_flight", "not_ready")


def _over(what: str, key: str, limits: Limits, status: int = 400) -> Refusal:
    return Refusal(key, f"{what}: the limit is {getattr(limits, key)} (limits.{key}).", status)


def check_size(body: bytes, limits: Limits) -> None:
    if len(body) > limits.max_body_bytes:
        raise _over(f"The body has {len(body)} bytes", "max_body_bytes", limits, 413)


def parse_json(body: bytes, limits: Limits) -> Any:
    """The parsed body, or None for a broken one, which vLLM will describe."""
    try:
        if (encoding := json.detect_encoding(body)) != "utf-8":
            body = body.decode(encoding).encode(errors="surrogatepass")
        _check_shape(body, limits)
        return _parse(body)
    except (ValueError, RecursionError):
        return None


def _parse(body: bytes) -> Any:
    try:
        return msgspec.json.decode(body)
    except ValueError:
        return json.loads(body)  # vLLM's parser, which also takes NaN and half a surrogate pair


def _check_shape(body: bytes, limits: Limits) -> None:
    """Limits depth and size without parsing, since a long parse would stall every stream."""
    if b'\\"' in body:
        body = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = body.translate(None, _ALL_BUT_MARKS)
    if len(marks) < min(limits.max_json_depth, limits.max_json_objects, limits.max_json_values):
        return
    skeleton = b"".join(marks.split(b'"', 4 * limits.max_json_values)[::2])
    if skeleton.count(b",") >= limits.max_json_values:
        raise _over("The JSON has too many values", "max_json_values", limits)
    brackets = skeleton.translate(None, b'",')
    enough = brackets[: 2 * limits.max_json_objects + limits.max_json_depth]
    if max(accumulate(map(_STEP.__getitem__, enough)), default=0) > limits.max_json_depth:
        raise _over("The JSON is nested too deeply", "max_json_depth", limits)
    if brackets.count(b"[") + brackets.count(b"{") > limits.max_json_objects:
        raise _over("The JSON has too many objects and lists", "max_json_objects", limits)


def check_work(payload: dict[str, Any], path: str, limits: Limits) -> None:
    try:
        n = float(payload.get("n") or 1)  # vLLM also takes "128" and 128.0
    except OverflowError:
        n = float("inf")
    except (TypeError, ValueError):
        n = 1
    if n > limits.max_n:
        raise _over("'n' is too large", "max_n", limits)
    if path == "/detokenize" and _count(payload.get("tokens")) > limits.max_detokenize_ids:
        raise _over("There are too many tokens", "max_detokenize_ids", limits, 413)
    if path in _TOKENIZERS and text_size(payload) > limits.max_tokenize_bytes:
        raise _over("There is too much text", "max_tokenize_bytes", limits, 413)
    if path.startswith(("/v1/responses", "/v1/messages", "/v1/decisions")):
        return  # on these routes a list is one conversation, and not several prompts
    fields = ["messages"] if path.endswith("/batch") else _PROMPT_FIELDS
    prompts = max(_count_prompts(payload.get(field)) for field in fields)
    if prompts > 1 and prompts * max(1, n) > limits.max_prompts:
        raise _over("The request has too many prompts, times 'n'", "max_prompts", limits)


def _count_prompts(value: object) -> int:
    """Counts the prompts in a field. A list of token ids is one prompt."""
    return len(value) if isinstance(value, list) and value and type(value[0]) is not int else 1


def _count(value: object) -> int:
    return len(value) if isinstance(value, list) else 0


def text_size(value: object, is_in_messages: bool = True) -> int:
    """The bytes of text in UTF-8, leaving out inline media, which no tokenizer sees.

    Media lies only in the content of messages. Anywhere else, as in a tool's schema or a call's
    arguments, a field of the same name is text.
    """
    if isinstance(value, str):
        return len(value) if value.isascii() else len(value.encode(errors="replace"))
    if isinstance(value, dict):
        return sum(
            text_size(item, is_in_messages and key in ("messages", "content"))
            for key, item in value.items()
            if not (is_in_messages and key in _MEDIA_FIELDS)
        )
    return sum(text_size(item, is_in_messages) for item in value) if isinstance(value, list) else 0
