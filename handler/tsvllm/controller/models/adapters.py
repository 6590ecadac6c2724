"""Adds and removes a model's adapters. The changes reach its workers in their orders."""

import asyncio
import json
import logging
from collections import defaultdict
from typing import Any

from tsvllm.controller.models.catalog import Catalog
from tsvllm.controller.models.messages import Answer
from tsvllm.controller.models.model import Model
from tsvllm.controller.models.plugin import Plugin
from tsvllm.deploy.check import model_folder
from tsvllm.errors import ConfigError, ModelError, RequestError
from tsvllm.protocol import Header

log = logging.getLogger("tsvllm")

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


class Adapters:
    def __init__(self, catalog: Catalog, plugin: Plugin) -> None:
        self._catalog = catalog
        self._plugin = plugin
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def add(self, model: Model, body: dict[str, Any]) -> None:
        """`body` is that of vLLM's request. If one replica refuses it, the others undo it."""
        name = body["lora_name"]
        async with self._turns[model.name]:
            earlier = model.adapters.get(name)
            await self._check(model, body)
            # Only an engine can say for sure that it takes the adapter, so the workers try it now.
            answers = await self._ask_all(model, LOAD, body)
            # A worker that has just died gets the adapter when it is back.
            if refusal := next((a for a in answers if a.status not in (200, 503)), None):
                if earlier:
                    restored = {"lora_name": name, "lora_path": earlier, "load_inplace": True}
                    await self._ask_all(model, LOAD, restored)
                else:
                    await self._ask_all(model, UNLOAD, {"lora_name": name})
                raise ModelError(refusal.body, refusal.status, {})
            await self._record(model, name, body)

    async def remove(self, model: Model, name: str) -> None:
        async with self._turns[model.name]:
            if name not in model.adapters:
                raise RequestError(f"The lora adapter '{name}' cannot be found.", 404)
            await self._record(model, name, None)

    def drop_lost(self) -> None:
        """Stops listing an adapter that a new worker could not load, as when its files went."""
        for model in self._catalog:
            for replica in (each for each in model.replicas if each.has_loaded):
                ordered, replica.first_adapters = replica.first_adapters, {}
                for name, body in ordered.items():
                    is_current = body and model.adapter_changes[name] is body
                    if is_current and name not in replica.status.adapters:
                        log.warning("%s has lost its adapter %s", model.served_name, name)
                        model.adapter_changes[name] = None

    async def _check(self, model: Model, body: dict[str, Any]) -> None:
        """What can be told with no engine, since the model may have none."""
        name, config = body["lora_name"], model.config
        others = [each for each in self._catalog if each.name != model.name]
        if name in model.own_names or any(name in (m.name, *m.names) for m in others):
            raise RequestError(f"The name '{name}' is in use already.")
        if name in model.adapters and not body.get("load_inplace"):
            # vLLM's clients know this case by the words "already been loaded".
            raise RequestError(
                f"An adapter named '{name}' has already been loaded. "
                "Remove it first, or replace it with 'load_inplace': true."
            )
        if not model.takes_adapters:
            raise RequestError("This model takes no adapters. Serve it with --enable-lora.")
        if not model.has_app:
            try:
                await asyncio.to_thread(model_folder.check_adapter, config, name, body["lora_path"])
            except ConfigError as error:
                raise RequestError(str(error)) from None

    async def _record(self, model: Model, name: str, body: dict[str, Any] | None) -> None:
        """Returns once the plugin knows of the change, and has passed it on to the workers."""
        for version in self._catalog.versions(model.name):
            version.adapter_changes[name] = body
        await self._catalog.publish_and_wait()

    async def _ask_all(self, model: Model, path: str, body: dict[str, Any]) -> list[Answer]:
        """Also the workers of a version that is loading beside this one."""
        headers = {Header.ADMIN: "true", "content-type": "application/json"}
        return await asyncio.gather(
            *(
                self._plugin.ask_worker(replica.report.id, path, json.dumps(body).encode(), headers)
                for version in self._catalog.versions(model.name)
                for replica in version.replicas
                if replica.report.status
            )
        )
