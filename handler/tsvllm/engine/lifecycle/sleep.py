"""Moves an engine's weights to host memory and back, where that is safe."""

import argparse
import inspect
import logging

from tsvllm.config import Config
from tsvllm.engine.features import Features
from tsvllm.engine.hosts.base import has_own_share
from tsvllm.engine.lifecycle import connector
from tsvllm.engine.lifecycle.process import EngineProcess, summary
from tsvllm.system.device_queue import DeviceQueue

log = logging.getLogger("tsvllm")

# A sleeping engine keeps 1 to 3 GiB of its GPU, so an engine that may share a GPU with one leaves
# that much free.
_SHARE_BESIDE_SLEEPERS = 0.9
# PyTorch rounds pinned memory up, and the machine needs some for itself.
_HOST_BYTES_PER_WEIGHT_BYTE = 1.5
_KEEP_CONNECTOR = {"reset_connector": False}


def choose_sleep_mode(config: Config, args: argparse.Namespace, features: Features) -> None:
    """Turns vLLM's sleep mode on in `args`, if this model's engines will have reason to sleep."""
    from vllm.platforms import current_platform

    if current_platform.is_cpu() or not current_platform.is_sleep_mode_available():
        features.leave_off("sleep", "this platform cannot put an engine to sleep")
        return
    if reason := _why_not(config, args):
        features.leave_off("sleep", reason)
    if config.on_demand or config.standby:
        args.enable_sleep_mode = args.enable_sleep_mode or not reason
        if not has_own_share(config):
            args.gpu_memory_utilization = _SHARE_BESIDE_SLEEPERS


def _why_not(config: Config, args: argparse.Namespace) -> str:
    if config.engine.get("enable_sleep_mode") is False:
        return "enable_sleep_mode is false"
    if connector.may_be_shared(args) and not _can_keep_connector():
        return "this vLLM would empty the KV connector's store, which others may use"
    return connector.why_no_sleep(args)


def _can_keep_connector() -> bool:
    from vllm.v1.engine.core_client import AsyncMPClient

    sleep = getattr(AsyncMPClient, "sleep_async", None)
    return bool(sleep) and _KEEP_CONNECTOR.keys() <= inspect.signature(sleep).parameters.keys()  # type: ignore[arg-type]


class Sleep:
    def __init__(
        self, config: Config, args: argparse.Namespace, features: Features, queue: DeviceQueue
    ) -> None:
        self._args = args
        self._features = features
        self._queue = queue
        self._ranks = config.devices_per_worker
        self._timeout_s = config.torchserve.get("startupTimeout", 1200)

    def is_possible(self) -> bool:
        return bool(self._args.enable_sleep_mode) and self._features.is_on("sleep")

    async def sleep(self, engine: EngineProcess) -> bool:
        """False if it does not sleep. It must then be stopped to free the device."""
        try:
            if not await self._sleep(engine):
                return False
        except Exception as error:
            log.warning("the engine did not go to sleep: %s", summary(error))
            return False
        engine.placement.release()
        return True

    async def wake(self, engine: EngineProcess) -> bool:
        if not await engine.placement.reacquire():
            log.info("the sleeping engine's devices are taken, so a new engine starts elsewhere")
            return False
        try:
            await self._wake(engine)
        except Exception as error:
            log.warning("the engine did not wake: %s", summary(error))
            return False
        return True

    async def first_sleep(self, engine: EngineProcess) -> bool:
        """Sleeps and wakes once now, since a first sleep pins host memory and would delay a swap.

        Returns False if that has broken the engine. Later engines are then stopped, not put to
        sleep.
        """
        try:
            if await self._sleep(engine):
                await self._wake(engine)
        except Exception as error:
            self._features.turn_off("sleep", f"a trial sleep failed: {summary(error)}")
            return False
        return True

    async def _sleep(self, engine: EngineProcess) -> bool:
        if not self.is_possible():
            return False
        async with self._queue.lock(engine.placement.devices):
            if not engine.has_slept and not await self._fits_in_host_memory(engine):
                log.info("the weights do not fit in host memory, so the engine cannot sleep")
                return False
            if self._features.is_on("host_cache"):  # a sleep empties it, so its RAM can go too
                await engine.call("tsvllm_empty_host_cache")
            options = _KEEP_CONNECTOR if _can_keep_connector() else {}
            await engine.unless_lost(engine.client.sleep_async(1, **options), self._timeout_s)
            engine.has_slept = True
        return True

    async def _wake(self, engine: EngineProcess) -> None:
        async with self._queue.lock(engine.placement.devices):
            await engine.unless_lost(engine.client.wake_up_async(), self._timeout_s)

    async def _fits_in_host_memory(self, engine: EngineProcess) -> bool:
        """Asked before the first sleep only: an engine keeps that memory for the later ones."""
        asking = engine.client.collective_rpc_async("tsvllm_weight_bytes")
        sizes = await engine.unless_lost(asking, self._timeout_s)
        # Only the first data-parallel engine answers, and the others are like it.
        weight_bytes = sum(sizes) * max(1, self._ranks // len(sizes))
        return weight_bytes * _HOST_BYTES_PER_WEIGHT_BYTE < engine.placement.free_ram_bytes()
