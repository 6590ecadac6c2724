"""Carries the open requests from one engine to the next, and ends those that cannot go on."""

import logging
import time
from collections.abc import Iterable
from typing import Any

from prometheus_client import Counter, Histogram

from tsvllm.engine.features import Features
from tsvllm.engine.lifecycle.supervisor import engine_stopped
from tsvllm.engine.requests.client import StableClient
from tsvllm.engine.requests.loans import BorrowedEngine
from tsvllm.engine.requests.owner import KillsEngines
from tsvllm.engine.requests.records import Record, Records
from tsvllm.errors import RequestError

log = logging.getLogger("tsvllm")

_MODEL = "model_name"
_RESUMED = Counter("tsvllm_resumed", "Requests carried over to a new engine.", [_MODEL])
_GIVEN_UP = Counter("tsvllm_given_up", "Requests that a lost engine ended.", [_MODEL, "reason"])
_PAUSE = Histogram(
    "tsvllm_pause_seconds",
    "From noticing an engine's death until the next one has the open requests.",
    [_MODEL],
    buckets=(0.5, 1, 2, 5, 10, 20, 40, 80, 160, 320),
)


class Keeper:
    def __init__(self, model_name: str, features: Features) -> None:
        self.records = Records(features)
        self.client = StableClient(self.records, features, self._cannot_resume)
        # From an engine's death until the next one of our own is attached.
        self.has_lost_engine = False
        self._name = model_name
        self._features = features
        self._llm: Any = None
        self._borrowed: BorrowedEngine | None = None
        self._paused_at: float | None = None
        _RESUMED.labels(model_name)

    async def attach(self, llm: Any) -> None:
        """Moves the open requests to our latest engine. `llm` is the AsyncLLM above our client."""
        self._llm, self.has_lost_engine = llm, False
        if self._borrowed:
            self._end_loan()
            self.records.take_back()
        await self._carry_on(self.client.latest)
        self.keep_reading()

    async def _carry_on(self, engine: Any) -> None:
        if self._paused_at is not None:
            owners = {record.owner for record in self.records.all()}
            for owner in owners:
                owner.note_pause(self._paused_at)
            _PAUSE.labels(self._name).observe(time.monotonic() - self._paused_at)
            _RESUMED.labels(self._name).inc(len(owners))
            self._paused_at = None
        await self.client.attach(engine)

    @property
    def could_borrow(self) -> bool:
        return self.has_lost_engine and bool(self.records.unsent) and self._features.is_on("resume")

    async def run_on(self, borrowed: BorrowedEngine) -> None:
        """Returns when our own engine has taken the requests back, or the borrowed one is lost."""
        if not self.could_borrow:
            return borrowed.close()
        log.info("the open requests carry on at another replica's engine")
        self._borrowed = borrowed
        await self._carry_on(borrowed)
        await borrowed.read_until_closed()
        if self._borrowed:
            log.warning("the other replica's engine is lost too")
            self._end_loan()
            await self._pause()

    def _end_loan(self) -> None:
        assert self._borrowed is not None
        self.client.detach()
        self._borrowed.close()
        self._borrowed = None

    def keep_reading(self) -> None:
        """vLLM's loop over the engine's output ends for good at its first exception."""
        if self._llm is not None:
            if self._llm.output_handler and self._llm.output_handler.done():
                self._llm.output_handler = None
            self._llm._run_output_handler()

    async def engine_died(self) -> None:
        self.client.detach()
        self.has_lost_engine = True
        for record in self.records.all():
            if record.owner.is_borrower:  # its own worker has the record, and finds it an engine
                self.records.remove(record.request.request_id)
                record.owner.fail(engine_stopped())
        await self._pause()

    async def _pause(self) -> None:
        self._paused_at = time.monotonic()
        await self._end(self.records.engine_died(), KillsEngines(), "kills_engines")
        await self._cannot_resume(
            [each for each in self.records.all() if not self._can_go_on(each)]
        )

    def _can_go_on(self, record: Record) -> bool:
        """Whether the request can continue on another engine.

        Without resumption it must run again from its start, and so must be deterministic.
        """
        if record.request.resumable:  # vLLM's word for a request whose input is streamed
            return False
        if not record.tokens or self._features.is_on("resume"):
            return True
        params = record.request.sampling_params
        return params.temperature == 0 or params.seed is not None

    async def _cannot_resume(self, records: list[Record]) -> None:
        await self._end(records, engine_stopped(), "cannot_resume")

    async def fail_all(self, error: RequestError) -> None:
        """Ends the requests that have no engine. Those running on another replica's go on."""
        running = set(self.records.sent.values() if self._borrowed else ())
        waiting = [each for each in self.records.all() if each not in running]
        await self._end(waiting, error, "no_engine")

    async def _end(self, records: Iterable[Record], error: RequestError, reason: str) -> None:
        owners = {record.owner for record in records}
        ids = [each.request.request_id for each in self.records.all() if each.owner in owners]
        for owner in owners:
            _GIVEN_UP.labels(self._name, reason).inc()
            owner.fail(error)
        if ids:
            await self._llm.abort(ids, internal=True)
            await self.client.abort_requests_async(ids)
