"""Decides how many lines a model is sent at once, and whose line goes next.

The engine's own queue then decides when they run. This only keeps that queue from running dry.
"""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from tsvllm.controller.batches.records import Batch
from tsvllm.controller.keys.table import KeyTable
from tsvllm.controller.status import ModelStatus, ServerStatus
from tsvllm.protocol import State

# For each replica.
_FEWEST_PLACES = 32
_FIRST_PLACES = 256


@dataclass(eq=False)
class Place:
    """The right of one line to be in flight."""

    batch: Batch
    model: str
    is_due: bool
    granted: asyncio.Future[None] = field(default_factory=asyncio.Future)


@dataclass
class _Model:
    places: int
    will_grant: bool = False
    wanted: list[Place] = field(default_factory=list)  # one at most for each batch
    taken_by_key: Counter[str] = field(default_factory=Counter)
    taken_by_batch: Counter[str] = field(default_factory=Counter)


class Places:
    def __init__(self, status: Callable[[], ServerStatus], keys: KeyTable) -> None:
        self._status = status
        self._keys = keys
        self._models: dict[str, _Model] = {}

    def model_of(self, name: str) -> str:
        """The model that a line's `model` leads to, or "" if none does. Adapters share theirs."""
        status = self._status()
        versions = status.versions(name) if name else status.models
        return versions[0].name if versions else ""

    def is_ready(self, model: str) -> bool:
        found = self._find(model)
        return found is not None and found.state is State.READY

    async def take(self, batch: Batch, model: str, is_due: bool) -> Place:
        if model not in self._models:
            self._models[model] = _Model(self._size(model, in_flight=None))
        place = Place(batch, model, is_due)
        self._models[model].wanted.append(place)
        self._grant_soon(self._models[model])
        try:
            await place.granted
        except asyncio.CancelledError:
            if not place.granted.cancelled():
                self.give_back(place)
            raise
        return place

    def give_back(self, place: Place) -> None:
        model = self._models[place.model]
        model.taken_by_key -= Counter([place.batch.key])
        model.taken_by_batch -= Counter([place.batch.id])
        self._grant_soon(model)

    def resize(self) -> None:
        """Follows what the engines report. It is called once a second."""
        for name, model in list(self._models.items()):
            model.places = self._size(name, model.taken_by_key.total())
            self._grant_soon(model)
            if not (model.wanted or model.taken_by_key):
                del self._models[name]

    def _find(self, model: str) -> ModelStatus | None:
        return next(reversed(self._status().versions(model)), None)

    def _size(self, model: str, in_flight: int | None) -> int:
        """Twice what the engines are running, so that as many again are waiting in them."""
        found = self._find(model)
        ready = [w for w in found.workers if w.state is State.READY] if found else []
        if not ready:
            return _FEWEST_PLACES
        most = sum(worker.max_in_flight for worker in ready)
        most -= most // 32  # left for a batch that is due
        if in_flight is None:
            return min(most, _FIRST_PLACES * len(ready))
        running = max(0, in_flight - sum(worker.queued for worker in ready))
        return min(most, 2 * running + _FEWEST_PLACES * len(ready))

    def _grant_soon(self, model: _Model) -> None:
        if not model.will_grant:
            model.will_grant = True
            asyncio.get_running_loop().call_soon(self._grant_one, model)

    def _grant_one(self, model: _Model) -> None:
        """One in each turn of the loop, so that its batch has asked again before the next."""
        model.will_grant = False
        model.wanted = [place for place in model.wanted if not place.granted.done()]
        if allowed := [place for place in model.wanted if self._may_go(model, place)]:
            place = min(allowed, key=lambda each: self._rank(model, each))
            model.taken_by_key[place.batch.key] += 1
            model.taken_by_batch[place.batch.id] += 1
            place.granted.set_result(None)
            self._grant_soon(model)

    def _may_go(self, model: _Model, place: Place) -> bool:
        # Lines that get no spare time hold their places, and must not shut out a batch that is due.
        is_owed = place.is_due and model.taken_by_batch[place.batch.id] < model.places // 2
        has_room = is_owed or model.taken_by_key.total() < model.places
        return has_room and self._can_pay(place.batch)

    def _can_pay(self, batch: Batch) -> bool:
        """A line is charged when it ends, so many at once could go far past a budget."""
        if (tokens_left := self._keys.tokens_left(batch.key)) is None:
            return True
        in_flight = sum(model.taken_by_key[batch.key] for model in self._models.values())
        tally = batch.tally
        each = (tally.input_tokens + tally.output_tokens) / max(1, tally.succeeded)
        return not in_flight or 0 < 2 * in_flight * each < tokens_left

    def _rank(self, model: _Model, place: Place) -> tuple[float, int]:
        key = self._keys.get(place.batch.key)
        share = model.taken_by_key[place.batch.key] / (key.weight if key else 1)
        return share, model.taken_by_batch[place.batch.id]
