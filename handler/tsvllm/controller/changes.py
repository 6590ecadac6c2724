"""Adds, upgrades, removes, loads and unloads models. None of these fails a request."""

import asyncio
import re
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from tsvllm.config import Config
from tsvllm.controller.change import Change
from tsvllm.controller.controller import Controller
from tsvllm.controller.model import AWAY, Model
from tsvllm.controller.room import Claim, Use
from tsvllm.deploy import conflicts
from tsvllm.deploy.package import packaging
from tsvllm.errors import ConfigError, TsvllmError
from tsvllm.protocol import State

FIRST_VERSION = "1.0"
UPGRADE_ADVICE = " Add a new model with `tsvllm add`, or say with --name which one this replaces."


class Changes:
    """The changes to one model take turns. Each returns what has come of it, in words."""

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
            return f"{model.served_name} {_how_it_serves(model)}"

    async def upgrade(
        self, change: Change, config: Config, name: str, version: str | None = None
    ) -> str:
        """If the new version does not load, the old one goes on serving."""
        async with self._turns[self._catalog.find(name, UPGRADE_ADVICE).name]:
            old = self._catalog.find(name, UPGRADE_ADVICE)
            new = Model(old.name, self._next_version(old, version), self._settings.apply(config))
            new.adapter_changes = {n: body for n, body in old.adapter_changes.items() if body}
            change.step(f"loading {new.name} {new.version} beside {old.version}")
            try:
                await self._bring_in(change, new, old)
            except BaseException:
                change.step(f"{old.version} is still serving")
                raise
            outcome = f"{new.name} {new.version} {_how_it_serves(new)}"
            change.step(f"switched to {new.version}; draining {old.version}")
            # Requests that only wait for the old version move to the new one when it is gone.
            await self._drain(change, old, lambda: old.state in (*AWAY, State.LOADING))
            await self._registrar.unregister(old)
            return outcome

    async def remove(self, change: Change, name: str) -> str:
        async with self._turns[self._catalog.find(name).name]:
            versions = self._catalog.versions(self._catalog.find(name).name)
            self._set_taking_requests(versions, False)
            try:
                for model in versions:
                    await self._drain(change, model, lambda: False)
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
                return not replicas or (model.open > 0 and all(r.state in AWAY for r in replicas))

            try:
                await self._wait_for(model, is_away)
            finally:
                model.is_unloading = False
            return f"{name} is unloaded" + (", but requests want it back" if model.open else "")

    async def wait_for_turn(self, name: str) -> None:
        """Returns once the changes to this model that are under way have ended."""
        async with self._turns[name]:
            await self._controller.look()

    async def wait_until_loaded(self, model: Model) -> None:
        """Raises with the worker's cause, at the line of the user's own file."""

        def is_loaded() -> bool:
            raise_if_failed(model)
            states = [replica.state for replica in model.replicas]
            if model.is_pinned:
                return bool(states) and all(replica.has_loaded for replica in model.replicas)
            return State.READY in states and State.LOADING not in states

        model.is_pinned = not model.config.on_demand
        model.loads_asked += 1
        try:
            await self._wait_for(model, is_loaded)
        finally:
            model.loads_asked -= 1

    async def _bring_in(self, change: Change, model: Model, old: Model | None) -> None:
        """It gets no request until it is whole. If it fails, nothing of it is left."""
        others = [each for each in self._catalog if each.name != model.name]
        for versions in (others, others[::-1]):  # one that is being upgraded may end as either
            configs = {each.name: replace(each.config, adapters=each.adapters) for each in versions}
            conflicts.check([*configs.values(), model.config], self._settings.max_loaded)
        self._catalog.add(model)
        try:
            await self._registrar.package([model])
            await self._registrar.describe([model])
            await self._registrar.register(model)
            model.is_checked = True
            if not model.config.on_demand or (old and await self._fits_beside(model, old)):
                await self.wait_until_loaded(model)
        except BaseException:
            change.commit()
            await self._registrar.unregister(model)
            raise
        change.commit()
        self._set_taking_requests([model], True)
        await self._controller.plugin.call("set_default", **model.address)
        await self._controller.look()

    async def _fits_beside(self, new: Model, old: Model) -> bool:
        """Whether a model on demand can be warm from its first request, at no other's cost."""
        if old.state is not State.READY:
            return False

        new.keeps_workers = True
        try:
            await self._wait_for(new, lambda: has_answered(new))
        finally:
            new.keeps_workers = False
        wanted = Claim(new.name, new.last_status.shares, Use.WANTING)
        return self._controller.loader.room.is_free_for(wanted)

    async def _drain(self, change: Change, model: Model, is_pointless: Callable[[], bool]) -> None:
        """Its `drain_timeout_s` does not run while its requests wait for it to load."""
        left_s = model.config.limits.drain_timeout_s
        await asyncio.sleep(0.3)  # a request that was routed just now may not be counted yet
        await self._controller.look()
        while model.open and model in self._catalog and not (change.is_hurried or is_pointless()):
            if left_s <= 0:
                change.step(f"{model.open} requests outlast limits.drain_timeout_s")
                return
            began = time.monotonic()
            await self._controller.next_look()
            if model.state in (State.READY, State.DRAINING):
                left_s -= time.monotonic() - began

    async def _wait_for(self, model: Model, condition: Callable[[], bool]) -> None:
        await self._controller.look()
        while not condition():
            if model not in self._catalog:
                raise TsvllmError(f"{model.name} {model.version} is no longer registered")
            await self._controller.next_look()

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
    """Whether its workers have checked its options, and said how much room it takes."""
    raise_if_failed(model)
    return bool(model.replicas) and all(replica.report.status for replica in model.replicas)


def raise_if_failed(model: Model) -> None:
    for replica in model.replicas:
        if replica.state is State.FAILED:
            if key := replica.status.key or replica.report.death_key:
                raise model.config.error(replica.cause, *key)
            raise TsvllmError(f"{model.name} did not load: {replica.cause}")
    if cause := model.failure or model.no_room:
        raise TsvllmError(f"{model.name} did not load: {cause}")


def _how_it_serves(model: Model) -> str:
    return "is serving" if model.state is State.READY else "loads on demand"
