"""Finds room on a running server for one more model, counting what models on demand can give up."""

import os
from dataclasses import replace

from tsvllm.config import Config
from tsvllm.controller.status import ServerStatus
from tsvllm.deploy.check import placement
from tsvllm.protocol import State
from tsvllm.system import machine

_AWAY = (State.UNLOADED, State.ASLEEP, State.FAILED)


def place(config: Config, status: ServerStatus) -> Config:
    replicas = [replica for model in status.models if model.on_demand for replica in model.workers]
    gpus = []
    for index, gpu in enumerate(machine.gpus()):
        lent = sum(r.shares.get(_device(index), 0) for r in replicas if r.state not in _AWAY)
        free_bytes = min(gpu.total_bytes, gpu.free_bytes + int(lent * gpu.total_bytes))
        gpus.append(replace(gpu, free_bytes=free_bytes))
    return placement.place([config], gpus)[0]


def shares(placed: Config) -> dict[str, float]:
    """What its workers will report together as `Status.shares`, as far as the config tells."""
    if machine.runs_on_cpu():
        return {"cpu": placed.workers * placed.engine.get("gpu_memory_utilization", 0)}
    cards = placement.named_devices(placed) or list(range(placed.devices_per_worker))
    return {_device(card): cards.count(card) * placement.share_of(placed) for card in cards}


def _device(index: int) -> str:
    """A worker names a card as the machine does, not by its place among the visible ones."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return f"gpu{visible[index].strip() if visible[0] and index < len(visible) else index}"
