"""Hands parsed requests and replies to a user's `preprocess` and `postprocess`."""

import json
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from tsvllm.worker.pipeline.reply import EVENT_STREAM, JSON, dumps


class Request(dict[str, Any]):
    """A request's JSON body, with where it went and how it came."""

    def __init__(
        self, body: Mapping[str, Any], path: str, headers: Mapping[str, str], id: str
    ) -> None:
        super().__init__(body)
        self.path = path
        self.headers = {name: value for name, value in headers.items() if name[:1] != ":"}
        self.id = id
        # Free for the hooks: what `preprocess` leaves here, `postprocess` finds.
        self.state: dict[str, Any] = {}


Preprocess = Callable[[Request], Awaitable[Mapping[str, Any] | None]]
Postprocess = Callable[[dict[str, Any], Request], Awaitable[Mapping[str, Any] | None]]


async def edit_request(preprocess: Preprocess, request: Request) -> bytes:
    result = await preprocess(request)
    if result is not None and result is not request:
        body = dict(_checked(result, "preprocess"))
        request.clear()
        request.update(body)
    return dumps(request)


def _checked(result: object, hook: str) -> Mapping[str, Any]:
    if not isinstance(result, Mapping):
        raise TypeError(f"{hook} must return a dict or None, not {type(result).__name__}")
    return result


class ReplyEditor:
    def __init__(self, postprocess: Postprocess, request: Request) -> None:
        self._postprocess = postprocess
        self._request = request
        self._partial_line = b""

    async def __call__(self, data: bytes, content_type: str) -> bytes:
        if content_type.startswith(JSON):
            return await self._edit(data)
        if not content_type.startswith(EVENT_STREAM):
            return data
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        for index, line in enumerate(lines):
            if line.startswith(b"data: {"):
                lines[index] = b"data: " + await self._edit(line[6:])
        return b"".join(line + b"\n" for line in lines)

    async def _edit(self, text: bytes) -> bytes:
        reply = json.loads(text)
        if not isinstance(reply, dict) or reply.get("error"):
            return text
        result = await self._postprocess(reply, self._request)
        return dumps(reply if result is None else _checked(result, "postprocess"))
