"""When the host cache is turned on, and at what size. The GPU is a stand-in."""

import json
from types import SimpleNamespace

import pytest

from models import LLAMA_3_8B
from tsvllm.config import Config
from tsvllm.engine.features import Features
from tsvllm.engine.inside.faults import IN_HOST_CACHE
from tsvllm.engine.inside.host_cache_switch import ONLY_WHEN_NEEDED
from tsvllm.engine.lifecycle import host_cache
from tsvllm.engine.lifecycle.host_cache import HostCache, Sharers
from tsvllm.system.machine import GIB, Ram

pytestmark = pytest.mark.imports_vllm


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Gives the size in GiB, and the verdict. The model has 15 GiB of weights."""
    from vllm.platforms import current_platform

    monkeypatch.setattr(current_platform, "is_cuda", lambda: True)
    monkeypatch.setattr(host_cache, "_why_unsafe", lambda args: "")
    monkeypatch.setenv(ONLY_WHEN_NEEDED, "")
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_3_8B))

    def start(ram=(256, 200, 128), sharers=(1, 0), size=None, device_cache=8):
        args = SimpleNamespace(kv_offloading_size=size, data_parallel_size=1)
        args.kv_cache_memory_bytes, features = device_cache * GIB, Features()
        start.cache = HostCache(Config({"model": str(tmp_path)}), args, features)
        start.cache.sharers = Sharers(sharers[0], sharers[1] * GIB)
        free = Ram(*(each * GIB for each in ram))
        start.cache.size_for(SimpleNamespace(ram=lambda: free, device_bytes=lambda: 72 * GIB))
        start.args = args
        return args.kv_offloading_size, features.verdicts["host_cache"]

    return start


@pytest.mark.parametrize(
    ("machine", "size"),
    [
        ({}, 24),
        ({"ram": (256, 40, 128)}, 20),
        ({"ram": (256, 200, 20)}, 18),
        ({"sharers": (5, 0)}, 20),
        ({"sharers": (4, 80)}, 17),
        ({"device_cache": 0}, 100),
        ({"size": 2}, 2),
    ],
)
def test_the_size_is_what_the_machine_can_spare(start, machine, size):
    assert start(**machine) == (size, True)


@pytest.mark.parametrize(
    ("machine", "reason"),
    [
        ({"size": 0}, "kv_offloading_size is 0"),
        ({"ram": (256, 200, 0.06)}, "/dev/shm has room for only"),
        ({"ram": (64, 60, 32), "device_cache": 0}, "the GPU's own cache has 57 GiB"),
        ({"sharers": (12, 170)}, "the RAM that is free has room for only"),
    ],
)
def test_it_stays_off_with_the_reason(start, machine, reason):
    size, verdict = start(**machine)
    assert size is None and reason in verdict


@pytest.mark.parametrize(("given", "after"), [(None, None), (5, 5)])
def test_a_crash_in_it_turns_off_only_one_that_was_our_choice(start, given, after):
    size, _ = start(size=given)
    start.cache.note_death("the engine's process exited: ValueError: other")
    assert start.args.kv_offloading_size == size
    start.cache.note_death(f"the engine's process exited: {IN_HOST_CACHE}KeyError: 7")
    assert start.args.kv_offloading_size == after
