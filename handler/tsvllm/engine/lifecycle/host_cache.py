"""Turns vLLM's KV cache in host RAM on, at a size that this machine can spare."""

import argparse
import logging
import os
from typing import NamedTuple

from tsvllm.config import Config
from tsvllm.config.shape import read_shape
from tsvllm.engine.features import Features
from tsvllm.engine.hosts.base import Place
from tsvllm.engine.inside.faults import IN_HOST_CACHE
from tsvllm.engine.inside.host_cache_switch import ONLY_WHEN_NEEDED
from tsvllm.engine.lifecycle.sleep import HOST_BYTES_PER_WEIGHT_BYTE
from tsvllm.engine.model_sizes import model_sizes
from tsvllm.system.machine import GIB

log = logging.getLogger("tsvllm")
NAME = "host_cache"
_PART_OF_FREE_RAM = 0.5
_PART_OF_SHARED_MEMORY = 0.9
# The host holds a copy of all that the device holds, so a cache that is no larger adds nothing.
# The upper bound keeps down the time that a new engine spends on pinning the memory.
_LEAST_TIMES_DEVICE, _MOST_TIMES_DEVICE = 1.25, 3


class Sharers(NamedTuple):
    """Those that the RAM must do for."""

    engines: int
    sleeping_bytes: int  # the weights of the engines that may sleep

    @classmethod
    def of(cls, config: Config, weight_bytes: int) -> "Sharers":
        engines = config.workers * (1 + config.standby)
        return cls(engines, weight_bytes * config.workers * (config.on_demand or config.standby))


def guess_weight_bytes(config: Config) -> int:
    """The weights may not be on this machine yet."""
    return 2 * read_shape(config).parameters


class HostCache:
    def __init__(self, config: Config, args: argparse.Namespace, features: Features) -> None:
        # The controller knows of the server's other models, and says so with its order to load.
        self.sharers = Sharers(1, 0)
        self._config = config
        self._args = args
        self._features = features
        given = getattr(args, "kv_offloading_size", None)
        self._is_ours = given is None
        if given == 0:  # vLLM would fail on it
            args.kv_offloading_size = None
            features.leave_off(NAME, "kv_offloading_size is 0")
        elif given:
            features.turn_on(NAME)

    @property
    def is_our_choice(self) -> bool:
        return self._is_ours and self._features.is_on(NAME)

    def size_for(self, place: Place) -> None:
        """Sets the size for the engine that starts next. It blocks, since it reads the model."""
        from vllm.platforms import current_platform

        if not self._is_ours or NAME in self._features.off:
            return
        if not current_platform.is_cuda():
            self._features.leave_off(NAME, "it is turned on unasked only for NVIDIA GPUs")
            return
        reason = "" if self.is_our_choice else _why_unsafe(self._args)
        size, shortage = (0, "") if reason else self._size(place)
        self._args.kv_offloading_size = size / GIB or None
        self._args.pins_in_background = bool(size)
        if size:
            log.info("the KV cache has %.0f GiB more in host RAM", size / GIB)
            self._features.turn_on(NAME)
            os.environ[ONLY_WHEN_NEEDED] = "1"
        else:
            log.info("there is no host cache: %s", reason or shortage)
            self._features.leave_off(NAME, reason or shortage)

    def give_up(self, reason: str) -> None:
        self._args.kv_offloading_size = None
        self._features.turn_off(NAME, reason)

    def note_death(self, cause: str) -> None:
        if self.is_our_choice and IN_HOST_CACHE in cause:
            self.give_up(f"an engine died of it: {cause}")

    def _size(self, place: Place) -> tuple[int, str]:
        """The bytes for each data-parallel rank, or else 0 and the reason."""
        args, weight_bytes = self._args, guess_weight_bytes(self._config)
        engines, sleeping_bytes = map(max, self.sharers, Sharers.of(self._config, weight_bytes))
        ranks, ram = args.data_parallel_size, place.ram()
        on_device = place.device_bytes() / ranks - weight_bytes
        if args.kv_cache_memory_bytes:
            on_device = args.kv_cache_memory_bytes * self._config.devices_per_worker / ranks
        spare = min(ram.free, ram.total - HOST_BYTES_PER_WEIGHT_BYTE * sleeping_bytes)
        rooms = {
            "the RAM that is free": _PART_OF_FREE_RAM * max(0, spare) / (engines * ranks),
            "/dev/shm": _PART_OF_SHARED_MEMORY * ram.free_shared / (engines * ranks),
        }
        limit, room = min(rooms.items(), key=lambda each: each[1])
        if on_device <= 0:
            return 0, "the size of the GPU's own cache is not known; pass --kv-offloading-size"
        if room < _LEAST_TIMES_DEVICE * on_device:
            sizes = f"{room / GIB:.1f} GiB, and the GPU's own cache has {on_device / GIB:.0f} GiB"
            return 0, f"{limit} has room for only {sizes}"
        return int(min(room, _MOST_TIMES_DEVICE * on_device)), ""


def _why_unsafe(args: argparse.Namespace) -> str:
    if args.kv_transfer_config:
        return "the model has a KV connector of its own"
    if args.enable_prefix_caching is False:
        return "prefix caching is off"
    if args.speculative_config or args.distributed_executor_backend == "ray" or args.nnodes > 1:
        return "it is untried with speculative decoding, and over several machines"
    try:
        from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec

        model = model_sizes(args)
    except Exception as error:
        return f"it could not be checked: {error}"
    if "async_init" not in getattr(CPUOffloadingSpec, "extra_config_keys", ()):
        return "this vLLM would pin it before it serves, which slows each start"
    if not model.generates:
        return "the model has no conversations"
    if model.has_other_layers:
        return "it has crashed with models whose layers keep a window or a state"
    if model.is_multimodal:
        return "with it, vLLM would take embeddings from clients in place of media"
    return ""
