"""The routes under `/tsvllm` on the management port, through which the commands ask for changes."""

import asyncio
import logging
import pickle
import uuid
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec
from cachetools import LRUCache
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tsvllm.config import Config, saving
from tsvllm.controller.changes.change import Change, ChangeRequest
from tsvllm.controller.changes.changes import UPGRADE_ADVICE, Changes
from tsvllm.controller.changes.file_follower import FileFollower, Save
from tsvllm.controller.controller import Controller
from tsvllm.controller.http.web import caller_of
from tsvllm.errors import ConfigError, RequestError, TsvllmError

log = logging.getLogger("tsvllm")

_REMEMBERED_CHANGES = 1000


class Management:
    def __init__(self, controller: Controller, changes: Changes, file: FileFollower | None) -> None:
        self._controller = controller
        self._catalog = controller.catalog
        self._settings = controller.settings
        self._changes = changes
        self._file = file
        self._begun: LRUCache[str, Change] = LRUCache(_REMEMBERED_CHANGES)
        self.routes = [
            Route("/tsvllm/status", self._status),
            Route("/tsvllm/changes", self._begin, methods=["POST"]),
            Route("/tsvllm/changes/{id}", self._follow, methods=["GET", "DELETE"]),
        ]

    async def _status(self, request: Request) -> Response:
        await self._controller.refresh()
        return _json(self._controller.status())

    async def _begin(self, request: Request) -> Response:
        if "origin" in request.headers:
            raise RequestError("A web page may not change the models.", 403)
        try:
            asked = msgspec.json.decode(request.query_params.get("asked", ""), type=ChangeRequest)
        except msgspec.MsgspecError as error:
            raise RequestError(f"That is not a change that this release knows: {error}") from None
        change_id, key = uuid.uuid4().hex, caller_of(request).name or "-"
        self._begun[change_id] = Change(partial(self._carry_out, asked, key))
        return _json(change_id)

    async def _follow(self, request: Request) -> Response:
        if (change := self._begun.get(request.path_params["id"])) is None:
            raise RequestError("There is no such change.", 404)
        if request.method == "DELETE":
            change.interrupt()
        await asyncio.wait([change.task], timeout=0.2)
        return _json(change.status)

    async def _carry_out(self, asked: ChangeRequest, key: str, change: Change) -> str:
        config = self._take_config(asked.config_file) if asked.config_file else None
        file = self._file
        if asked.save and file is None:
            raise ConfigError("--save needs a server that was started from a server's file")
        if asked.save and file:
            await file.read()  # if it is broken, the change is not made at all
        while not self._catalog.stage.started:
            await self._controller.next_report()
        if config:
            outcome, save = await self._bring(change, asked, config)
        elif asked.action in ("load", "unload"):
            act = self._changes.load if asked.action == "load" else self._changes.unload
            outcome, save = await act(asked.name), None
        else:
            outcome, save = await self._change_without_config(change, asked)
        log.info("change key=%s %s: %s", key, asked.action, outcome)
        if save and file and asked.save:
            try:
                path = await file.save(save)
            except (TsvllmError, OSError) as error:
                raise TsvllmError(f"{outcome}, but only until a restart: {error}") from None
            change.step(f"saved in {path}")
        elif save:
            advice = "edit its file, or pass --save next time" if file else "use a server's file"
            change.step(f"the change lasts until the server restarts; to keep it, {advice}")
        return outcome

    async def _bring(
        self, change: Change, asked: ChangeRequest, config: Config
    ) -> tuple[str, Save]:
        self._require_model_api()
        if asked.action == "add":
            outcome = await self._changes.add(change, config)
            return outcome, lambda path: saving.save_model(path, config)
        old = self._catalog.find(asked.name or config.name, UPGRADE_ADVICE)
        if old.config.on_demand and not self._settings.apply(config).on_demand:
            config = replace(config, on_demand=True)
        outcome = await self._changes.upgrade(change, config, old.name, asked.version)
        return outcome, lambda path: saving.save_model(path, config, old.served_name)

    async def _change_without_config(
        self, change: Change, asked: ChangeRequest
    ) -> tuple[str, Save]:
        names = {model.name for model in self._catalog}
        if not asked.name and len(names) != 1:
            raise ConfigError(f"say with --name which model gets the adapter: {', '.join(names)}")
        model = self._catalog.find(asked.name or names.pop())
        served, adapter = model.served_name, asked.adapter or asked.name
        if asked.action == "remove" and asked.name in model.config.presets:
            advice = "Take it out of handler.presets in that model's config."
            raise ConfigError(f"'{asked.name}' is a preset of {served}. {advice}")
        if asked.action == "remove" and adapter not in model.adapters:
            self._require_model_api()
            outcome = await self._changes.remove(change, asked.name, has_deadline=True)
            return outcome, lambda path: saving.drop_model(path, served)
        change.commit()
        if asked.action == "remove":
            await self._controller.adapters.remove(model, adapter)
            outcome = f"{adapter} is removed"
        else:
            body = {"lora_name": adapter, "lora_path": asked.adapter_path}
            await self._controller.adapters.add(model, body)
            outcome = f"{adapter} is an adapter of {served}"
        return outcome, lambda path: saving.save_adapter(path, served, adapter, asked.adapter_path)

    def _take_config(self, name: str) -> Config:
        """A config can run code, so it comes through a folder that only our user can write to."""
        file = self._settings.private_folder / f"{Path(name).stem}.pickle"
        try:
            return pickle.loads(file.read_bytes())
        finally:
            file.unlink(missing_ok=True)

    def _require_model_api(self) -> None:
        if not self._settings.allows_changes:
            raise TsvllmError("start TorchServe with --enable-model-api to change its models")


def _json(content: object) -> Response:
    return Response(msgspec.json.encode(content), media_type="application/json")
