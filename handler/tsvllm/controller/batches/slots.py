"""Decides how many batch requests a model has in flight, and which batch sends the next one.

The engine's own queue decides when they run. The slots only keep that queue from running dry.
"""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tsvllm.controller.batches.records import Batch
from tsvllm.controller.keys.table import KeyTable
from tsvllm.controller.models.status import ModelStatus, ServerStatus
from tsvllm.protocol import State

# Both are for each replica.
_FEWEST_SLOTS = 32
_FIRST_SLOTS = 256
_FOLLOW_EVERY_S = 0.25


@dataclass(eq=False)
class Slot:
    """The right of one batch request to be in flight."""

    batch: Batch
    model: str
    is_urgent: bool
    granted: asyncio.Future[None] = field(default_factory=asyncio.Future)
    call: asyncio.Future[Any] | None = None  # cancelled when the model needs the slot back


@dataclass
class _Model:
    size: int
    draining: int  # how many of its versions and replicas were draining when it was last seen
    will_grant: bool = False
    wanted: list[Slot] = field(default_factory=list)  # one at most for each batch
    taken: set[Slot] = field(default_factory=set)
    taken_by_key: Counter[str] = field(default_factory=Counter)
    taken_by_batch: Counter[str] = field(default_factory=Counter)


class Slots:
    def __init__(self, status: Callable[[], ServerStatus], keys: KeyTable) -> None:
        self._status = status
        self._keys = keys
        self._models: dict[str, _Model] = {}

    def model_of(self, name: str) -> str:
        """The model that serves this name, preset or adapter, or "" if none does."""
        status = self._status()
        versions = status.versions(name) if name else status.models
        return versions[-1 if name else 0].served_name if versions else ""

    def why_not_ready(self, model: str) -> str | None:
        if (found := self._find(model)) is None or found.state is State.READY:
            return None
        if cause := next((each.cause for each in found.workers if each.cause), None):
            return f"The model {model} is not ready: {cause}"
        if found.state in (State.UNLOADED, State.ASLEEP, State.DRAINING):
            rule = "A batch does not evict a model that people are using."
            return f"The model {model} waits for memory. {rule}"
        return f"The model {model} is {found.state.value}."

    async def take(self, batch: Batch, model: str, is_urgent: bool) -> Slot:
        if model not in self._models:
            self._models[model] = _Model(self._size(model, None), self._count_draining(model))
        slot = Slot(batch, model, is_urgent)
        self._models[model].wanted.append(slot)
        self._grant_soon(self._models[model])
        try:
            await slot.granted
        except asyncio.CancelledError:
            if not slot.granted.cancelled():
                self.give_back(slot)
            raise
        return slot

    def give_back(self, slot: Slot) -> None:
        model = self._models[slot.model]
        model.taken.remove(slot)
        model.taken_by_key[slot.batch.key] -= 1
        model.taken_by_batch[slot.batch.id] -= 1
        self._grant_soon(model)

    async def follow_models(self) -> None:
        """Fits the slots to what the engines report, and empties them when a model drains.

        A model that is evicted or upgraded first finishes its open requests. Interactive requests
        would wait for hundreds of batch requests then, so those are cancelled, and are sent again
        later.
        """
        while True:
            await asyncio.sleep(_FOLLOW_EVERY_S)
            for name, model in list(self._models.items()):
                before, model.draining = model.draining, self._count_draining(name)
                for slot in model.taken if model.draining > before else ():
                    if slot.call:
                        slot.call.cancel()
                model.size = self._size(name, len(model.taken))
                self._grant_soon(model)
                if not (model.wanted or model.taken):
                    del self._models[name]

    def _find(self, model: str) -> ModelStatus | None:
        return next(reversed(self._status().versions(model)), None)

    def _count_draining(self, model: str) -> int:
        versions = self._status().versions(model)
        states = [each.state for v in versions for each in v.workers] + [v.state for v in versions]
        return states.count(State.DRAINING)

    def _size(self, model: str, in_flight: int | None) -> int:
        """The number of slots: twice the running requests, so that the engines have a queue."""
        found = self._find(model)
        ready = [w for w in found.workers if w.state is State.READY] if found else []
        if not ready:
            return _FEWEST_SLOTS
        most = sum(worker.max_in_flight for worker in ready)
        most -= most // 32  # these are kept for a batch that has fallen behind
        if in_flight is None:
            return min(most, _FIRST_SLOTS * len(ready))
        running = max(0, in_flight - sum(worker.queued for worker in ready))
        return min(most, 2 * running + _FEWEST_SLOTS * len(ready))

    def _grant_soon(self, model: _Model) -> None:
        if not model.will_grant:
            model.will_grant = True
            asyncio.get_running_loop().call_soon(self._grant_one, model)

    def _grant_one(self, model: _Model) -> None:
        """Grants one slot for each turn of the event loop.

        Its batch can then ask again before the next grant, and so competes fairly for that too.
        """
        model.will_grant = False
        model.wanted = [slot for slot in model.wanted if not slot.granted.done()]
        if allowed := [slot for slot in model.wanted if self._may_go(model, slot)]:
            slot = min(allowed, key=lambda each: self._rank(model, each))
            model.taken.add(slot)
            model.taken_by_key[slot.batch.key] += 1
            model.taken_by_batch[slot.batch.id] += 1
            slot.granted.set_result(None)
            self._grant_soon(model)

    def _may_go(self, model: _Model, slot: Slot) -> bool:
        # On a busy model, low-priority requests never run and so never free their slots. A batch
        # that is urgent therefore gets up to half as many slots again.
        is_owed = slot.is_urgent and model.taken_by_batch[slot.batch.id] < model.size // 2
        return (is_owed or len(model.taken) < model.size) and self._can_pay(slot.batch)

    def _can_pay(self, batch: Batch) -> bool:
        """A batch request is charged when it ends, so many at once could go far past a budget."""
        if (tokens_left := self._keys.tokens_left(batch.key)) is None:
            return True
        in_flight = sum(model.taken_by_key[batch.key] for model in self._models.values())
        tally = batch.tally
        each = (tally.input_tokens + tally.output_tokens) / max(1, tally.succeeded)
        return not in_flight or 0 < 2 * in_flight * each < tokens_left

    def _rank(self, model: _Model, slot: Slot) -> tuple[float, int]:
        key = self._keys.get(slot.batch.key)
        share = model.taken_by_key[slot.batch.key] / (key.weight if key else 1)
        return share, model.taken_by_batch[slot.batch.id]
