"""Errors whose message is meant for the user."""

import json
from collections.abc import Mapping
from http import HTTPStatus
from pathlib import Path
from typing import Any

KeyPath = tuple[str, ...]


class TsvllmError(Exception):
    """Something failed for a reason that the message gives in full."""

    exit_code = 1


class ConfigError(TsvllmError):
    """A file or an option is wrong. `key` leads to the setting at fault, if there is one."""

    exit_code = 2

    def __init__(self, problem: str, key: KeyPath = (), where: str = "") -> None:
        super().__init__(f"{where}: {problem}" if where else problem)
        self.problem = problem
        self.key = key


# The names of errors by their status. The plugin reads this file too.
_TYPES_FILE = Path(__file__).parent / "frontend" / "java" / "tsvllm" / "error_types.json"
_TYPES: dict[str, dict[str, str]] = json.loads(_TYPES_FILE.read_bytes())


class RequestError(TsvllmError):
    """Ends one request with this HTTP status and an OpenAI error body."""

    # Whether the model is down or full, and the request is not at fault, so a fallback may answer.
    is_unavailable = False

    def __init__(
        self, message: str, status: int = 400, *, headers: Mapping[str, str] | None = None
    ) -> None:
        if not 400 <= status <= 599:
            raise ValueError(f"an error's status is from 400 to 599, not {status}")
        super().__init__(message)
        self.status = int(status)
        self.headers = dict(headers or {})


class ModelError(RequestError):
    """An error that vLLM has worded. Unless a hook catches it, the client gets `body` as it is."""

    def __init__(self, body: bytes, status: int, headers: Mapping[str, str]) -> None:
        super().__init__(body.decode(errors="replace"), status, headers=headers)
        self.body = body

    @property
    def message(self) -> str:
        return message_in(str(self))


def message_in(body: str) -> str:
    """The message of an error in any API's shape, TorchServe's or FastAPI's; or else all of it."""
    try:
        found = json.loads(body)
    except (ValueError, RecursionError):
        return body
    for name in ("response", "error", "detail", "message"):
        found = found.get(name) or found if isinstance(found, dict) else found
    return found.encode(errors="replace").decode() if isinstance(found, str) else body


def _error_type(api: str, status: int) -> str:
    if listed := _TYPES[api].get(str(status)) or _TYPES[api].get(f"{status // 100}xx"):
        return listed
    try:
        return HTTPStatus(status).phrase.title().replace(" ", "") + "Error"
    except ValueError:
        return "Error"


def openai_body(error: RequestError) -> dict[str, Any]:
    return {
        "error": {
            "message": str(error),
            "type": _error_type("openai", error.status),
            "param": None,
            "code": error.status,
        }
    }


def anthropic_body(error: RequestError) -> dict[str, Any]:
    kind = _error_type("anthropic", error.status)
    return {"type": "error", "error": {"type": kind, "message": str(error)}}
