"""Follows edits to a server's file and to the configs that it names, by making the changes."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tsvllm.config import Config
from tsvllm.config.saving import Saved
from tsvllm.config.server_file import ServerFile
from tsvllm.controller.changes.change import Change
from tsvllm.controller.changes.changes import Changes
from tsvllm.controller.controller import Controller
from tsvllm.controller.models.model import Model
from tsvllm.deploy import conflicts
from tsvllm.errors import ConfigError, TsvllmError

log = logging.getLogger("tsvllm")

_POLL_S = 0.5
# A running server takes these up. The other flags need a restart.
_LIVE_FLAGS = {"on_demand", "access_log", "max_loaded", "handler", "extra_files"}
# Writes a command's change to a server's file.
Save = Callable[[Path], Saved]


class FileFollower:
    """It acts on what an edit has changed, so what a command has added or removed stays so."""

    def __init__(
        self, controller: Controller, changes: Changes, read: Callable[[], ServerFile]
    ) -> None:
        self._controller = controller
        self._catalog = controller.catalog
        self._settings = controller.settings
        self._changes = changes
        self._read = read
        self._file = controller.settings.file
        # Each model's config as of the last edit that took effect for it, or None if it is removed.
        self._applied: dict[str, Config | None] = {**_by_name(self._file.configs)}
        self._problem = ""
        self._using_file = asyncio.Lock()
        # The files' contents when they were last followed. They may change while the server starts.
        self._seen: list[bytes] | None = None

    async def run(self) -> None:
        before = _contents(self._file.watched)
        while True:
            await asyncio.sleep(_POLL_S)
            now = _contents(self._file.watched)
            # A file that is half written may be valid, so it must be the same in two polls.
            if now == before and (now != self._seen or self._problem):
                is_new, self._seen = now != self._seen, now
                await self._follow(is_new)
            before = now

    def read_again(self) -> None:
        """Follows the files though they are unchanged, so an edit that failed is tried again."""
        self._seen = None

    async def read(self) -> ServerFile:
        return await asyncio.to_thread(self._read)

    async def save(self, write: Save) -> Path:
        """Writes a change that a command has made, and notes it as applied.

        If it were followed like a user's edit, it could undo what a later command has done.
        """
        async with self._using_file:
            saved = await asyncio.to_thread(write, self._file.path)
            # With the command line's flags on top, as the models run.
            before, after = (_by_name(map(self._file.apply, each)) for each in saved)
            for name in {*before, *after}:
                if _same(before.get(name), self._applied.get(name)):  # no edit of it is pending
                    self._applied[name] = after.get(name)
        return self._file.path

    async def _follow(self, is_new: bool) -> None:
        """A file that could not be read is tried again, as it may name one that comes later."""
        try:
            async with self._using_file:
                file = await self.read()
        except TsvllmError as error:
            if is_new or str(error) != self._problem:
                self._refuse(f"the edit changes nothing: {error}")
            self._problem = str(error)
            return
        self._problem, self._file.watched = "", file.watched
        wanted = _by_name(file.configs)
        changed = {n: c for n, c in wanted.items() if not _same(c, self._applied.get(n))}
        gone = [name for name, config in self._applied.items() if config and name not in wanted]
        try:
            await self._check(file, changed, gone)
        except TsvllmError as error:
            self._refuse(f"the edit changes nothing: {error}")
            return
        self._settings.refused_edit = ""
        self._take_flags(file)
        for name in gone:
            await self._make(name, None)
        for name, config in changed.items():
            await self._make(name, config)

    async def _check(self, file: ServerFile, changed: dict[str, Config], gone: list[str]) -> None:
        """Raises for any fault of the edit that can be found before a model is touched."""
        leaving = {
            model.name for name in (*changed, *gone) for model in self._catalog.versions(name)
        }
        staying = [m.config for m in self._catalog if m.name not in leaving and m.is_serving]
        with file.at("models"):
            conflicts.check(file.configs, 0)
            conflicts.check([*staying, *changed.values()], file.server.get("max_loaded", 0))
        for index, config in enumerate(file.configs):
            if config.name in changed and not self._is_running(config):
                with file.at("models", str(index)):
                    await self._controller.registrar.try_out(config)

    def _take_flags(self, file: ServerFile) -> None:
        old, new = self._file.server, file.server
        for flag in sorted({*old, *new} - _LIVE_FLAGS):
            if old.get(flag) != new.get(flag):
                log.warning("%s: '%s' changes only when the server restarts", file.path, flag)
        self._settings.max_loaded = new.get("max_loaded", 0)
        self._file = self._settings.file = file

    async def _make(self, name: str, config: Config | None) -> None:
        change = Change(lambda change: self._change(change, name, config))
        await change.task
        if change.status.exit_code:
            self._refuse(f"the edit of {name} did not take effect: {change.status.outcome}")
            return
        if change.status.outcome:
            log.info("%s: %s", self._file.path.name, change.status.outcome)
        self._applied[name] = config

    def _refuse(self, problem: str) -> None:
        log.error("%s", problem)
        self._settings.refused_edit = problem

    async def _change(self, change: Change, name: str, config: Config | None) -> str:
        """Makes one model match the file. Returns "" if a command has done that already."""
        await self._changes.wait_for_turn(name)
        if config is None:
            with suppress(ConfigError):
                return await self._changes.remove(change, name)
            return ""
        if not self._catalog.versions(name):
            return await self._changes.add(change, config)
        before = (self._applied.get(name) or config).with_full_paths().adapters
        outcome = ""
        if not self._is_running(config):
            outcome = await self._changes.upgrade(change, config, name)
        model = self._catalog.find(name)
        return await self._change_adapters(model, before, config) or outcome

    async def _change_adapters(self, model: Model, before: dict[str, str], config: Config) -> str:
        wanted, adapters, said = config.with_full_paths().adapters, self._controller.adapters, []
        for name in (before.keys() - wanted.keys()) & model.adapters.keys():
            await adapters.remove(model, name)
            said.append(f"{name} is removed")
        for name, path in wanted.items():
            if path not in (before.get(name), model.adapters.get(name)):
                body = {"lora_name": name, "lora_path": path, "load_inplace": True}
                await adapters.add(model, body)
                said.append(f"{name} is an adapter of {model.served_name}")
        return "; ".join(said)

    def _is_running(self, config: Config) -> bool:
        """Whether a model runs with this config, but for adapters, which need no new version."""
        versions = self._catalog.versions(config.name)
        if not versions or (config.adapters and not versions[-1].takes_adapters):
            return False
        return _same(_without_adapters(config), _without_adapters(versions[-1].config))


def _by_name(configs: Iterable[Config]) -> dict[str, Config]:
    return {config.name: config for config in configs}


def _same(one: Config | None, other: Config | None) -> bool:
    return (one and one.with_full_paths()) == (other and other.with_full_paths())


def _without_adapters(config: Config) -> Config:
    engine = {key: value for key, value in config.engine.items() if key != "enable_lora"}
    return replace(config, adapters={}, engine=engine if config.adapters else config.engine)


def _contents(paths: list[Path]) -> list[bytes]:
    found = []
    for path in paths:
        with suppress(OSError):
            found.append(path.read_bytes())
    return found
