"""A request and its reply as this package sees them, and the way to run one through an ASGI app."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, Protocol

from tsvllm.engine import full_context
from tsvllm.errors import RequestError

JSON = "application/json"
EVENT_STREAM = "text/event-stream"
CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"

Scope = dict[str, Any]
AsgiApp = Callable[..., Awaitable[None]]
_REPLY = "tsvllm.reply"
# How long an app may take to wind down by itself after a hang-up.
_GRACE_S = 0.2


class Incoming(Protocol):
    id: str
    path: str
    headers: dict[str, str]  # their names are in lower case
    payload: Any  # the parsed body, or None if it is not JSON

    def scope(self) -> Scope:
        """The request as ASGI describes it."""


class Outgoing(Protocol):
    """Once it has ended, for whatever reason, it ignores what it is given."""

    ended: bool

    def start(self, status: int, content_type: str, headers: Mapping[str, str]) -> None: ...

    def write(self, data: bytes, last: bool = False) -> None: ...

    def fail(self, error: BaseException) -> None:
        """Ends this reply alone, with an error."""

    def whole(
        self, status: int, content_type: str, body: bytes, headers: Mapping[str, str] | None = None
    ) -> None:
        self.start(status, content_type, headers or {})
        self.write(body, last=True)

    def event_writer(self) -> Callable[[bytes], None]:
        """The cheapest way to send whole events, after the first has gone through `write`."""
        return self.write


class Collector(Outgoing):
    """Takes a reply in place of the client, so that a hook or a check can read it."""

    def __init__(self) -> None:
        self.ended = False
        self.status, self.content_type, self.body = 0, "", b""
        self.headers: dict[str, str] = {}
        self.has_begun = asyncio.Event()
        self._pieces: asyncio.Queue[bytes | BaseException] = asyncio.Queue()

    def start(self, status: int, content_type: str, headers: Mapping[str, str]) -> None:
        self.status, self.content_type, self.headers = status, content_type, dict(headers)

    def write(self, data: bytes, last: bool = False) -> None:
        if not self.ended:
            self.ended = last
            self._pieces.put_nowait(data)
            self.has_begun.set()

    def fail(self, error: BaseException) -> None:
        if not self.ended:
            if not self.has_begun.is_set():
                self.content_type = ""  # so that nobody takes it for a stream
            self.ended = True
            self._pieces.put_nowait(error)
            self.has_begun.set()

    async def pieces(self) -> AsyncIterator[bytes]:
        """Raises the error that has ended the reply, if one has."""
        while not (self.ended and self._pieces.empty()):
            if isinstance(piece := await self._pieces.get(), BaseException):
                raise piece
            yield piece

    async def read_all(self) -> bytes:
        self.body = b"".join([piece async for piece in self.pieces()])
        return self.body


async def run_asgi(app: AsgiApp, scope: Scope, body: bytes, reply: Outgoing) -> None:
    """Runs one request in this process. To cancel this is to hang up."""
    hung_up = asyncio.Event()
    unread = [{"type": "http.request", "body": body, "more_body": False}]
    held: list[bytes] = []
    status, content_type = 0, ""

    async def receive() -> dict[str, Any]:
        if unread:
            return unread.pop()
        await hung_up.wait()
        return {"type": "http.disconnect"}

    async def send(message: dict[str, Any]) -> None:
        nonlocal status, content_type
        if reply.ended:
            return
        if message["type"] == "http.response.start":
            headers = {
                k.decode("latin-1").lower(): v.decode("latin-1") for k, v in message["headers"]
            }
            status, content_type = message["status"], headers.pop("content-type", "")
            reply.start(status, content_type, headers)
            return
        held.append(message.get("body", b""))
        last = not message.get("more_body", False)
        if last and status == 400:
            path = scope["path"].removeprefix(scope["root_path"])
            reply.write(full_context.reword(b"".join(held), path, body, app), last)
        elif last or content_type.startswith(EVENT_STREAM):
            reply.write(b"".join(held), last)
            held.clear()

    # vLLM's routes start tasks of their own. They end those when the client hangs up, but would
    # leave them running if they were cancelled.
    task = asyncio.ensure_future(app(scope | {_REPLY: reply}, receive, send))
    try:
        await asyncio.shield(task)
    finally:
        hung_up.set()
        if not task.done():
            task.get_loop().call_later(_GRACE_S, task.cancel)
        task.add_done_callback(lambda ended: ended.cancelled() or ended.exception())


class InsideVllm:
    """An app of ours as a route of vLLM's app, whose own handlers would reword our errors."""

    def __init__(self, app: AsgiApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Any, send: Any) -> None:
        path = scope["path"].removeprefix(scope["root_path"])
        try:
            await self._app(scope | {"path": path}, receive, send)
        except RequestError as error:
            scope[_REPLY].fail(error)
