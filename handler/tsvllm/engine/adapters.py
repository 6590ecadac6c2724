"""LoRA adapters that are added and removed at run time, and that last through every engine."""

import asyncio
import logging
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tsvllm.engine.lifecycle.process import EngineLost, EngineProcess
from tsvllm.engine.requests.records import Records
from tsvllm.errors import RequestError

log = logging.getLogger("tsvllm")

_TIMEOUT_S = 600


def _check_adapter(args: Any, path: str) -> None:
    """Raises RequestError if this model is certain to refuse the adapter. It needs no engine."""
    from vllm.config import LoRAConfig
    from vllm.lora.peft_helper import PEFTHelper

    if not Path(path).is_absolute():
        return  # it may be on the hub, from which only an engine fetches it
    if not Path(path, "adapter_config.json").is_file():
        raise RequestError(f"There is no adapter in {path}.", 404)
    try:
        adapter = PEFTHelper.from_local_dir(path, None)
        adapter.validate_legal(LoRAConfig(max_lora_rank=args.max_lora_rank))
    except (OSError, TypeError, ValueError) as error:
        raise RequestError(f"The adapter in {path} cannot be loaded: {error}") from None


class Adapters:
    def __init__(self, args: Any, records: Records) -> None:
        self._args = args
        self._configured = [module.name for module in args.lora_modules or ()]
        self._records = records
        self._models: Any = None
        self._engine: EngineProcess | None = None
        # The changes that came while no engine was awake, by the adapter's name. Each is vLLM's
        # request to load it, or None if it is to be removed.
        self.postponed: dict[str, Any] = {}
        # The changes in the controller's latest order, and the path of each adapter's last load.
        self._ordered: Mapping[str, Any] = {}
        self._paths: dict[str, str] = {}
        self._removals: set[asyncio.Task[None]] = set()
        # The cache salt of each name that has been loaded. It is empty until the name is loaded
        # again, when new weights must not hit the KV cache of the old ones.
        self._salts = dict.fromkeys(self._configured, "")

    @property
    def names(self) -> list[str]:
        loaded = self._models.lora_requests if self._models else self._configured
        known = dict.fromkeys(loaded, True) | self.postponed
        return [name for name, present in known.items() if present]

    async def follow(self, changes: Mapping[str, Any]) -> None:
        """Applies the controller's new changes, unless a direct request has made them already."""
        before, self._ordered = self._ordered, changes
        for name, body in changes.items():
            try:
                if name in before and body == before[name]:
                    continue
                if body is None and name in self.names:
                    self.remove({"lora_name": name})
                elif body and (
                    name not in self.names or self._paths.get(name) != body["lora_path"]
                ):
                    await self.add(body | {"load_inplace": name in self.names})
            except RequestError as error:
                log.error("the adapter %s did not load: %s", name, error)

    async def add(self, body: Mapping[str, Any]) -> str:
        from vllm.entrypoints.serve.lora.protocol import LoadLoRAAdapterRequest

        try:
            request = LoadLoRAAdapterRequest.model_validate(body)
        except ValueError as error:
            raise RequestError(f"An adapter needs 'lora_name' and 'lora_path': {error}") from None
        name, path = request.lora_name, request.lora_path
        if not self._args.enable_lora:
            raise RequestError("This model takes no adapters. Serve it with --enable-lora.")
        if name in self._args.served_model_name:
            raise RequestError(f"The name '{name}' conflicts with a served base model.")
        if name in self.names and not request.load_inplace:
            # vLLM's clients know this case by the words "already been loaded".
            raise RequestError(
                f"An adapter named '{name}' has already been loaded. "
                "Remove it first, or replace it with 'load_inplace': true."
            )
        self._paths[name] = path
        if engine := self._engine:
            with suppress(EngineLost):
                return await self._load(engine, request)
        _check_adapter(self._args, path)
        self.postponed[name] = request
        return f"Success: LoRA adapter '{name}' added successfully."

    def remove(self, body: Mapping[str, Any]) -> str:
        name = body.get("lora_name")
        if not isinstance(name, str) or name not in self.names:
            raise RequestError(f"The lora adapter '{name}' cannot be found.", 404)
        self.postponed.pop(name, None)
        if self._models is None:
            self.postponed[name] = None
        else:
            self._models.lora_requests.pop(name, None)
            self._free_unlisted()
        return f"Success: LoRA adapter '{name}' removed successfully."

    def keep_caches_apart(self, llm: Any) -> None:
        """vLLM finds an adapter's KV cache by its name and path, which new weights may share.

        So the requests for an adapter that was loaded anew get a cache salt of their own, in the
        step that every request takes on its way to the engine.
        """
        assign_id = llm.input_processor.assign_request_id

        def salt_and_assign_id(request: Any) -> None:
            if (adapter := request.lora_request) and (salt := self._salts.get(adapter.lora_name)):
                request.cache_salt = f"{salt}{adapter.lora_int_id}-{request.cache_salt or ''}"
            assign_id(request)

        llm.input_processor.assign_request_id = salt_and_assign_id

    async def attach(self, engine: EngineProcess, models: Any) -> None:
        """Brings an engine that is about to serve up to date."""
        self._models, listed = models, models.lora_requests
        for name in self.postponed:
            listed.pop(name, None)
        try:
            for adapter in list(listed.values()):
                if adapter.lora_int_id not in engine.adapter_ids:
                    await self._restore(engine, adapter)
            while self.postponed:
                name, request = next(iter(self.postponed.items()))
                try:
                    if request:
                        await self._load(engine, request)
                except RequestError as error:
                    log.error("the adapter %s did not load: %s", name, error)
                self.postponed.pop(name, None)
        except EngineLost:
            return  # the supervisor will see that too, and the next engine gets the rest
        self._engine = engine
        self._free_unlisted()

    def detach(self) -> None:
        self._engine = None

    async def _load(self, engine: EngineProcess, request: Any) -> str:
        name = request.lora_name
        is_again = name in self._salts
        self._salts[name] = uuid.uuid4().hex if is_again else ""
        result = await engine.unless_lost(self._models.load_lora_adapter(request), _TIMEOUT_S)
        if is_again:  # a request that ran during the load may have cached either weights' output
            self._salts[name] = uuid.uuid4().hex
        if not isinstance(result, str):
            if engine.client.resources.engine_dead:
                raise EngineLost
            raise RequestError(result.error.message, result.error.code)
        engine.adapter_ids.add(self._models.lora_requests[name].lora_int_id)
        return result

    async def _restore(self, engine: EngineProcess, adapter: Any) -> None:
        """Loads an adapter into a new engine before any request needs it.

        If a request caused the load, missing files would kill the engine.
        """
        try:
            await engine.unless_lost(engine.client.add_lora_async(adapter), _TIMEOUT_S)
            engine.adapter_ids.add(adapter.lora_int_id)
        except EngineLost:
            raise
        except Exception as error:
            log.error("the adapter %s did not load again: %s", adapter.lora_name, error)
            self._models.lora_requests.pop(adapter.lora_name, None)

    def _free_unlisted(self) -> None:
        if engine := self._engine:
            listed = {adapter.lora_int_id for adapter in self._models.lora_requests.values()}
            for number in engine.adapter_ids - listed:
                task = asyncio.ensure_future(self._free(engine, number))
                self._removals.add(task)
                task.add_done_callback(self._removals.discard)

    async def _free(self, engine: EngineProcess, number: int) -> None:
        """First waits for the requests that use the adapter, since they would load it again."""
        while any(
            record.request.lora_request and record.request.lora_request.lora_int_id == number
            for record in self._records.all()
        ):
            await asyncio.sleep(0.2)
        if engine is self._engine and number in engine.adapter_ids:
            engine.adapter_ids.remove(number)
            with suppress(Exception):  # a dead engine holds nothing
                await engine.unless_lost(engine.client.remove_lora_async(number), _TIMEOUT_S)
                log.info("the engine has freed a removed adapter")
