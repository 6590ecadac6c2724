"""The engine client that vLLM's AsyncLLM is given. It stays the same when the engine is replaced.

So nothing above it learns of a death: not the detokenizer, a tool parser, `usage` or any route.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import msgspec

from tsvllm.engine.cache_scopes import scope_request
from tsvllm.engine.features import Features
from tsvllm.engine.inside import notes
from tsvllm.engine.requests.owner import OWNER, Owner
from tsvllm.engine.requests.records import Record, Records
from tsvllm.errors import RequestError


class StableClient:
    def __init__(
        self,
        records: Records,
        features: Features,
        give_up: Callable[[list[Record]], Awaitable[None]],
    ) -> None:
        self.resources = SimpleNamespace(engine_dead=False, stop_requested=False)
        # vLLM's own client of our latest engine, which answers whatever is not defined here.
        self.latest: Any = None
        # Each is called with every step of the engine.
        self.listeners: list[Callable[[Any], None]] = []
        self._records = records
        self._features = features
        self._give_up = give_up
        # Where requests go now: `latest`, a borrowed engine, or nowhere.
        self._engine: Any = None
        self._attached = asyncio.Event()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.latest, name)

    @property
    def has_own_engine(self) -> bool:
        return self._engine is not None and self._engine is self.latest

    async def attach(self, engine: Any) -> None:
        """Sends the open requests to this engine, each with the tokens that it has so far."""
        self._engine = engine
        self._attached.set()
        await self._send_held()

    def detach(self) -> None:
        from vllm.v1.engine import EngineCoreOutputs

        engine, self._engine = self._engine, None
        self._attached.clear()
        if engine is not None:
            engine.outputs_queue.put_nowait(EngineCoreOutputs())  # wakes get_output_async

    async def add_request_async(self, request: Any) -> None:
        scope_request(request)  # here, since no route can reach an engine in another way
        if request.request_id in self._records.sent:  # more input for a request that streams it
            await self.latest.add_request_async(request)
        else:
            await self.add(request, OWNER.get() or Owner())

    async def add(self, request: Any, owner: Owner) -> None:
        self._records.add(request, owner)
        await self._send_held()

    async def abort_requests_async(self, request_ids: list[str]) -> None:
        sent = [each for each in request_ids if self._records.remove(each)]
        if sent and self._engine is not None:
            with suppress(Exception):  # a dead engine has dropped them too
                await self._engine.abort_requests_async(sent)
        await self._send_held()

    async def get_output_async(self) -> Any:
        while True:
            if (engine := self._engine) is None:
                await self._attached.wait()
                continue
            try:
                step = await engine.get_output_async()
            except Exception:
                if engine is self._engine:
                    self.detach()  # the supervisor sees the death by itself
                continue
            # Output from a detached engine is dropped, since the next engine will generate those
            # tokens again.
            if engine is self._engine:
                break
        lost: list[Record] = []
        if self._records.reruns:
            step.outputs, lost = self._records.drop_repeats(step.outputs)
        self._records.note(step.outputs)
        for listener in self.listeners:
            listener(step)
        if lost:
            await self._give_up(lost)
        if self._records.holds_any:
            await self._send_held()
        return step

    def shutdown(self, timeout: float | None = None) -> None:
        """Engines end by their supervisor, not with the AsyncLLM."""

    async def _send_held(self) -> None:
        # A request that is suspected of killing our engine is not sent to another replica's, which
        # it might kill as well.
        while (engine := self._engine) is not None and (
            record := self._records.take_next(with_suspects=engine is self.latest)
        ):
            try:
                await engine.add_request_async(self._with_note(record))
            except Exception as error:
                if engine.resources.engine_dead:
                    return  # the request stays on record, and goes to the next engine
                self._records.remove(record.request.request_id)
                if record.owner is OWNER.get():
                    raise
                record.owner.fail(RequestError(f"The engine cannot take this request: {error}"))

    def _with_note(self, record: Record) -> Any:
        request, owner = record.request, record.owner
        # The request of another replica already carries that replica's note.
        if not self._features.engine_reads_notes or owner.is_borrower:
            return request
        note = notes.Note(
            key=owner.key if self._features.is_on("fair_share") else "",
            weight=owner.weight,
            tokens=record.tokens if record.is_resumed else [],
            batch=owner.batch,
            conversation=owner.conversation,
            wait_s=owner.conversation_wait_s,
            is_repeat=record.deaths > 0,
        )
        headers = notes.attach(note, request.trace_headers)
        return msgspec.structs.replace(request, trace_headers=headers)
