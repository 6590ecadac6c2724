"""What a generation is asked for, and the JSON that parts of that arrive in."""

import json
from dataclasses import dataclass
from typing import Any

from tsvllm import guards
from tsvllm.config import Limits
from tsvllm.errors import RequestError

# Inputs or outputs, each a flat list under its name.
Values = dict[str, list[Any]]


@dataclass(frozen=True)
class GenerateRequest:
    text: str | None
    messages: list[dict[str, Any]] | None
    images: list[str]
    stream: bool
    echo: str  # what every text_output starts with
    extras: frozenset[str]
    parameters: dict[str, Any]


def read_packed(text: str, name: str, limits: Limits) -> Any:
    """Parses JSON that came inside a string, where the limits on the body could not see it."""
    try:
        guards.parse_json(text.encode(), limits)
    except RequestError as error:
        raise RequestError(f"'{name}': {error}") from None
    return parse_strictly(text, f"'{name}'")


def parse_strictly(text: str | bytes, what: str) -> Any:
    try:
        value = json.loads(text)
        # Python's parser lets through NaN, 1e999 and half a surrogate pair; vLLM takes none.
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except RecursionError:
        raise RequestError(f"{what} is nested too deeply") from None
    except UnicodeError:
        raise RequestError(f"{what} is not valid UTF-8 text") from None
    except ValueError as error:
        raise RequestError(f"{what} is not valid JSON: {error}") from None
    return value
