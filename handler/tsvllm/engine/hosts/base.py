"""What the rest of a worker knows of where its engines run."""

import argparse
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import psutil

from tsvllm.config import Config
from tsvllm.system.machine import GIB

_VLLM_SHARE = 0.92
_CPU_OVERHEAD_BYTES = GIB


@dataclass(frozen=True)
class Needs:
    """What one engine takes while it is awake."""

    is_cpu: bool
    devices: int
    share: float  # of each device
    has_own_share: bool
    cpu_bytes: int  # an estimate, for an engine that runs on the CPU

    @classmethod
    def of(cls, config: Config, args: argparse.Namespace) -> "Needs":
        from vllm.platforms import current_platform

        weights = sum(file.stat().st_size for file in Path(config.model).glob("*.safetensors"))
        return cls(
            current_platform.is_cpu(),
            config.devices_per_worker,
            args.gpu_memory_utilization or _VLLM_SHARE,
            has_own_share(config),
            (args.kv_cache_memory_bytes or 0) + weights + _CPU_OVERHEAD_BYTES,
        )


def has_own_share(config: Config) -> bool:
    return bool({"gpu_memory_utilization", "device_memory_utilization"} & config.engine.keys())


class Cause(NamedTuple):
    """Why an engine ended, as far as its machine can tell."""

    text: str = ""
    is_loss: bool = False  # its machine was lost, so the engine is not at fault


class Placement(Protocol):
    """The devices of one engine, from before its start until after its end."""

    host_name: str
    devices: list[str]  # their names in the device queue

    def starting(self) -> AbstractContextManager[None]:
        """An engine that vLLM starts on this thread, within the block, runs here."""

    async def started(self, processes: set[psutil.Process]) -> None: ...

    def memory_bytes(self, processes: set[psutil.Process], is_asleep: bool) -> int:
        """The accelerator's memory while the engine is awake on one, and otherwise the RAM."""

    def free_ram_bytes(self) -> int: ...

    async def cause_of_end(self) -> Cause: ...

    def release(self) -> None:
        """Releases the devices of a sleeping engine, so that other engines may use them."""

    async def reacquire(self) -> bool: ...

    def close(self) -> None: ...


class Host(Protocol):
    async def find_placement(self) -> Placement:
        """Waits for devices with enough free memory. Raises TsvllmError if none will do."""

    async def has_memory_for_another(self) -> bool: ...

    def shares(self) -> dict[str, float]:
        """The part of each device, or pool of devices, that an engine takes while it is awake."""
