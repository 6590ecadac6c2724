"""Puts one replica's engines on their devices and takes them off, in turn with other replicas."""

import asyncio
import logging
import os
from contextlib import AbstractAsyncContextManager
from pathlib import Path

from tsvllm.config import Config
from tsvllm.engine import build
from tsvllm.engine.inside import faults, plugin
from tsvllm.engine.lifecycle.process import EngineLost, EngineProcess, off_the_loop
from tsvllm.engine.service import NeedsNewWorker, Service
from tsvllm.errors import TsvllmError
from tsvllm.system import cores, machine
from tsvllm.system.device_queue import turn_on

log = logging.getLogger("tsvllm")

_VLLM_SHARE = 0.92
_ENDED_WHILE_LOADING = "Engine core initialization failed"
# A sleeping engine keeps 1 to 3 GiB of its card, so whoever may sit beside one leaves that free.
_SHARE_BESIDE_SLEEPERS = 0.9
_CPU_OVERHEAD_BYTES = machine.GIB
# PyTorch rounds pinned memory up, and the machine needs some for itself.
_HOST_BYTES_PER_WEIGHT_BYTE = 1.5


class Launcher:
    def __init__(self, config: Config, lock_folder: Path) -> None:
        self._faults = faults.Mailbox()
        has_plugin = plugin.enable()
        plugin.register()  # vLLM loaded its plugins before the mailbox was there
        self._args = args = build.engine_arguments(config)
        from vllm.platforms import current_platform

        self._config = config
        self._lock_folder = lock_folder
        self._timeout_s = config.torchserve.get("startupTimeout", 1200)
        self._is_cpu = current_platform.is_cpu()
        self._devices = ["cpu"] if self._is_cpu else _accelerators(config, current_platform)
        self._has_own_share = bool(
            {"gpu_memory_utilization", "device_memory_utilization"} & config.engine.keys()
        )
        if (config.on_demand or config.standby) and current_platform.is_sleep_mode_available():
            args.enable_sleep_mode = config.engine.get("enable_sleep_mode", True)
            if not self._has_own_share:
                args.gpu_memory_utilization = _SHARE_BESIDE_SLEEPERS
        self._resident_bytes = 0
        self._device_bytes = 0
        self.service = Service(config, args, has_plugin)
        self.step = ""

    async def start(self) -> EngineProcess:
        engine = EngineProcess()
        self.step = "waiting for its turn on the device"
        async with self._turn():
            self.step = "starting the engine"
            log.info(self.step)
            self._faults.take()
            try:
                await engine.start(self.service.start_engine, self._timeout_s)
                if self.service.app is None:
                    await engine.unless_lost(self.service.build_app(engine), self._timeout_s)
            except NeedsNewWorker:
                raise
            except Exception as error:
                log.debug("the engine did not start", exc_info=True)
                await engine.stop()
                raise self._explain(error) from error
        self._resident_bytes = engine.resident_bytes()
        if self._is_cpu:
            cores.avoid_those_of(engine.processes)
        elif not self._device_bytes:
            cards = await off_the_loop(machine.gpus)
            self._device_bytes = sum(card.total_bytes for card in cards[: len(self._devices)])
        # A first sleep must pin host memory, which would hold up the model that comes next.
        if self._config.on_demand and await self.sleep(engine) and not await self.wake(engine):
            await engine.stop()
            raise EngineLost("the engine did not wake from a trial sleep")
        return engine

    def _explain(self, error: Exception) -> TsvllmError:
        if cause := self.last_exception():
            return TsvllmError(cause)
        if isinstance(error, asyncio.TimeoutError):
            return TsvllmError(
                f"the engine did not start within {self._timeout_s} s (startupTimeout)"
            )
        if isinstance(error, EngineLost) or _ENDED_WHILE_LOADING in str(error):
            return EngineLost("the engine's process ended while it loaded, as when memory runs out")
        return TsvllmError(_summary(error))

    def last_exception(self) -> str:
        return self._faults.take()

    def can_sleep(self) -> bool:
        return bool(self._args.enable_sleep_mode) and not self._is_cpu

    async def sleep(self, engine: EngineProcess) -> bool:
        if not self.can_sleep():
            return False
        try:
            async with self._turn():
                if not engine.has_slept and not await self._fits_in_host_memory(engine):
                    log.info("the weights do not fit in host memory, so the engine cannot sleep")
                    return False
                await engine.unless_lost(engine.client.sleep_async(1), self._timeout_s)
                engine.has_slept = True
        except Exception as error:
            log.warning("the engine did not go to sleep: %s", _summary(error))
            return False
        return True

    async def _fits_in_host_memory(self, engine: EngineProcess) -> bool:
        """Asked before the first sleep only: an engine keeps that memory for the later ones."""
        asking = engine.client.collective_rpc_async("tsvllm_weight_bytes")
        weight_bytes = sum(await engine.unless_lost(asking, self._timeout_s))
        return weight_bytes * _HOST_BYTES_PER_WEIGHT_BYTE < machine.cpu().free_bytes

    async def wake(self, engine: EngineProcess) -> bool:
        self.step = "waking the engine"
        try:
            async with self._turn():
                await engine.unless_lost(engine.client.wake_up_async(), self._timeout_s)
        except Exception as error:
            log.warning("the engine did not wake: %s", _summary(error))
            return False
        return True

    async def has_room_for_another(self) -> bool:
        if self._is_cpu:
            return machine.cpu().free_bytes > self._cpu_bytes()
        cards = (await off_the_loop(machine.gpus))[: len(self._devices)]
        share = self._args.gpu_memory_utilization or _VLLM_SHARE
        return bool(cards) and all(card.free_bytes > share * card.total_bytes for card in cards)

    def shares(self) -> dict[str, float]:
        """The part of each device that an engine takes while it is awake."""
        share = self._args.gpu_memory_utilization or _VLLM_SHARE
        if self._is_cpu and not self._has_own_share:
            share = self._cpu_bytes() / machine.cpu().total_bytes
        return dict.fromkeys(self._devices, round(share, 3))

    def memory_bytes(self, engine: EngineProcess, is_asleep: bool) -> int:
        """Of the device while an engine is awake on one, and otherwise of the host."""
        if self._is_cpu or is_asleep:
            return engine.resident_bytes()
        return int(self._device_bytes * max(self.shares().values()))

    def _cpu_bytes(self) -> int:
        cache_bytes = self._args.kv_cache_memory_bytes or 0
        if self._resident_bytes:
            return max(self._resident_bytes, cache_bytes)
        weights = Path(self._config.model).glob("*.safetensors")
        return cache_bytes + sum(file.stat().st_size for file in weights) + _CPU_OVERHEAD_BYTES

    def _turn(self) -> AbstractAsyncContextManager[None]:
        return turn_on(self._devices, self._lock_folder)


def _accelerators(config: Config, platform: object) -> list[str]:
    visible = os.environ.get(getattr(platform, "device_control_env_var", ""), "")
    ids = visible.split(",") if visible else map(str, range(config.devices_per_worker))
    return [f"gpu{each.strip()}" for each in ids][: config.devices_per_worker]


def _summary(error: Exception) -> str:
    if callable(errors := getattr(error, "errors", None)):  # pydantic wraps vLLM's own checks
        return "; ".join(
            ": ".join([*map(str, each["loc"]), each["msg"].removeprefix("Value error, ")])
            for each in errors()
        )
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
