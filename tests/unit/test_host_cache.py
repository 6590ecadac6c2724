"""When the host cache is turned on, how far it grows, and which bytes it copies."""

import random
from types import SimpleNamespace

import pytest

from tsvllm.engine.features import Features
from tsvllm.engine.inside import host_cache as inside
from tsvllm.engine.inside.faults import IN_HOST_CACHE
from tsvllm.engine.lifecycle.host_cache import HostCache
from tsvllm.system.machine import GIB, Device

pytestmark = pytest.mark.imports_vllm


@pytest.fixture
def decide(monkeypatch):
    """As on a GPU. Gives the size that is left for vLLM, and why our cache is off, if it is."""
    from vllm.platforms import current_platform

    monkeypatch.setattr(current_platform, "is_cuda", lambda: True)

    def decide(**options):
        usual = {"kv_offloading_size": None, "kv_offloading_backend": "native", "nnodes": 1}
        usual |= {"kv_transfer_config": None, "distributed_executor_backend": None}
        args, decide.features = SimpleNamespace(**usual | options), Features()
        decide.cache = HostCache(args, decide.features)
        return args.kv_offloading_size, decide.features.off.get("host_cache", "")

    return decide


@pytest.mark.parametrize(
    ("options", "left_for_vllm", "reason"),
    [
        ({}, None, ""),
        ({"kv_offloading_size": 16}, None, ""),
        ({"kv_offloading_size": 0}, None, "kv_offloading_size is 0"),
        ({"kv_offloading_size": 16, "kv_offloading_backend": "lmcache"}, 16, "KV connector"),
        ({"kv_offloading_size": 16, "nnodes": 2}, 16, "several machines"),
        ({"kv_transfer_config": object()}, None, "KV connector"),
    ],
)
def test_vllms_own_serves_where_ours_cannot(decide, options, left_for_vllm, reason):
    size, said = decide(**options)
    assert size == left_for_vllm and reason in said and bool(said) == bool(reason)


def test_only_a_crash_in_it_turns_it_off(decide):
    decide()
    decide.cache.note_death("the engine's process exited: ValueError: other")
    assert not decide.features.off
    decide.cache.note_death(f"the engine's process exited: {IN_HOST_CACHE}KeyError: 7")
    assert "KeyError" in decide.features.off["host_cache"]


@pytest.mark.parametrize(
    ("free", "asked_for", "size"),
    [(80, None, 40), (14, None, 4), (8, None, 0), (80, 60, 60), (80, 200, 70)],
)
def test_it_takes_half_of_the_free_ram_and_leaves_a_tenth_of_all(
    monkeypatch, free, asked_for, size
):
    monkeypatch.setattr(inside.machine, "cpu", lambda: Device("RAM", 100 * GIB, free * GIB))
    pool = SimpleNamespace(get_new_blocks=None, reset_prefix_cache=None)
    manager = SimpleNamespace(coordinator=None, block_pool=pool)
    assert inside.HostCache(manager, GIB, asked_for and asked_for * GIB, float).capacity == size


@pytest.mark.parametrize("seed", range(20))
def test_a_block_comes_back_whole_in_any_layout_and_harms_no_other(seed):
    import torch

    from tsvllm.engine.inside.model_runner.block_copies import CpuCopier

    rng, blocks = random.Random(seed), 6
    sizes = {"layers": 3, "blocks": blocks * rng.choice([1, 2]), "heads": 2, "values": 8}
    order = [*rng.sample(["layers", "blocks", "heads"], 3), "values"]
    memory = torch.rand([sizes[axis] for axis in order])
    layers = memory.permute([order.index(axis) for axis in sizes])
    # A layer of another kind views some of the same bytes.
    copier = CpuCopier([*layers, layers[0].view(torch.uint8)[..., :5]], blocks)
    assert copier.block_bytes * blocks == memory.nbytes
    by_block = layers.unflatten(1, (blocks, -1))
    right = by_block.clone()
    right[:, 4], right[:, 0] = by_block[:, 1], by_block[:, 2]
    copier.before_step(inside.Copies(stores={0: 1, 3: 2}))
    copier.before_step(inside.Copies(loads={0: {0: 4, 3: 0}}))
    assert torch.equal(by_block, right)
