"""Runs one request through an ASGI app, in process."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from tsvllm.engine.exchange import EVENT_STREAM, Outgoing
from tsvllm.errors import RequestError

Message = dict[str, Any]
App = Callable[..., Awaitable[None]]
_REPLY = "tsvllm.reply"
# How long an app may take to wind down by itself after a hang-up.
_GRACE_S = 0.2


async def run(app: App, scope: Message, body: bytes, reply: Outgoing) -> None:
    hung_up = asyncio.Event()
    unread = [{"type": "http.request", "body": body, "more_body": False}]
    held: list[bytes] = []
    content_type = ""

    async def receive() -> Message:
        if unread:
            return unread.pop()
        await hung_up.wait()
        return {"type": "http.disconnect"}

    async def send(message: Message) -> None:
        nonlocal content_type
        if reply.ended:
            return
        if message["type"] == "http.response.start":
            headers = {
                k.decode("latin-1").lower(): v.decode("latin-1") for k, v in message["headers"]
            }
            content_type = headers.pop("content-type", "")
            reply.start(message["status"], content_type, headers)
            return
        held.append(message.get("body", b""))
        last = not message.get("more_body", False)
        if not (last or content_type.startswith(EVENT_STREAM)):
            return
        reply.write(b"".join(held), last)
        held.clear()

    # vLLM's routes start tasks that a cancel would orphan, and that a hang-up ends.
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

    def __init__(self, app: App) -> None:
        self._app = app

    async def __call__(self, scope: Message, receive: Any, send: Any) -> None:
        path = scope["path"].removeprefix(scope["root_path"])
        try:
            await self._app(scope | {"path": path}, receive, send)
        except RequestError as error:
            scope[_REPLY].fail(error)
