"""What this package needs of a request and its reply. The worker provides both."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

JSON = "application/json"
EVENT_STREAM = "text/event-stream"
CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"


class Incoming(Protocol):
    id: str
    path: str
    headers: dict[str, str]
    body: bytes
    payload: Any
    """The parsed body, or None if it is no JSON."""

    def scope(self) -> dict[str, Any]:
        """The request as ASGI describes it."""


class Outgoing(Protocol):
    """Once it has ended, for whatever reason, it ignores what it is given."""

    ended: bool

    def start(self, status: int, content_type: str, headers: Mapping[str, str]) -> None: ...

    def write(self, data: bytes, last: bool = False) -> None: ...

    def whole(self, status: int, content_type: str, body: bytes) -> None: ...

    def fail(self, error: BaseException) -> None:
        """Ends this reply alone, with an error."""

    def event_writer(self) -> Callable[[bytes], None]:
        """The cheapest way to send whole events, after the first has gone through `write`."""
