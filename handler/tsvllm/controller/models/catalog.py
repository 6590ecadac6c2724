"""The models of one server. It updates them from each report, and makes the table from them."""

import logging
from collections.abc import Iterator
from pathlib import Path

import msgspec

from tsvllm.config import load_config
from tsvllm.controller.models.listing import listing_of
from tsvllm.controller.models.messages import Call, ModelReport, Report, Table
from tsvllm.controller.models.model import Model
from tsvllm.controller.models.plugin import Plugin
from tsvllm.deploy import conflicts
from tsvllm.errors import ConfigError

log = logging.getLogger("tsvllm")


class Catalog:
    def __init__(self, plugin: Plugin) -> None:
        self.report = Report()
        # How far the server's start or stop has come. `publish` fills in the table's other fields.
        self.stage = Table()
        self._plugin = plugin
        self._models: list[Model] = []
        self._published: Table | None = None
        self._unreadable: set[str] = set()
        self._warnings: list[str] = []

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

    def take(self, report: Report) -> list[Model]:
        """Returns the models that someone else has just registered, as under `torchserve`."""
        self.report = report
        reported = {(each.name, each.version): each for each in report.models}
        for model in self:
            if each := reported.pop((model.name, model.version), None):
                model.take(each)
            elif model.report:
                self.drop(model)
        adopted = list(filter(None, map(self._adopt, reported.values())))
        # Under the stock `torchserve`, the server has started when each model's worker has.
        are_up = self._models and not any(model.package or model.keeps_workers for model in self)
        self.stage.started |= bool(are_up) or report.started
        return adopted

    def publish(self) -> None:
        """Sends the plugin the table if it has changed, ahead of any later call."""
        table = msgspec.structs.replace(
            self.stage,
            max_body_bytes=max((model.config.limits.max_body_bytes for model in self), default=0),
            access_log=any(model.config.access_log for model in self),
            models=[listing_of(model) for model in self],
        )
        if table != self._published:
            self._published = table
            self._plugin.send(Call(table=table))
            self._warn_of_fallbacks()

    def _warn_of_fallbacks(self) -> None:
        configs = [model.config for model in self if self.stage.started]
        names = {name for model in self for name in model.names}
        before, self._warnings = self._warnings, conflicts.missing_fallbacks(configs, names)
        for warning in {*self._warnings}.difference(before):
            log.warning("%s", warning)

    async def enter_stage(self, **flags: bool) -> None:
        """Returns once the plugin acts on these flags of the table."""
        self.stage = msgspec.structs.replace(self.stage, **flags)
        await self.publish_and_wait()

    async def publish_and_wait(self) -> None:
        self.publish()
        await self._plugin.call(Call())

    def _adopt(self, report: ModelReport) -> Model | None:
        # A config that a worker could read is worth another try.
        if report.folder in self._unreadable and not any(each.status for each in report.workers):
            return None
        try:
            config = load_config(Path(report.folder, report.config_file))
        except ConfigError:
            self._unreadable.add(report.folder)  # its worker says why
            return None
        model = Model(report.name, report.version, config, takes_requests=True, keeps_workers=True)
        model.is_pinned = not config.on_demand
        model.take(report)
        self.add(model)
        return model
