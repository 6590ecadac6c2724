"""Gives the engine the accelerators that TorchServe assigned, within those it was allowed."""

import fcntl
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import psutil

from tsvllm.config import Config
from tsvllm.errors import ConfigError

# `tsvllm serve` keeps the outer list here, since TorchServe cannot start on one that has UUIDs.
OUTER_VARIABLE = "TSVLLM_VISIBLE_DEVICES"


def choose(config: Config, gpu_id: int | None, given: str | None, outer: str | None) -> str | None:
    """The value for the engine's variable. TorchServe counts from 0, ignoring an outer list."""
    if gpu_id is None or config.uses_ray or outer == "":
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


@contextmanager
def turn_to_start(config: Config) -> Iterator[None]:
    """An engine sizes its cache by the free memory, so replicas on one card must start in turn."""
    cards = config.torchserve.get("deviceIds", [])
    folder = os.open(config.folder, os.O_RDONLY)
    try:
        if len(set(cards)) < len(cards):
            fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(folder, fcntl.LOCK_UN)
        os.close(folder)


def assign(config: Config, gpu_id: int | None) -> None:
    if shutil.which("rocm-smi"):
        variable = "HIP_VISIBLE_DEVICES"
    elif shutil.which("nvidia-smi"):
        variable = "CUDA_VISIBLE_DEVICES"
    else:
        return
    front_end: Mapping[str, str] = psutil.Process(os.getppid()).environ()
    outer = front_end.get(OUTER_VARIABLE, front_end.get(variable))
    if (chosen := choose(config, gpu_id, os.environ.get(variable), outer)) is not None:
        os.environ[variable] = chosen
