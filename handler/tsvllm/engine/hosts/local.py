"""Runs engines on this machine, on the devices that the worker was given."""

import os
import socket
from contextlib import AbstractContextManager, nullcontext

import psutil

from tsvllm.config import Config
from tsvllm.engine.hosts.base import Cause, Needs
from tsvllm.engine.inside.faults import Mailbox
from tsvllm.engine.lifecycle.process import off_the_loop
from tsvllm.system import cores, machine
from tsvllm.system.processes import resident_bytes


class LocalHost:
    """A worker's local engines all get the same devices, so this is also their `Placement`."""

    def __init__(self, config: Config, needs: Needs, faults: Mailbox) -> None:
        from vllm.platforms import current_platform

        visible = os.environ.get(current_platform.device_control_env_var, "")
        self._ids = [] if needs.is_cpu else device_ids(config, visible)
        self.devices = [f"gpu{each}" for each in self._ids] or ["cpu"]
        self.host_name = socket.gethostname()
        self._needs = needs
        self._faults = faults
        self._cpu_bytes = needs.cpu_bytes
        self._device_bytes = 0

    async def find_placement(self) -> "LocalHost":
        return self

    async def has_memory_for_another(self) -> bool:
        if self._needs.is_cpu:
            return self.free_ram_bytes() > self._cpu_bytes
        cards, share = await off_the_loop(self._cards), self._needs.share
        return bool(cards) and all(card.free_bytes > share * card.total_bytes for card in cards)

    def shares(self) -> dict[str, float]:
        share = self._needs.share
        if self._needs.is_cpu and not self._needs.has_own_share:
            share = self._cpu_bytes / machine.cpu().total_bytes
        return dict.fromkeys(self.devices, round(share, 3))

    def starting(self) -> AbstractContextManager[None]:
        self._faults.take()
        return nullcontext()

    async def started(self, processes: set[psutil.Process]) -> None:
        if self._needs.is_cpu:
            cores.avoid_those_of(processes)
            self._cpu_bytes = max(self._cpu_bytes, resident_bytes(processes))
        elif not self._device_bytes:
            self._device_bytes = sum(card.total_bytes for card in await off_the_loop(self._cards))

    def memory_bytes(self, processes: set[psutil.Process], is_asleep: bool) -> int:
        if self._needs.is_cpu or is_asleep:
            return resident_bytes(processes)
        return int(self._device_bytes * self._needs.share)

    def free_ram_bytes(self) -> int:
        return machine.cpu().free_bytes

    async def cause_of_end(self) -> Cause:
        return Cause(self._faults.take())

    def release(self) -> None:
        """There is nobody to tell: the controller sees in the status that the replica sleeps."""

    async def reacquire(self) -> bool:
        return True

    def close(self) -> None:
        """The devices are free once the engine's processes are gone."""

    def _cards(self) -> list[machine.Device]:
        return list(machine.nvidia_devices(",".join(self._ids)).values())


def device_ids(config: Config, visible: str) -> list[str]:
    """The accelerators of all ranks. vLLM's `device_ids` are UUIDs, or count the visible ones."""
    known = [each.strip() for each in visible.split(",") if each.strip()]
    chosen = config.engine.get("device_ids", range(config.devices_per_worker))
    words = chosen.split(",") if isinstance(chosen, str) else chosen
    ids = [str(each).strip() for each in ([words] if isinstance(words, int) else words)]
    return [known[int(each)] if each.isdigit() and int(each) < len(known) else each for each in ids]
