"""Runs one request through an ASGI app, in process."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from tsvllm.worker.pipeline.reply import EVENT_STREAM, Reply

Message = dict[str, Any]
App = Callable[..., Awaitable[None]]
Editor = Callable[[bytes, str], Awaitable[bytes]]
# How long an app may take to wind down by itself after a hang-up.
_GRACE_S = 0.2


async def run(app: App, scope: Message, body: bytes, reply: Reply, edit: Editor | None) -> None:
    """`edit` may rewrite each successful body, or each piece of a stream."""
    hung_up = asyncio.Event()
    unread = [{"type": "http.request", "body": body, "more_body": False}]
    held: list[bytes] = []
    content_type = ""
    edit_failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def receive() -> Message:
        if unread:
            return unread.pop()
        await hung_up.wait()
        return {"type": "http.disconnect"}

    async def send(message: Message) -> None:
        nonlocal content_type
        if reply.ended or edit_failure.done():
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
        data = b"".join(held)
        held.clear()
        if edit and data and reply.status < 400:
            try:
                data = await edit(data, content_type)
            except Exception as error:  # raised through vLLM, it would be rewrapped or swallowed
                edit_failure.set_exception(error)
                return
        reply.write(data, last)

    # vLLM's routes start tasks that a cancel would orphan, and that a hang-up ends.
    task = asyncio.ensure_future(app(scope, receive, send))
    try:
        done, _ = await asyncio.wait((task, edit_failure), return_when=asyncio.FIRST_COMPLETED)
        (edit_failure if edit_failure in done else task).result()
    finally:
        hung_up.set()
        if not task.done():
            task.get_loop().call_later(_GRACE_S, task.cancel)
        task.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
