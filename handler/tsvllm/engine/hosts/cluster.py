"""Runs each engine on whichever machine of a Ray cluster has the memory for it.

Ray's library is used only by a driver: a child process for each engine, which ends when the engine
does. vLLM takes the driver for the engine's process, so a lost machine is an engine's death.
"""

import asyncio
import multiprocessing
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing import popen_fork, util
from multiprocessing.context import SpawnProcess
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

from tsvllm.config import Config
from tsvllm.engine.hosts import messages, sockets
from tsvllm.engine.hosts.base import Cause, Needs
from tsvllm.engine.hosts.check import Requirements, in_driver
from tsvllm.engine.hosts.messages import PlacementRequest
from tsvllm.engine.hosts.pool import MEMORY, Demand, Pool
from tsvllm.engine.lifecycle.process import EngineLost
from tsvllm.errors import TsvllmError

# An engine gets our variables of these kinds, unless its machine has set them itself.
_SHARED = (
    *("VLLM_", "TSVLLM_", "HF_", "HUGGING_FACE_", "TRANSFORMERS_", "TOKENIZERS_", "LMCACHE_"),
    *("TORCH", "PYTORCH_", "CUDA_", "CUBLAS_", "CUDNN_", "TRITON_", "FLASH_ATTENTION_"),
    *("FLASHINFER_", "DG_", "NCCL_", "GLOO_", "UCX_", "NIXL_", "NVSHMEM_", "OTEL_"),
    *("PYTHONHASHSEED", "LOCAL_WORLD_SIZE"),
)
# Those that name the head's own address, network cards, devices or folders stay here.
_NOT_SHARED = (
    *("_HOST_IP", "_CHANNEL_HOST", "_IFNAME", "_HCA", "_DEVICES"),
    *("_HOME", "CUDA_PATH", "_CACHE_DIR", "_CACHE_ROOT", "HUB_CACHE"),
)
_CAUSE_TIMEOUT_S = 0.5


def shared_variables() -> dict[str, str]:
    """The user adds to these through the variables that vLLM's own Ray executor reads."""

    def listed(variable: str) -> tuple[str, ...]:
        return tuple(os.environ.get(variable, "").replace(",", " ").split())

    return {
        name: value
        for name, value in os.environ.items()
        if (name.startswith(_SHARED) and not name.endswith(_NOT_SHARED))
        or name.startswith(listed("VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"))
        or name in listed("VLLM_RAY_EXTRA_ENV_VARS_TO_COPY")
    }


class ClusterHost:
    def __init__(self, address: str, config: Config, needs: Needs, folder: Path) -> None:
        from vllm.platforms import current_platform as platform

        if needs.is_cpu or not platform.ray_device_key:
            demand = Demand(MEMORY, needs.cpu_bytes)
        else:  # Ray gives fractions only of a single device
            amount = round(needs.share, 4) if needs.devices == 1 else needs.devices
            demand = Demand(platform.ray_device_key, amount)
        self._needs = needs
        pool = Pool(folder)
        variable, required = platform.device_control_env_var, Requirements.of([config])
        self._request = PlacementRequest(address, config.name, demand, variable, required, pool)
        # The controller needs the cluster's size to tell whether the model fits.
        if config.on_demand and not pool.is_known:
            in_driver(address, pool.refresh)

    async def find_placement(self) -> "RemotePlacement":
        placement = RemotePlacement(self._request, self._needs)
        try:
            await placement.wait_until_found()
        except BaseException:
            placement.close()
            raise
        return placement

    async def has_memory_for_another(self) -> bool:
        return self._request.pool.has_memory_for(self._request.demand)

    def shares(self) -> dict[str, float]:
        demand = self._request.demand
        return {f"cluster {demand.resource}": self._request.pool.share_of(demand)}


