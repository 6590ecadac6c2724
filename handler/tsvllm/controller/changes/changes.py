"""Adds, upgrades, removes, loads and unloads models. None of these fails a request."""

import asyncio
import re
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from tsvllm.config import Config
from tsvllm.controller.changes.change import Change
from tsvllm.controller.controller import Controller
from tsvllm.controller.models.messages import Call
from tsvllm.controller.models.model import NOT_LOADED, Model
from tsvllm.controller.models.planner import Claim, Use
from tsvllm.deploy import conflicts, packaging
from tsvllm.errors import ConfigError, TsvllmError
from tsvllm.protocol import State

FIRST_VERSION = "1.0"
UPGRADE_ADVICE = " Add a new model with `tsvllm add`, or say with --name which one this replaces."


class Changes:
    """Runs the changes to each model one at a time. Each returns a message for the user."""

    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._catalog = controller.catalog
        self._registrar = controller.registrar
        self._settings = controller.settings
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def add(self, change: Change, config: Config) -> str:
        config = self._settings.apply(config)
        async with self._turns[config.name]:
            if any(config.name == model.name for model in self._catalog):
                advice = "Replace it with `tsvllm upgrade`, or give this one another --name."
                raise ConfigError(f"the server has a model '{config.name}' already. {advice}")
            model = Model(config.name, FIRST_VERSION, config)
            change.step(f"{'checking' if config.on_demand else 'loading'} {model.name}")
            await self._bring_in(change, model, old=None)
            return f"{model.served_name} {'loads on demand' if config.on_demand else 'is serving'}"

    async def upgrade(
        self, change: Change, config: Config, name: str, version: str | None = None
    ) -> str:
        """It switches only to a version that has loaded. Otherwise the old one serves on."""
        async with self._turns[self._catalog.find(name, UPGRADE_ADVICE).name]:
            old = self._catalog.find(name, UPGRADE_ADVICE)
            new = Model(old.name, self._next_version(old, version), self._settings.apply(config))
            new.adapter_changes = {n: body for n, body in old.adapter_changes.items() if body}
            try:
                await self._bring_in(change, new, old)
            except BaseException:
                await self._bring_back(change, old)
                raise
            # Otherwise clients that name the old version in their path could keep it for ever.
            self._set_taking_requests([old], False)
            change.step(f"switched to {new.version}; {old.version} finishes its requests")
            # Held requests have moved to the new version, except those that name the old one.
            await self._drain(change, old, lambda: old.state in (*NOT_LOADED, State.LOADING))
            await self._registrar.unregister(old)
            return f"{new.name} {new.version} is serving"

    async def remove(self, change: Change, name: str, has_deadline: bool = False) -> str:
        """With a deadline, the requests that outlast `limits.drain_timeout_s` are cut."""
        async with self._turns[self._catalog.find(name).name]:
            versions = self._catalog.versions(self._catalog.find(name).name)
            self._set_taking_requests(versions, False)
            try:
                for model in versions:
                    is_late = _deadline_of(change, model) if has_deadline else lambda: False
                    await self._drain(change, model, is_late)
            except BaseException:
                self._set_taking_requests(versions, True)
                change.step(f"{name} is still serving")
                raise
            change.commit()
            for model in versions:
                await self._registrar.unregister(model)
            return f"{name} is removed"

    async def load(self, name: str) -> str:
        async with self._turns[self._catalog.find(name).name]:
            model = self._catalog.find(name)
            model.rests_until = 0
            await self._wait_for(model, lambda: not model.failure)
            await self.wait_until_loaded(model)
            return f"{name} is loaded"

    async def unload(self, name: str) -> str:
        """Open requests finish first, and the next request loads the model again."""
        async with self._turns[self._catalog.find(name).name]:
            model = self._catalog.find(name)
            await self._controller.learn_card(model)
            model.is_pinned, model.is_unloading = False, True

            def is_away() -> bool:
                replicas = model.replicas
                return not replicas or (
                    model.open > 0 and all(r.state in NOT_LOADED for r in replicas)
                )

            try:
                await self._wait_for(model, is_away)
            finally:
                model.is_unloading = False
            return f"{name} is unloaded" + (", but requests want it back" if model.open else "")

    async def wait_for_turn(self, name: str) -> None:
        """Returns once the changes to this model that are under way have ended."""
        async with self._turns[name]:
            await self._controller.refresh()

    async def wait_until_loaded(self, model: Model) -> None:
        """Raises with the worker's cause, at the line of the user's own file."""

        def is_loaded() -> bool:
            raise_if_failed(model)
            states = [replica.state for replica in model.replicas]
            if model.is_pinned:
                # An engine that dies as soon as it has loaded is rebuilt like any other.
                are_up = set(states) <= {State.READY, State.REBUILDING}
                return bool(states) and are_up and all(each.has_loaded for each in model.replicas)
            return State.READY in states and State.LOADING not in states

        model.is_pinned = not model.config.on_demand
        model.loads_asked += 1
        try:
            await self._wait_for(model, is_loaded)
        finally:
            model.loads_asked -= 1

    async def _bring_in(self, change: Change, model: Model, old: Model | None) -> None:
        """Registers and loads a new version, which gets no request until that has succeeded.

        If it fails, nothing of it is left.
        """
        others = [each for each in self._catalog if each.name != model.name]
        for versions in (others, others[::-1]):  # one that is being upgraded may end as either
            configs = {each.name: replace(each.config, adapters=each.adapters) for each in versions}
            conflicts.check([*configs.values(), model.config], self._settings.max_loaded)
        self._catalog.add(model)
        try:
            await self._registrar.package([model], replacing=old)
            await self._registrar.describe([model])
            await self._registrar.register(model)
            model.is_checked = True
            if old:
                await self._make_room_for(change, model, old)
            if old or not model.config.on_demand:
                await self.wait_until_loaded(model)
        except BaseException:
            change.commit()
            await self._registrar.unregister(model)
            raise
        change.commit()
        self._set_taking_requests([model], True)
        await self._controller.plugin.call(Call(set_default=model.address))

    async def _make_room_for(self, change: Change, new: Model, old: Model) -> None:
        """If the two versions do not fit together, the old one leaves and its requests are held."""
        # The new workers check the options, so a wrong one is found before the old version leaves.
        new.keeps_workers = True
        await self._wait_for(new, lambda: has_answered(new))
        new.keeps_workers = False
        claims = [Claim(new.name, replica.status.shares, Use.WAITING) for replica in new.replicas]
        may_evict = old.is_pinned and not new.config.on_demand
        if new.config.remote or self._controller.loader.planner.fits_all(claims, may_evict):
            change.step(f"loading {new.name} {new.version} beside {old.version}")
            return
        change.step(
            f"only one version fits, so {old.version} finishes its requests and leaves. "
            f"New requests wait while {new.name} {new.version} loads."
        )
        old.was_loaded = old.state not in NOT_LOADED
        old.is_pinned, old.is_unloading, old.is_being_replaced = False, True, True

    async def _bring_back(self, change: Change, old: Model) -> None:
        """Restores the old version after a failed upgrade, so that held requests are served."""
        try:
            old.is_unloading = False
            if old.is_being_replaced and old.was_loaded:
                change.step(f"bringing {old.version} back")
                await self.wait_until_loaded(old)
            change.step(f"{old.version} is still serving")
        except TsvllmError as error:
            change.step(f"{old.version} did not come back: {error}")
        finally:
            old.is_being_replaced = False

    async def _drain(self, change: Change, model: Model, gives_up: Callable[[], bool]) -> None:
        await self._controller.refresh()
        while model.open and model in self._catalog and not (change.is_hurried or gives_up()):
            await self._controller.next_report()

    async def _wait_for(self, model: Model, condition: Callable[[], bool]) -> None:
        await self._controller.refresh()
        while not condition():
            if model not in self._catalog:
                raise TsvllmError(f"{model.name} {model.version} is no longer registered")
            await self._controller.next_report()

    def _set_taking_requests(self, models: list[Model], takes_requests: bool) -> None:
        for model in models:
            model.takes_requests, model.is_leaving = takes_requests, not takes_requests
        self._catalog.publish()

    def _next_version(self, old: Model, asked: str | None) -> str:
        taken = [model.version for model in self._catalog.versions(old.name)]
        numbers = [int(match[0]) for each in taken if (match := re.match(r"\d+", each))]
        if asked in taken:
            raise ConfigError(f"{old.name} has a version {asked} already")
        return packaging.check_name("version", asked or f"{max(numbers, default=1) + 1}.0")


def has_answered(model: Model) -> bool:
    """Whether its workers have checked its options, and said how much memory it needs."""
    raise_if_failed(model)
    return bool(model.replicas) and all(replica.report.status for replica in model.replicas)


def raise_if_failed(model: Model) -> None:
    for replica in model.replicas:
        if replica.state is State.FAILED:
            if key := replica.status.key:
                raise model.config.error(replica.cause, *key)
            raise TsvllmError(f"{model.name} did not load: {replica.cause}")
    if cause := model.failure or model.why_it_cannot_fit:
        raise TsvllmError(f"{model.name} did not load: {cause}")


def _deadline_of(change: Change, model: Model) -> Callable[[], bool]:
    """Gives a test of whether `drain_timeout_s` is over. The clock restarts during a load."""
    since = time.monotonic()

    def is_late() -> bool:
        nonlocal since
        if model.state not in (State.READY, State.DRAINING):
            since = time.monotonic()
        if is_over := time.monotonic() - since >= model.config.limits.drain_timeout_s:
            change.step(f"{model.open} requests outlast limits.drain_timeout_s")
        return is_over

    return is_late
