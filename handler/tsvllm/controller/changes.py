"""`tsvllm add`, `upgrade` and `remove`: they change a running server, and drop no request."""

import re
import time
from contextlib import suppress
from pathlib import Path

from tsvllm.config import Config
from tsvllm.controller import room
from tsvllm.controller.admin import FIRST_VERSION, Admin, has_started
from tsvllm.controller.progress import Progress
from tsvllm.controller.signals import Signals
from tsvllm.controller.status import ModelStatus
from tsvllm.deploy import conflicts
from tsvllm.deploy.check import model_folder
from tsvllm.deploy.package import packaging
from tsvllm.errors import ConfigError, TsvllmError
from tsvllm.protocol import State

_POLL_S = 0.2


class Change:
    """One command's work on a server. If it fails or is interrupted, it leaves nothing behind."""

    def __init__(self, admin: Admin, verbose: bool = False) -> None:
        self.status = admin.status()
        self._admin = admin
        self._store = Path(self.status.model_store)
        self._progress = Progress(self._store.parent / "logs" / "tsvllm.log", verbose)
        self._signals = Signals()

    def add(self, config: Config) -> None:
        if any(config.name == model.name for model in self.status.models):
            advice = "Replace it with `tsvllm upgrade`, or give this one another --name."
            raise ConfigError(f"the server has a model '{config.name}' already. {advice}")
        conflicts.check([config], self.status.max_loaded, self.status.models)
        self._progress.step(f"{'checking' if config.on_demand else 'loading'} {config.name}")
        self._start(config, config.name, FIRST_VERSION)
        self.status = self._admin.status()

    def upgrade(self, config: Config, old: ModelStatus, version: str | None) -> str:
        """Returns the new version. If it does not load, the old one goes on serving."""
        taken = [model.version for model in self.status.models if model.name == old.name]
        numbers = [int(match[0]) for each in taken if (match := re.match(r"\d+", each))]
        version = version or f"{max(numbers, default=1) + 1}.0"
        if version in taken:
            raise ConfigError(f"{old.name} has a version {version} already")
        others = [model for model in self.status.models if model.name != old.name]
        conflicts.check([config], self.status.max_loaded, others)
        self._progress.step(f"loading {old.name} {version} beside {old.version}")
        try:
            self._start(config, old.name, version, replaces=True)
        except BaseException:
            self._progress.step(f"{old.version} is still serving")
            raise
        self._progress.step(f"switched to {version}; draining {old.version}")
        self._drain(old, signals_borne=1)
        self._unregister(old.name, old.version, old.url)
        return version

    def remove(self, versions: list[ModelStatus]) -> None:
        name = versions[0].name
        self._admin.call("POST", "/tsvllm/retire", model=name)
        try:
            for model in versions:
                self._drain(model, signals_borne=0)
            self._signals.check()
        except BaseException:
            self._admin.call("DELETE", "/tsvllm/retire", model=name)
            self._progress.step(f"{name} is still serving")
            raise
        for model in versions:
            self._unregister(name, model.version, model.url)

    def _start(self, config: Config, name: str, version: str, replaces: bool = False) -> None:
        model_folder.check_files(config)
        config = room.place(config, self.status)
        folder = f"{name}-{packaging.check_name('version', version)}"
        packaging.package(config, self._store / folder, name, version)
        try:
            while not self._reserve(config, name, version):
                self._pause()
            self._signals.check()
            self._admin.register(folder)
            while not self._has_started(config, name, version):
                self._pause()
            self._signals.check()
            if replaces:
                self._admin.call("PUT", f"/models/{name}/{version}/set-default")
        except BaseException:
            with suppress(TsvllmError):
                self._admin.call("DELETE", f"/models/{name}/{version}")
            packaging.remove(self._store / folder)
            raise

    def _reserve(self, config: Config, name: str, version: str) -> bool:
        """Has models that are on demand step aside for one that is not. True once they have."""
        return config.on_demand or self._admin.reserve(name, version, room.shares(config))

    def _has_started(self, config: Config, name: str, version: str) -> bool:
        self._reserve(config, name, version)  # it would lapse
        return has_started(self._admin.model(name, version), config, self._progress)

    def _pause(self) -> None:
        time.sleep(_POLL_S)
        self._progress.follow(loading=True)
        self._signals.check()

    def _drain(self, model: ModelStatus, signals_borne: int) -> None:
        """Its `drain_timeout_s` does not run while its requests wait for it to load."""
        left_s = model.drain_timeout_s
        time.sleep(0.3)  # a request that was routed just now may not be counted yet
        while len(self._signals.received) <= signals_borne:
            model = self._admin.model(model.name, model.version)
            if not model.open:
                return
            if left_s <= 0:
                self._progress.step(f"{model.open} requests outlast limits.drain_timeout_s")
                return
            time.sleep(_POLL_S)
            if any(each.state in (State.READY, State.DRAINING) for each in model.workers):
                left_s -= _POLL_S

    def _unregister(self, name: str, version: str, folder: str) -> None:
        self._admin.call("DELETE", f"/models/{name}/{version}")
        if folder == f"{name}-{version}":  # `add` or `upgrade` made it
            with suppress(ConfigError):
                packaging.remove(self._store / folder)
