"""Sends the same requests by vLLM's route and by the fast path, which must give the same bytes.

A stand-in takes the engine's place meanwhile, so the outcome is forced and the model never runs.
"""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import msgspec
from prometheus_client import values

from tsvllm.engine.exchange import CHAT, COMPLETIONS, JSON
from tsvllm.engine.fast_path.service import FastPath
from tsvllm.engine.features import Broken

_ANSWER = 'Hi "서울" 🙂'
_BY_CHANCE = re.compile(rb'"created":\d+| at 0x\w+')
# vLLM joins two steps into one event unless its route has had these turns of the loop between them.
_TURNS = 32
_TIMEOUT_S = 60
_IS_CHECK = ContextVar("is_check", default=False)


@dataclass
class _Call:
    """One request, and what is written of its reply."""

    path: str
    payload: Any
    id: str = "check"
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes = b""
    ended: bool = False
    written: bytes = b""

    def scope(self) -> dict[str, Any]:
        headers = [(b"content-type", JSON.encode()), (b"x-request-id", self.id.encode())]
        scope = {"type": "http", "asgi": {"spec_version": "2.4"}, "method": "POST"}
        scope |= {"scheme": "http", "path": self.path, "root_path": ""}
        return {**scope, "query_string": b"", "headers": headers}

    def start(self, status: int, content_type: str, headers: Mapping[str, str]) -> None:
        self.write(f"{status} {content_type}\n".encode())

    def write(self, data: bytes, last: bool = False) -> None:
        self.written += data

    def whole(self, status: int, content_type: str, body: bytes) -> None:
        self.start(status, content_type, {})
        self.write(body)

    def fail(self, error: BaseException) -> None:
        self.write(repr(error).encode())

    def event_writer(self) -> Callable[[bytes], None]:
        return self.write


def _calls() -> Iterator[_Call]:
    """The second of each kind reuses what the fast path has kept of the first."""
    for options in ({}, {"stream": True, "stream_options": {"include_usage": True}}):
        for text, most in (("Hello", 32), ("Hello again", 3)):
            body = {"max_tokens": most, "temperature": 0.5, "seed": most, **options}
            yield _Call(COMPLETIONS, body | {"prompt": text})
            yield _Call(CHAT, body | {"messages": [{"role": "user", "content": text}]})


class _StandIn:
    """In place of the engine's client. It gives each request the same answer, token by token."""

    def __init__(self, client: Any, answer: list[int]) -> None:
        self.requests: list[Any] = []
        self._client = client
        self._answer = answer
        self._outputs: asyncio.Queue[Any] = asyncio.Queue()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    async def add_request_async(self, request: Any) -> None:
        from vllm.v1.engine import EngineCoreOutput, FinishReason
        from vllm.v1.metrics.stats import PrefillStats

        self.requests.append(request)
        tokens = self._answer[: request.sampling_params.max_tokens]
        outputs = [EngineCoreOutput(request.request_id, [token]) for token in tokens]
        outputs[0].prefill_stats = PrefillStats(num_prompt_tokens=2, num_cached_tokens=1)
        outputs[-1].finish_reason = FinishReason["STOP" if tokens == self._answer else "LENGTH"]
        for output in outputs:
            self._outputs.put_nowait(output)

    async def abort_requests_async(self, request_ids: list[str]) -> None:
        pass

    async def get_output_async(self) -> Any:
        from vllm.v1.engine import EngineCoreOutputs

        output = await self._outputs.get()
        for _ in range(_TURNS):
            await asyncio.sleep(0)
        return EngineCoreOutputs(outputs=[output])


async def check(fast: FastPath, app: Any, llm: Any) -> None:
    """Call this before any client's request has reached the app, and before `fast.install`."""

    async def by_fast_path(call: _Call) -> None:
        if not await fast.serve(call, call):
            await _by_route(app, call)

    theirs = await _observe(llm, lambda call: _by_route(app, call))
    fast.install()
    try:
        ours = await _observe(llm, by_fast_path)
    finally:
        fast.uninstall()
    for (path, their_reply, their_request), (_, reply, request) in zip(theirs, ours, strict=True):
        if reply != their_reply:
            raise Broken(f"its reply on {path} is not vLLM's: {_difference(reply, their_reply)}")
        if request != their_request:
            difference = _difference(request, their_request)
            raise Broken(f"what it asks of the engine on {path} is not vLLM's: {difference}")


async def _observe(
    llm: Any, serve: Callable[[_Call], Awaitable[None]]
) -> list[tuple[str, bytes, bytes]]:
    """For each call: its path, its reply, and what the engine was asked."""
    answer = llm.renderer.tokenizer.encode(_ANSWER, add_special_tokens=False)
    engine, seen = _StandIn(llm.engine_core, answer), []
    with _unrecorded(llm, engine):
        for call in _calls():
            await asyncio.wait_for(serve(call), _TIMEOUT_S)
            asked = [
                msgspec.structs.asdict(request) | {"request_id": "", "arrival_time": 0}
                for request in engine.requests
            ]
            engine.requests.clear()
            packed = msgspec.json.encode(asked, enc_hook=repr, order="deterministic")
            seen.append((call.path, _BY_CHANCE.sub(b"", call.written), packed))
    return seen


async def _by_route(app: Any, call: _Call) -> None:
    unread = [{"type": "http.request", "body": json.dumps(call.payload).encode()}]

    async def receive() -> Any:
        return unread.pop() if unread else await asyncio.Future()

    async def send(message: Any) -> None:
        if message["type"] == "http.response.start":
            call.start(message["status"], dict(message["headers"])[b"content-type"].decode(), {})
        else:
            call.write(message["body"])

    try:
        await app(call.scope(), receive, send)
    except Exception:
        if not call.written:  # Starlette raises again once it has answered with the error
            raise


@contextmanager
def _unrecorded(llm: Any, engine: _StandIn) -> Iterator[None]:
    """No logger, trace or metric hears of this task's requests. The worker's other tasks count."""
    count = values.ValueClass.inc

    def count_unless_check(value: Any, amount: float) -> None:
        if not _IS_CHECK.get():
            count(value, amount)

    marked = _IS_CHECK.set(True)
    with (
        mock.patch.object(values.ValueClass, "inc", count_unless_check),
        mock.patch.object(llm.output_processor, "tracing_enabled", False, create=True),
        mock.patch.multiple(llm, engine_core=engine, logger_manager=None, output_handler=None),
    ):
        try:
            yield
        finally:
            _IS_CHECK.reset(marked)
            if llm.output_handler:
                llm.output_handler.cancel()


def _difference(ours: bytes, theirs: bytes) -> str:
    pairs = enumerate(zip(ours, theirs, strict=False))
    at = next((at for at, (a, b) in pairs if a != b), min(len(ours), len(theirs)))
    part = slice(max(at - 40, 0), at + 40)
    return " against ".join(repr(each[part].decode(errors="replace")) for each in (ours, theirs))
