"""Starts one replica's engines, one start at a time on each device, and explains a failed start."""

import asyncio
import logging
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tsvllm.config import Config
from tsvllm.config.schema import ENGINE
from tsvllm.engine.hosts.base import Cause, Placement
from tsvllm.engine.hosts.choice import choose_host
from tsvllm.engine.inside.faults import Mailbox
from tsvllm.engine.lifecycle import startup_plan
from tsvllm.engine.lifecycle.connector import EngineIds
from tsvllm.engine.lifecycle.process import EngineLost, EngineProcess, summary
from tsvllm.engine.lifecycle.sleep import Sleep, choose_sleep_mode
from tsvllm.engine.service import NeedsNewWorker, Service
from tsvllm.errors import ConfigError, TsvllmError
from tsvllm.system.device_queue import DeviceQueue

log = logging.getLogger("tsvllm")

_ENDED_WHILE_LOADING = "Engine core initialization failed"


class Launcher:
    def __init__(
        self, config: Config, args: Namespace, service: Service, faults: Mailbox, locks: Path
    ) -> None:
        """Makes the last changes to `args`. `locks` is a folder that the server's workers share."""
        choose_sleep_mode(config, args, service.features)
        startup_plan.note_options(config, args)
        self.step = ""  # what a start is doing now
        self.host = choose_host(config, args, faults, locks)
        self._queue = DeviceQueue(locks)
        self.sleep = Sleep(config, args, service.features, self._queue)
        self._config = config
        self._service = service
        self._ids = EngineIds(config, args)
        self._timeout_s = config.torchserve.get("startupTimeout", 1200)

    async def start(self) -> EngineProcess:
        engine = EngineProcess(await self._find_placement(), self._ids.next())
        try:
            self.step = "waiting for its turn on the device"
            async with self._queue.lock(engine.placement.devices):
                await self._load(engine)
        except BaseException as error:
            engine.placement.close()
            may_be_ours = isinstance(error, TsvllmError) and not isinstance(error, EngineLost)
            if not (may_be_ours and self._service.drafts.are_tried):
                raise
            self._service.drafts.give_up(f"the engine did not start with them: {error}")
            return await self.start()
        await engine.placement.started(engine.processes)
        if self._config.on_demand and not await self.sleep.first_sleep(engine):
            await engine.stop()
            return await self.start()
        return engine

    async def has_memory_for_another(self) -> bool:
        return await self.host.has_memory_for_another()

    async def _find_placement(self) -> Placement:
        self.step = "waiting for a machine with enough free memory"
        try:
            return await asyncio.wait_for(self.host.find_placement(), self._timeout_s)
        except asyncio.TimeoutError:
            problem = f"no machine had enough free memory for the engine within {self._timeout_s} s"
            raise TsvllmError(f"{problem} (startupTimeout)") from None

    async def _load(self, engine: EngineProcess) -> None:
        self.step = f"starting the engine on {engine.placement.host_name}"
        log.info(self.step)
        try:
            await engine.start(self._service.start_engine, self._timeout_s)
            if self._service.app is None:
                await engine.unless_lost(self._service.build_app(engine), self._timeout_s)
        except BaseException as error:
            log.debug("the engine did not start", exc_info=True)
            cause = await engine.placement.cause_of_end()
            await engine.stop()
            if isinstance(error, (NeedsNewWorker, ConfigError)) or not isinstance(error, Exception):
                raise
            raise self._explain(error, cause) from error

    def _explain(self, error: Exception, cause: Cause) -> TsvllmError:
        if cause.text:
            return (EngineLost if cause.is_loss else TsvllmError)(cause.text)
        if isinstance(error, asyncio.TimeoutError):
            problem = f"the engine did not start within {self._timeout_s} s (startupTimeout)"
            return TsvllmError(problem)
        if isinstance(error, EngineLost) or _ENDED_WHILE_LOADING in str(error):
            return EngineLost("the engine's process ended while it loaded, as when memory runs out")
        if option := self._option_at_fault(error):
            return ConfigError(summary(error), (*ENGINE, option))
        return TsvllmError(summary(error))

    def _option_at_fault(self, error: Exception) -> str | None:
        """pydantic, which wraps vLLM's own checks, names the field that one has refused."""
        faults: Callable[[], list[Any]] = getattr(error, "errors", list)
        fields = (field for each in faults() for field in each["loc"]) if callable(faults) else ()
        return next((field for field in fields if field in self._config.engine), None)
