"""The models of one server. It keeps them in step with what TorchServe has registered."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tsvllm.config import load_config
from tsvllm.controller.listing import listing_of
from tsvllm.controller.model import Model, Replica
from tsvllm.controller.plugin import ModelReport, Plugin, Report
from tsvllm.errors import ConfigError

log = logging.getLogger("tsvllm")


class Catalog:
    def __init__(self, plugin: Plugin) -> None:
        self.report = Report()
        self._plugin = plugin
        self._models: list[Model] = []
        self._listed: dict[Model, dict[str, Any]] = {}
        self._unreadable: set[str] = set()

    def __iter__(self) -> Iterator[Model]:
        return iter(list(self._models))

    def versions(self, name: str) -> list[Model]:
        """Those of the model that has this name, with the one that serves last."""
        having = {model.name for model in self if name in (model.name, *model.names)}
        found = [model for model in self if model.name in having]
        return sorted(found, key=lambda model: model.is_serving)

    def find(self, name: str, advice: str = "") -> Model:
        if versions := self.versions(name):
            return versions[-1]
        listed = ", ".join(model.served_name for model in self if model.is_serving) or "none"
        raise ConfigError(f"the server has no model '{name}'; it has: {listed}.{advice}")

    def add(self, model: Model) -> None:
        """A new version keeps its model's place in the list."""
        places = [at for at, other in enumerate(self._models) if other.name == model.name]
        self._models.insert(places[-1] + 1 if places else len(self._models), model)

    def drop(self, model: Model) -> None:
        if model in self._models:
            self._models.remove(model)
            self._listed.pop(model, None)
            self._plugin.send("list", **model.address)

    def take(self, report: Report) -> list[Model]:
        """Returns the models that someone else has just registered, as under `torchserve`."""
        self.report = report
        reported = {(each.name, each.version): each for each in report.models}
        for model in self:
            if each := reported.pop((model.name, model.version), None):
                _update(model, each)
            elif model.report:
                self.drop(model)
        return list(filter(None, map(self._adopt, reported.values())))

    def publish(self) -> None:
        """Tells the plugin what has changed of the models, ahead of any later call."""
        for model in self:
            if (listing := listing_of(model)) != self._listed.get(model):
                self._listed[model] = listing
                self._plugin.send("list", **model.address, listing=listing)

    def _adopt(self, report: ModelReport) -> Model | None:
        if report.folder in self._unreadable:
            return None
        try:
            config = load_config(Path(report.folder, report.config_file))
        except ConfigError:
            self._unreadable.add(report.folder)  # its worker says why
            return None
        model = Model(report.name, report.version, config, takes_requests=True)
        model.is_pinned = not config.on_demand
        _update(model, report)
        self.add(model)
        return model


def _update(model: Model, report: ModelReport) -> None:
    known = {(each.report.slot, each.report.id): each for each in model.replicas}
    model.report, model.replicas = report, []
    for worker in report.workers:
        replica = known.get((worker.slot, worker.id)) or Replica(worker)
        replica.report = worker
        model.replicas.append(replica)
        model.last_fault = replica.status.last_fault or worker.death or model.last_fault
        # Only a worker that has loaded the model knows its routes and its features.
        if worker.status and (worker.status.routes or not model.last_status.routes):
            model.last_status = worker.status
