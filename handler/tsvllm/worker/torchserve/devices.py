"""Gives the engine the accelerators that are its worker's, within those it was allowed."""

import hashlib
import os
import socket
from contextlib import suppress

import psutil

from tsvllm.config import Config
from tsvllm.engine.options import probe
from tsvllm.errors import ConfigError, TsvllmError
from tsvllm.system import machine
from tsvllm.worker.process.setup import front_end_id

# `tsvllm serve` moves the user's CUDA_VISIBLE_DEVICES (the "outer" list) into this variable, since
# TorchServe cannot start if that list has UUIDs.
OUTER_VARIABLE = "TSVLLM_VISIBLE_DEVICES"
_CUDA = "CUDA_VISIBLE_DEVICES"
_HIP = "HIP_VISIBLE_DEVICES"


def choose(config: Config, gpu_id: int | None, given: str | None, outer: str | None) -> str | None:
    """The value for the engine's variable. TorchServe counts from 0, ignoring an outer list."""
    if gpu_id is None or config.chooses_own_devices or outer == "":
        return outer
    if config.torchserve.get("parallelLevel") and config.torchserve.get("parallelType") and given:
        indexes = [int(index) for index in given.split(",")]
    elif config.devices_per_worker == 1:
        indexes = [gpu_id]
    elif not (indexes := config.torchserve.get("deviceIds", [])):
        return outer
    if outer is None:
        return ",".join(map(str, indexes))
    allowed = [device.strip() for device in outer.split(",")]
    if max(indexes) >= len(allowed):
        raise ConfigError(f"device {max(indexes)} is needed, but only '{outer}' are visible")
    return ",".join(allowed[index] for index in indexes)


def assign(config: Config, gpu_id: int | None) -> None:
    """Sets this process's variables. Call it before the engine's options are read."""
    if machine.runs_on_cpu() or config.torchserve.get("deviceType") == "cpu":
        return
    front_end = psutil.Process(front_end_id()).environ()
    given, outer = os.environ.pop(_CUDA, None), front_end.get(OUTER_VARIABLE, front_end.get(_CUDA))
    _set(_CUDA, outer)
    nvidia = list(machine.nvidia_devices(outer))
    if nvidia:
        # nvidia-smi counts by bus, and CUDA would put the fastest card first.
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    if nvidia and not nvidia[0].startswith("MIG-"):
        _set(_CUDA, choose(config, gpu_id, given, outer))
    elif config.chooses_own_devices or (
        config.workers < 2 and "deviceIds" not in config.torchserve
    ):
        return
    # TorchServe cannot count any of the rest, so the worker finds its own.
    elif nvidia:
        _set(_CUDA, _own_devices(config, nvidia))
    elif (platform := probe.platform()).variable:
        visible = os.environ.get(platform.variable) or os.environ.get(_HIP)
        names = visible.split(",") if visible else list(map(str, range(platform.device_count)))
        # vLLM wants ROCm's two variables equal.
        own = _own_devices(config, names)
        for variable in {platform.variable} | {_HIP} & os.environ.keys():
            _set(variable, own)


def _set(variable: str, value: str | None) -> None:
    if value is not None:
        os.environ[variable] = value


def _own_devices(config: Config, visible: list[str]) -> str | None:
    """Picks this replica's devices. With too few it returns None, and vLLM decides what to do."""
    indexes = config.torchserve.get("deviceIds") or list(range(len(visible)))
    width = config.devices_taken
    if width > len(indexes) or max(indexes) >= len(visible):
        return None
    first = _claim_replica_number(config) * width
    return ",".join(visible[indexes[(first + rank) % len(indexes)]] for rank in range(width))


def _claim_replica_number(config: Config) -> int:
    """The lowest number that no living worker of this model has. Ours is freed when we exit."""
    model = hashlib.sha256(os.fsencode(config.folder)).hexdigest()[:32]
    claim = socket.socket(socket.AF_UNIX)
    for number in range(1024):
        with suppress(OSError):
            # A name in this form is held in memory only, so nothing is left to clean up.
            claim.bind(f"\0tsvllm-{front_end_id()}-{model}-{number}")
            claim.detach()
            return number
    raise TsvllmError("the worker could not claim a device")
