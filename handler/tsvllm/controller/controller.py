"""Takes each report from the plugin, decides what follows from it, and sends the table back."""

import asyncio
import json
import logging
import time
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from tsvllm.controller.models.adapters import Adapters
from tsvllm.controller.models.catalog import Catalog
from tsvllm.controller.models.loader import Loader
from tsvllm.controller.models.messages import Call, Report
from tsvllm.controller.models.model import Model
from tsvllm.controller.models.plugin import Plugin
from tsvllm.controller.models.registrar import InFork, Registrar
from tsvllm.controller.models.status import KeyUsage, ServerStatus, model_status
from tsvllm.controller.settings import Settings
from tsvllm.controller.usage.ledger import Ledger
from tsvllm.errors import TsvllmError
from tsvllm.protocol import State

log = logging.getLogger("tsvllm")


class Controller:
    def __init__(self, settings: Settings, ledger: Ledger, in_fork: InFork) -> None:
        self.settings = settings
        self.plugin = Plugin()
        self.catalog = Catalog(self.plugin)
        self.loader = Loader(settings)
        self.adapters = Adapters(self.catalog, self.plugin)
        self.registrar = Registrar(self.catalog, self.plugin, settings, in_fork)
        self.in_fork = self.registrar.in_fork
        self.ledger = ledger
        self._reported = asyncio.Event()
        self._status: ServerStatus | None = None
        self._states: dict[Model, tuple[State, float]] = {}
        self._chores: set[asyncio.Task[Any]] = set()

    async def run(self) -> None:
        """Returns when TorchServe has ended, which whoever started it sees too."""
        async for news in self.plugin.news():
            self.ledger.note(news.rows)
            if news.report:
                self._take(news.report)

    def _take(self, report: Report) -> None:
        for model in self.catalog.take(report):
            self._start_chore(self._check_adopted(model))
        self.ledger.take(report.usage)
        self.adapters.drop_lost()
        self.loader.step(list(self.catalog))
        self.catalog.publish()
        self._log_new_states()
        self._status = None
        self._reported.set()
        self._reported = asyncio.Event()

    async def refresh(self) -> None:
        """Returns once a report that is newer than this call has been acted on."""
        await self.plugin.call(Call())

    async def next_report(self) -> None:
        await self._reported.wait()

    def status(self) -> ServerStatus:
        """As of the last report."""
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
        """Reads the model's entry in `/v1/models` from a ready worker.

        Only a loaded model knows its final `max_model_len`, and its hooks may change the entry.
        """
        for replica in [each for each in model.replicas if each.state is State.READY][:1]:
            answer = await self.plugin.ask_worker(replica.report.id, "/v1/models")
            with suppress(ValueError, LookupError):  # a user's middleware may refuse us
                model.description.card = json.loads(answer.body)["data"][0]

    async def _check_adopted(self, model: Model) -> None:
        """For a model that someone else has registered, as under the stock `torchserve`."""
        if model.config.on_demand:
            with suppress(TsvllmError):  # its worker says why
                await self.registrar.describe([model])
        model.is_checked = True
        while model in self.catalog and not any(r.report.has_started for r in model.replicas):
            await self.next_report()
        model.keeps_workers = False

    def _log_new_states(self) -> None:
        now, before = time.monotonic(), self._states
        self._states = {model: before.get(model, (State.UNLOADED, now)) for model in self.catalog}
        for model, (old, since) in self._states.items():
            name, state = model.served_name, model.state
            if state is old:
                continue
            self._states[model] = state, now
            if state is State.READY:
                log.info("%s is ready, after %.1f s", name, now - since)
                model.last_load_s = now - since if old is State.LOADING else model.last_load_s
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
