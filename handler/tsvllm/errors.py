"""Errors whose message is meant for the user."""

from collections.abc import Mapping
from http import HTTPStatus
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


_ERROR_TYPES = {401: "AuthenticationError", 429: "RateLimitError", 500: "InternalServerError"}


class RequestError(TsvllmError):
    """Ends one request with this HTTP status and an OpenAI error body."""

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


def _error_type(status: int) -> str:
    if status in _ERROR_TYPES:
        return _ERROR_TYPES[status]
    try:
        return HTTPStatus(status).phrase.title().replace(" ", "") + "Error"
    except ValueError:
        return "Error"


def openai_body(error: RequestError) -> dict[str, Any]:
    return {
        "error": {
            "message": str(error),
            "type": _error_type(error.status),
            "param": None,
            "code": error.status,
        }
    }


def anthropic_body(error: RequestError) -> dict[str, Any]:
    return {"type": "error", "error": {"type": _error_type(error.status), "message": str(error)}}
