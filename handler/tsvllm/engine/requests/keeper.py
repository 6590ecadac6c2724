"""Carries the open requests from one engine to the next, and ends those that cannot go on."""

import time
from collections.abc import Callable, Iterable
from typing import Any

from prometheus_client import Counter, Histogram

from tsvllm.engine.features import Features
from tsvllm.engine.lifecycle.supervisor import engine_stopped
from tsvllm.engine.requests.client import StableClient
from tsvllm.engine.requests.owner import KillsEngines
from tsvllm.engine.requests.records import Record, Records
from tsvllm.errors import RequestError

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
    def __init__(self, model_name: str, features: Features, on_death: Callable[[], None]) -> None:
        self.records = Records()
        self.client = StableClient(self.records, on_death)
        self._name = model_name
        self._features = features
        self._llm: Any = None
        self._died_at: float | None = None
        _RESUMED.labels(model_name)

    async def attach(self, llm: Any, client: Any) -> None:
        """`llm` stands on our client, and `client` is vLLM's own for the engine that serves now."""
        self._llm = llm
        if self._died_at is not None:
            _PAUSE.labels(self._name).observe(time.monotonic() - self._died_at)
            _RESUMED.labels(self._name).inc(len({each.owner for each in self.records.all()}))
            self._died_at = None
        self.client.sends_notes = self._features.engine_reads_notes
        await self.client.attach(client)
        self.keep_reading()

    def keep_reading(self) -> None:
        """vLLM's loop over the engine's output ends for good at its first exception."""
        if self._llm is not None:
            if self._llm.output_handler and self._llm.output_handler.done():
                self._llm.output_handler = None
            self._llm._run_output_handler()

    def detach(self) -> None:
        self.client.detach()

    async def engine_died(self) -> None:
        self.detach()
        self._died_at = time.monotonic()
        await self._end(self.records.engine_died(), KillsEngines(), "kills_engines")
        lost = [each for each in self.records.all() if not self._can_resume(each)]
        await self._end(lost, engine_stopped(), "cannot_resume")

    def _can_resume(self, record: Record) -> bool:
        has_begun = bool(record.tokens)
        return not record.request.resumable and (self._features.is_on("resume") or not has_begun)

    async def fail_all(self, error: RequestError) -> None:
        await self._end(self.records.all(), error, "no_engine")

    async def _end(self, records: Iterable[Record], error: RequestError, reason: str) -> None:
        owners = {record.owner for record in records}
        ids = [each.request.request_id for each in self.records.all() if each.owner in owners]
        for owner in owners:
            _GIVEN_UP.labels(self._name, reason).inc()
            owner.fail(error)
        if ids:
            await self._llm.abort(ids, internal=True)
            await self.client.abort_requests_async(ids)
