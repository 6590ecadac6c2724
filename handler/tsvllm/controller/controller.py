"""Looks at the server several times a second, and moves it towards what is wanted."""

import asyncio
import json
import logging
import time
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from tsvllm.controller.adapters import Adapters
from tsvllm.controller.catalog import Catalog
from tsvllm.controller.loader import Loader
from tsvllm.controller.model import Model, Replica
from tsvllm.controller.plugin import Answer, Plugin, PluginError
from tsvllm.controller.registrar import InFork, Registrar
from tsvllm.controller.settings import Settings
from tsvllm.controller.status import KeyUsage, ServerStatus, model_status
from tsvllm.controller.usage.ledger import Ledger
from tsvllm.errors import TsvllmError
from tsvllm.protocol import Control, FinishedRequest, Header, State

log = logging.getLogger("tsvllm")

_LOOK_EVERY_S = 0.25
_MOST_KILLERS = 1000


class Controller:
    def __init__(self, settings: Settings, ledger: Ledger, in_fork: InFork) -> None:
        self.settings = settings
        self.plugin = Plugin()
        self.catalog = Catalog(self.plugin)
        self.loader = Loader(self.catalog, self.plugin, settings)
        self.adapters = Adapters(self.catalog, self.plugin)
        self.registrar = Registrar(self.catalog, self.plugin, settings, in_fork)
        self.ledger = ledger
        self._looked = asyncio.Event()
        self._status: ServerStatus | None = None
        self._met: set[Replica] = set()
        self._states: dict[Model, tuple[State, float]] = {}
        self._chores: set[asyncio.Task[Any]] = set()

    async def run(self) -> None:
        while True:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self.plugin.has_news.wait(), _LOOK_EVERY_S)
            self.plugin.has_news.clear()
            with suppress(PluginError):  # whoever started TorchServe sees that it has ended
                await self.look()

    async def look(self) -> None:
        """Brings the catalog up to date, and acts on it."""
        report = await self.plugin.report()
        for model in self.catalog.take(report):
            self._start_chore(self._check_adopted(model))
        self.ledger.take(report.usage)
        self._take_relayed()
        replicas = {r: model for model in self.catalog for r in model.replicas if r.report.status}
        for replica in replicas.keys() - self._met:
            self._start_chore(self._set_up(replicas[replica], replica))
        self._met = set(replicas)
        self.loader.step()
        self._note_new_states()
        self.catalog.publish()
        self._status = None
        self._looked.set()
        self._looked = asyncio.Event()

    async def next_look(self) -> None:
        await self._looked.wait()

    async def ask(self, name: str, key: str, headers: dict[str, str], body: bytes) -> Answer:
        """Sends a batch's line. A spare one takes no room from a model that people are using."""
        is_spare = headers.get(Header.BATCH) == "spare"
        counted = self.catalog.versions(name) if is_spare else []
        for model in counted:
            model.spare_lines += 1
        try:
            return await self.plugin.ask_model(name, key, headers, body)
        finally:
            for model in counted:
                model.spare_lines -= 1

    def status(self) -> ServerStatus:
        """As of the last look."""
        self._status = self._status or self._make_status()
        return self._status

    def _make_status(self) -> ServerStatus:
        report, settings = self.catalog.report, self.settings
        models = [model_status(model) for model in self.catalog if model.report]
        used = sorted(self.ledger.since_start.items())
        usage = [KeyUsage(*names, *counts) for names, counts in used]
        rest = str(settings.private_folder), str(settings.log), settings.refused_edit
        return ServerStatus(report.healthy, report.unsent, models, usage, *rest)

    async def learn_card(self, model: Model) -> None:
        """A loaded model knows its final length, and its hooks may change what it lists."""
        for replica in [each for each in model.replicas if each.state is State.READY][:1]:
            answer = await self.plugin.ask_worker(model.address_of(replica), "/v1/models")
            with suppress(ValueError, LookupError):  # a user's middleware may refuse us
                model.description.card = json.loads(answer.body)["data"][0]

    async def _set_up(self, model: Model, replica: Replica) -> None:
        for digest in model.killers:
            self._refuse(model, replica, digest)
        await self.adapters.set_up(model, replica)
        if model.adapter_changes:
            self.loader.greet(model, replica)
        self.plugin.has_news.set()

    async def _check_adopted(self, model: Model) -> None:
        if model.config.on_demand:
            with suppress(TsvllmError):  # its worker says why
                await self.registrar.describe([model])
        model.is_checked = True

    def _take_relayed(self) -> None:
        relayed, self.plugin.relayed = self.plugin.relayed, []
        for name, message in relayed:
            if message["type"] == "finished":
                self.ledger.note([FinishedRequest(**each) for each in message["requests"]])
            for model in self.catalog.versions(name)[-1:] if message["type"] == "killer" else ():
                model.killers = [*model.killers[-_MOST_KILLERS:], message["digest"]]
                for replica in model.replicas:
                    self._refuse(model, replica, message["digest"])

    def _refuse(self, model: Model, replica: Replica, digest: str) -> None:
        headers = {Header.CONTROL: Control.REFUSE, Header.DIGEST: digest}
        self.plugin.send("tell", **model.address_of(replica), headers=headers)

    def _note_new_states(self) -> None:
        now, before = time.monotonic(), self._states
        self._states = {model: before.get(model, (State.UNLOADED, now)) for model in self.catalog}
        for model, (old, since) in self._states.items():
            name, state = model.served_name, model.state
            # A worker that has started is `unloaded` until there is room for its engine.
            if state is old or (
                old is State.LOADING and state is State.UNLOADED and model.replicas
            ):
                continue
            self._states[model] = state, now
            if state is State.READY:
                log.info("%s is ready, after %.1f s", name, now - since)
                if model.config.on_demand:
                    self._start_chore(self.learn_card(model))
            elif state is State.FAILED and model.failure:
                log.error("%s did not load: %s", name, model.failure)
            elif state is State.ASLEEP or (state is State.UNLOADED and old is not State.FAILED):
                log.info("%s is %s", name, state.value)

    def _start_chore(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.ensure_future(work)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)
