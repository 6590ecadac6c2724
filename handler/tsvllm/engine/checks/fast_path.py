"""Sends the same requests by vLLM's route and by the fast path, which must give the same bytes."""

import asyncio
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from tsvllm.engine.checks.fake_engine import fake_engine
from tsvllm.engine.exchange import CHAT, COMPLETIONS, JSON, Collector, Scope, run_asgi
from tsvllm.engine.fast_path.service import FastPath
from tsvllm.engine.features import Broken

_ANSWER = 'Hi "서울" 🙂'
_TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
_BY_CHANCE = re.compile(rb'"created":\d+| at 0x\w+')
_TIMEOUT_S = 60


@dataclass
class _Call:
    path: str
    payload: Any
    id: str = "check"
    headers: dict[str, str] = field(default_factory=dict)

    def scope(self) -> Scope:
        headers = [(b"content-type", JSON.encode()), (b"x-request-id", self.id.encode())]
        scope = {"type": "http", "asgi": {"spec_version": "2.4"}, "method": "POST"}
        scope |= {"scheme": "http", "path": self.path, "root_path": ""}
        return {**scope, "query_string": b"", "headers": headers}


def _calls(has_tool_parser: bool) -> Iterator[_Call]:
    """Yields two requests of each kind, so that the second tests the fast path's caches."""
    for options in ({}, {"stream": True, "stream_options": {"include_usage": True}}):
        for text, most, roles in (("Hello", 32, ["user"]), ("Hi", 3, ["developer", "user"])):
            body: dict[str, Any] = {"max_tokens": most, "temperature": 0.5, "seed": most, **options}
            yield _Call(COMPLETIONS, body | {"prompt": text})
            body["messages"] = [{"role": role, "content": text} for role in roles]
            yield _Call(CHAT, dict(body))
            if has_tool_parser:
                yield _Call(CHAT, body | {"tools": [_TOOL]})


async def check(fast: FastPath, app: Any, llm: Any) -> None:
    """Call this before any client's request has reached the app, and before `fast.install`."""
    theirs = await _observe(app, llm, None)
    fast.install()
    try:
        ours = await _observe(app, llm, fast)
    finally:
        fast.uninstall()
    for (path, their_reply, their_request), (_, reply, request) in zip(theirs, ours, strict=True):
        if reply != their_reply:
            raise Broken(f"its reply on {path} is not vLLM's: {_difference(reply, their_reply)}")
        if request != their_request:
            difference = _difference(request, their_request)
            raise Broken(f"what it asks of the engine on {path} is not vLLM's: {difference}")


async def _observe(app: Any, llm: Any, fast: FastPath | None) -> list[tuple[str, bytes, bytes]]:
    """For each call: its path, its reply, and what the engine was asked."""
    answer = llm.renderer.tokenizer.encode(_ANSWER, add_special_tokens=False)
    seen = []
    with fake_engine(llm, answer) as engine:
        for call in _calls(bool(app.state.args.tool_call_parser)):
            reply = await asyncio.wait_for(_reply(call, app, fast), _TIMEOUT_S)
            asked = [
                msgspec.structs.asdict(request) | {"request_id": "", "arrival_time": 0}
                for request in engine.requests
            ]
            engine.requests.clear()
            packed = msgspec.json.encode(asked, enc_hook=repr, order="deterministic")
            seen.append((call.path, _BY_CHANCE.sub(b"", reply), packed))
    return seen


async def _reply(call: _Call, app: Any, fast: FastPath | None) -> bytes:
    reply = Collector()
    try:
        if not (fast and await fast.serve(call, reply)):
            await run_asgi(app, call.scope(), json.dumps(call.payload).encode(), reply)
    except Exception as error:
        reply.fail(error)  # this does nothing if Starlette has answered, and then raised again
    return f"{reply.status} {reply.content_type}\n".encode() + await reply.read_all()


def _difference(ours: bytes, theirs: bytes) -> str:
    pairs = enumerate(zip(ours, theirs, strict=False))
    at = next((at for at, (a, b) in pairs if a != b), min(len(ours), len(theirs)))
    part = slice(max(at - 40, 0), at + 40)
    return " against ".join(repr(each[part].decode(errors="replace")) for each in (ours, theirs))
