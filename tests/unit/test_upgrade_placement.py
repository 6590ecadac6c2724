"""Which GPU a new version of a model gets, while the old one holds most of the first."""

import asyncio

import pytest

from tsvllm.config import Config
from tsvllm.controller.models.catalog import Catalog
from tsvllm.controller.models.messages import WorkerReport
from tsvllm.controller.models.model import Model, Replica
from tsvllm.controller.models.registrar import Registrar
from tsvllm.errors import ConfigError
from tsvllm.protocol import State, Status
from tsvllm.system import machine

GB = 10**9
LARGE = Config({"model": "m", "gpu_memory_utilization": 0.9, "kv_cache_memory_bytes": GB})


def devices(monkeypatch, free_gb, replaces):
    cards = [machine.Device("H100", 80 * GB, free * GB) for free in free_gb]
    monkeypatch.setattr(machine, "gpus", lambda: cards)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    old, catalog = Model("m", "1.0", LARGE, is_pinned=True), Catalog(None)
    status = Status(State.READY, shares={"gpu0": 0.9})
    old.replicas = [Replica(old, WorkerReport("0", 1, status=status))]
    catalog.add(old)
    placing = Registrar(catalog, None, None, None)._place([LARGE], old if replaces else None)
    return asyncio.run(placing)[0].torchserve["deviceIds"]


@pytest.mark.parametrize(("free_gb", "chosen"), [([8], [0]), ([8, 80], [1]), ([8, 40], [0])])
def test_it_takes_the_old_versions_gpu_only_if_no_other_has_room(monkeypatch, free_gb, chosen):
    assert devices(monkeypatch, free_gb, replaces=True) == chosen


def test_a_model_that_replaces_none_cannot_count_on_that_memory(monkeypatch):
    with pytest.raises(ConfigError, match=r"in use already: 0\.90"):
        devices(monkeypatch, [8], replaces=False)
