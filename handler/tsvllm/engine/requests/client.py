"""Stands where vLLM's AsyncLLM expects its engine's client, and stays while engines come and go.

So nothing above it learns of a death: not the detokenizer, a tool parser, `usage` or any route.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import msgspec

from tsvllm.engine.inside import notes
from tsvllm.engine.requests.owner import OWNER, Owner
from tsvllm.engine.requests.records import Record, Records
from tsvllm.errors import RequestError


class StableClient:
    def __init__(self, records: Records, on_death: Callable[[], None]) -> None:
        self.resources = SimpleNamespace(engine_dead=False, stop_requested=False)
        # Whether the engine has our scheduler, which takes the notes off again.
        self.sends_notes = False
        # vLLM's own client of the latest engine, which answers whatever is not defined here.
        self.latest: Any = None
        self._records = records
        self._on_death = on_death
        self._attached = asyncio.Event()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.latest, name)

    @property
    def is_attached(self) -> bool:
        return self._attached.is_set()

    async def attach(self, client: Any) -> None:
        """Sends the open requests to this engine, each with the tokens that it has so far."""
        self.latest = client
        self._attached.set()
        await self._send_held()

    def detach(self) -> None:
        from vllm.v1.engine import EngineCoreOutputs

        if self.is_attached:
            self._attached.clear()
            self.latest.outputs_queue.put_nowait(EngineCoreOutputs())  # wakes get_output_async

    async def add_request_async(self, request: Any) -> None:
        if request.request_id in self._records.sent:  # more input for a request that streams it
            await self.latest.add_request_async(request)
            return
        self._records.add(request, OWNER.get() or Owner())
        await self._send_held()

    async def abort_requests_async(self, request_ids: list[str]) -> None:
        if sent := [each for each in request_ids if self._records.remove(each)]:
            with suppress(Exception):  # a dead engine has dropped them too
                await self.latest.abort_requests_async(sent)
        await self._send_held()

    async def get_output_async(self) -> Any:
        while True:
            if not self._attached.is_set():
                await self._attached.wait()
            client = self.latest
            try:
                outputs = await client.get_output_async()
            except Exception:
                if client is self.latest and self.is_attached:
                    self._attached.clear()
                    self._on_death()
                continue
            # What a dying engine says after we have given it up would come twice.
            if client is self.latest and self._attached.is_set():
                self._records.note(outputs.outputs)
                if self._records.holds_any:
                    await self._send_held()
                return outputs

    def shutdown(self, timeout: float | None = None) -> None:
        """Engines end by their supervisor, not with the AsyncLLM."""

    async def _send_held(self) -> None:
        while self._attached.is_set() and (record := self._records.take_next()):
            try:
                await self.latest.add_request_async(self._with_note(record))
            except Exception as error:
                if self.latest.resources.engine_dead:
                    return  # the request stays on record, and goes to the next engine
                self._records.remove(record.request.request_id)
                if record.owner is OWNER.get():
                    raise
                record.owner.fail(RequestError(f"The engine cannot take this request: {error}"))

    def _with_note(self, record: Record) -> Any:
        request, owner = record.request, record.owner
        if not self.sends_notes:
            return request
        note = notes.Note(
            key=owner.key,
            weight=owner.weight,
            tokens=record.tokens,
            batch=owner.batch,
            conversation=owner.conversation,
            wait_s=owner.conversation_wait_s,
            is_repeat=record.deaths > 0,
        )
        headers = notes.attach(note, request.trace_headers)
        return msgspec.structs.replace(request, trace_headers=headers)
