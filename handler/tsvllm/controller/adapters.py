"""Adds and removes a model's adapters, on every worker that it has or will have."""

import asyncio
import json
import logging
from collections import defaultdict
from typing import Any

from tsvllm.controller.catalog import Catalog
from tsvllm.controller.model import Model, Replica
from tsvllm.controller.plugin import Answer, Plugin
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
        """`body` is that of vLLM's request. All replicas get the adapter, or none does."""
        name = body["lora_name"]
        async with self._turns[model.name]:
            is_new = name not in model.adapters
            await self._check(model, body)
            answers = await self._ask_all(model, LOAD, body)
            # A worker that has just died gets the adapter when it is back.
            if refusal := next((a for a in answers if a.status not in (200, 503)), None):
                if is_new:
                    await self._ask_all(model, UNLOAD, {"lora_name": name})
                raise ModelError(refusal.body, refusal.status, {})
            self._record(model, name, body)

    async def remove(self, model: Model, name: str) -> None:
        async with self._turns[model.name]:
            if name not in model.adapters:
                raise RequestError(f"The lora adapter '{name}' cannot be found.", 404)
            await self._ask_all(model, UNLOAD, {"lora_name": name})
            self._record(model, name, None)

    async def set_up(self, model: Model, replica: Replica) -> None:
        """Makes every change so far in a worker that has just started."""
        async with self._turns[model.name]:
            for name, body in list(model.adapter_changes.items()):
                # Its config may have an adapter of this name.
                await self._ask(model, replica, UNLOAD, {"lora_name": name})
                answer = body and await self._ask(model, replica, LOAD, body)
                if answer and answer.status not in (200, 503):
                    said = answer.body.decode(errors="replace")
                    log.warning("%s has lost its adapter %s: %s", model.served_name, name, said)
                    model.adapter_changes[name] = None
            replica.is_set_up = True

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
        if not any(replica.status.routes for replica in model.replicas):
            try:
                await asyncio.to_thread(model_folder.check_adapter, config, name, body["lora_path"])
            except ConfigError as error:
                raise RequestError(str(error)) from None

    def _record(self, model: Model, name: str, body: dict[str, Any] | None) -> None:
        for version in self._catalog.versions(model.name):
            version.adapter_changes[name] = body
        self._catalog.publish()

    async def _ask_all(self, model: Model, path: str, body: dict[str, Any]) -> list[Answer]:
        """Also the workers of a version that is loading beside this one."""
        return await asyncio.gather(
            *(
                self._ask(version, replica, path, body)
                for version in self._catalog.versions(model.name)
                for replica in version.replicas
                if replica.is_set_up
            )
        )

    async def _ask(self, model: Model, replica: Replica, path: str, body: object) -> Answer:
        headers = {Header.ADMIN: "true", "content-type": "application/json"}
        worker = model.address_of(replica)
        return await self._plugin.ask_worker(worker, path, json.dumps(body).encode(), headers)
