"""Takes one version of a model from its config to TorchServe's registry, and out again."""

import asyncio
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tsvllm.config import Config
from tsvllm.controller.models.catalog import Catalog
from tsvllm.controller.models.messages import Call
from tsvllm.controller.models.model import NOT_LOADED, Model
from tsvllm.controller.models.plugin import Plugin, PluginError
from tsvllm.controller.settings import Settings
from tsvllm.deploy import packaging
from tsvllm.deploy.check import placement
from tsvllm.deploy.check.model_source import check_model
from tsvllm.engine.hosts.check import check_cluster
from tsvllm.engine.options.description import describe
from tsvllm.errors import ConfigError
from tsvllm.protocol import WAITS_FOR_ORDER
from tsvllm.system import machine

# Blocks while a function runs in a process of its own, which may import vLLM and a user's code.
InFork = Callable[[Callable[[], Any]], Any]


class Registrar:
    def __init__(
        self, catalog: Catalog, plugin: Plugin, settings: Settings, in_fork: InFork
    ) -> None:
        self._catalog = catalog
        self._plugin = plugin
        self._settings = settings
        self._in_fork = in_fork

    async def in_fork(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Raises the function's exception, or ChildProcessError if its process dies."""
        return await asyncio.to_thread(self._in_fork, partial(function, *arguments))

    async def package(self, models: list[Model], replacing: Model | None = None) -> None:
        """Refuses missing files, and models that do not fit beside those that stay loaded."""
        configs = [model.config for model in models]
        await asyncio.gather(*(asyncio.to_thread(check_model, config) for config in configs))
        if self._settings.ray:
            local = [config for config in configs if not config.remote]
            await asyncio.to_thread(check_cluster, self._settings.ray, local)
        else:
            configs = await self._place(configs, replacing)
        for model, config in zip(models, configs, strict=True):
            is_first = not self._catalog.stage.started
            name = model.name if is_first else f"{model.name}-{model.version}"
            folder = self._settings.model_store / name
            packaging.package(
                config,
                folder,
                model.name,
                model.version,
                marks=[WAITS_FOR_ORDER],
                secrets_in=self._settings.private_folder,
            )
            model.package = folder

    async def describe(self, models: list[Model]) -> None:
        """Has vLLM check the models' options and hooks, and say what it knows of them."""
        found = await self.in_fork(describe, [model.config for model in models])
        for model, description in zip(models, found, strict=True):
            if model.config.entry and model.package:
                await self.in_fork(packaging.check_hooks, model.package)
            if not model.has_served:
                model.description = description

    async def try_out(self, config: Config) -> None:
        """Runs the checks of `package` and `describe` on the model alone, and leaves no files."""
        await asyncio.to_thread(check_model, config)
        with tempfile.TemporaryDirectory() as scratch:
            model = Model("trial", "1", config, Path(scratch, "trial"))
            packaging.package(config, Path(scratch, "trial"), model.name)
            await self.describe([model])

    async def register(self, model: Model) -> None:
        """Registers the model with TorchServe. It gets no worker until the loader wants one."""
        assert model.package is not None
        self._catalog.publish()
        await self._plugin.call(Call(register=model.package.name))

    async def unregister(self, model: Model) -> None:
        with suppress(PluginError):
            await self._plugin.call(Call(unregister=model.address))
        self._catalog.drop(model)
        if model.package:
            with suppress(ConfigError):  # someone has put files of their own into it
                packaging.remove(model.package)

    async def _place(self, configs: list[Config], replacing: Model | None) -> list[Config]:
        """A new version takes the devices of the one that it replaces only if no others will do."""
        gpus = await asyncio.to_thread(machine.gpus)
        evictable = [model for model in self._catalog if not model.is_pinned]
        try:
            return await asyncio.to_thread(placement.place, configs, _without(evictable, gpus))
        except ConfigError:
            if not (replacing and replacing.is_pinned):
                raise
        freed = _without([*evictable, replacing], gpus)
        return await asyncio.to_thread(placement.place, configs, freed)


def _without(models: list[Model], gpus: list[machine.Device]) -> list[machine.Device]:
    """The GPUs as they would be once these models had freed their memory."""
    loaded = [
        r.status.shares for model in models for r in model.replicas if r.state not in NOT_LOADED
    ]
    freed = []
    for index, gpu in enumerate(gpus):
        share = sum(shares.get(_device_name(index), 0) for shares in loaded)
        free_bytes = min(gpu.total_bytes, gpu.free_bytes + int(share * gpu.total_bytes))
        freed.append(replace(gpu, free_bytes=free_bytes))
    return freed


def _device_name(index: int) -> str:
    """A worker names a card as the machine does, not by its place among the visible ones."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return f"gpu{visible[index].strip() if visible[0] and index < len(visible) else index}"