class RemotePlacement:
    def __init__(self, request: PlacementRequest, needs: Needs) -> None:
        self.host_name = ""
        self.devices: list[str] = []
        self._needs = needs
        self._loop = asyncio.get_running_loop()
        self._heartbeat = messages.Heartbeat()
        self._answers: asyncio.Queue[Any] = asyncio.Queue()
        self._ended: asyncio.Future[Cause] = self._loop.create_future()
        self._connection, theirs = multiprocessing.Pipe()
        self.sentinel, held_by_driver = os.pipe()
        with theirs:
            command = [sys.executable, "-m", "tsvllm.engine.hosts.driver", str(theirs.fileno())]
            self.driver = subprocess.Popen(command, pass_fds=[theirs.fileno(), held_by_driver])
        os.close(held_by_driver)
        self._connection.send(request)
        self._loop.add_reader(self._connection, self._read)

    def _read(self) -> None:
        try:
            message = self._connection.recv()
        except (EOFError, OSError):
            message = Cause()
        if isinstance(message, Cause):
            self._end(message)
        elif isinstance(message, messages.Heartbeat):
            self._heartbeat = message
        else:
            self._answers.put_nowait(message)

    def _end(self, cause: Cause) -> None:
        if not self._ended.done():
            self._loop.remove_reader(self._connection)
            self._ended.set_result(cause)
            self._answers.put_nowait(None)

    async def wait_until_found(self) -> None:
        if not (found := await self._answers.get()):
            cause = self._ended.result()
            problem = cause.text or "the process that talks to Ray ended; the log has its output"
            raise (EngineLost if cause.is_loss else TsvllmError)(problem)
        self.host_name, self._own_ip, self.devices = found

    @contextmanager
    def starting(self) -> Iterator[None]:
        usual = SpawnProcess._Popen
        with sockets.listening_on(self._own_ip) as routes:
            start = staticmethod(partial(self._start, usual, routes))
            with mock.patch.object(SpawnProcess, "_Popen", start):
                yield

    def _start(self, usual: Any, routes: sockets.Routes, process: Any) -> Any:
        if not process.name.startswith("EngineCore"):
            return usual(process)
        call = ForkingPickler.dumps(partial(process._target, *process._args, **process._kwargs))
        with suppress(OSError):  # vLLM then sees that the driver has ended
            self._connection.send(messages.Start(shared_variables(), pickle.dumps(routes) + call))
        return _DriverAsEngine(self)

    async def started(self, processes: set[psutil.Process]) -> None:
        """Nothing on this machine depends on the engine."""

    def memory_bytes(self, processes: set[psutil.Process], is_asleep: bool) -> int:
        share = int(self._heartbeat.device_bytes * self._needs.share)
        return self._heartbeat.resident_bytes if self._needs.is_cpu or is_asleep else share

    def free_ram_bytes(self) -> int:
        return self._heartbeat.free_ram_bytes

    def release(self) -> None:
        with suppress(OSError):
            self._connection.send(messages.RELEASE)

    async def reacquire(self) -> bool:
        with suppress(OSError):
            self._connection.send(messages.REACQUIRE)
        return not self._ended.done() and bool(await self._answers.get())

    async def cause_of_end(self) -> Cause:
        """Waits a moment, since vLLM's client hears of a death before its cause comes by Ray."""
        await asyncio.wait([self._ended], timeout=_CAUSE_TIMEOUT_S)
        return self._ended.result() if self._ended.done() else Cause(self._heartbeat.exception)

    def close(self) -> None:
        """Ray frees the devices and ends the engine, since their driver is gone."""
        if not self._connection.closed:
            self._end(Cause())
            self.driver.kill()
            self.driver.wait()
            self._connection.close()
            os.close(self.sentinel)


class _DriverAsEngine(popen_fork.Popen):
    """Lets vLLM watch the driver's process as if it were the engine's."""

    def __init__(self, placement: RemotePlacement) -> None:
        self.returncode = None
        self._driver = placement.driver
        self.pid, self.sentinel = placement.driver.pid, os.dup(placement.sentinel)
        self.finalizer = util.Finalize(self, os.close, [self.sentinel])

    def poll(self, flag: int = os.WNOHANG) -> int | None:
        self.returncode = self._driver.poll() if flag == os.WNOHANG else self._driver.wait()
        return self.returncode
