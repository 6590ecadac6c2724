"""The engine's answers to the worker's questions about our additions.

They become methods of vLLM's EngineCore, which the worker calls as it calls vLLM's own.
"""

from typing import Any

from tsvllm.engine.features import Broken
from tsvllm.engine.inside import verdicts
from tsvllm.engine.inside.block_hashes import RememberingHasher
from tsvllm.engine.inside.host_cache import HostCache
from tsvllm.engine.inside.scheduler import Additions

IN_SCHEDULER = (verdicts.NOTES, "resume", "fair_share")
_LIMITS = ("max_num_running_reqs", "max_num_active_reqs")


def answer_the_worker() -> None:
    from vllm.v1.engine.core import EngineCore

    EngineCore.tsvllm_report = _report
    EngineCore.tsvllm_limit_running = _limit_running
    EngineCore.tsvllm_start_host_cache = _start_host_cache
    EngineCore.tsvllm_evict_to_host = lambda core: core.scheduler.host_cache.evict_from_device()
    EngineCore.tsvllm_empty_host_cache = _empty_host_cache
    EngineCore.tsvllm_start_drafts = _start_drafts
    EngineCore.tsvllm_figures = lambda core: core.scheduler.tsvllm_figures()


def _report(core: Any, off_in_worker: dict[str, str]) -> dict[str, str]:
    """Takes the features that the worker has turned off, and returns all that are off here."""
    verdicts.OFF.update(off_in_worker)
    with verdicts.checking(*IN_SCHEDULER):
        if not isinstance(core.scheduler, Additions):
            raise Broken("vLLM made its scheduler without our additions")
        core.scheduler.forget_figures()
    with verdicts.checking("resume"):
        if getattr(core, "mm_receiver_cache", None) is not None:
            raise Broken("the engine alone keeps a request's media, which would die with it")
    with verdicts.checking("hash_cache"):
        _check_hasher(core)
    with verdicts.checking("sleep"):
        if missing := [name for name in ("sleep", "wake_up") if not hasattr(core, name)]:
            raise Broken(f"vLLM's engine has no method {missing[0]}")
    if not verdicts.is_on("host_cache") and getattr(core.scheduler, "host_cache", None):
        _empty_host_cache(core)
        core.scheduler.host_cache = None
    if not verdicts.is_on("drafts") and (drafts := getattr(core.scheduler, "drafts", None)):
        drafts.stop()
    return verdicts.OFF


def _start_drafts(core: Any) -> None:
    core.collective_rpc("tsvllm_skip_unwanted_proposals")
    core.scheduler.drafts.start_rule()


def _start_host_cache(core: Any, max_bytes: int | None) -> int:
    """Returns about how many bytes it may grow to."""
    scheduler = core.scheduler
    block_bytes = sum(core.collective_rpc("tsvllm_open_copier"))
    cache = HostCache(scheduler.kv_cache_manager, block_bytes, max_bytes, scheduler.clock)
    scheduler.host_cache = cache
    return cache.capacity * block_bytes


def _empty_host_cache(core: Any) -> None:
    if core.scheduler.host_cache:  # a standby sleeps before it has one
        core.scheduler.host_cache.clear()
        core.collective_rpc("tsvllm_free_copies")


def _check_hasher(core: Any) -> None:
    if (hasher := core.request_block_hasher) is None:  # nothing is cached, so nothing is hashed
        return
    if not isinstance(hasher, RememberingHasher):
        raise Broken("vLLM made its hasher of blocks without our additions")
    core.request_block_hasher = hasher.usual
    hasher.check()
    core.request_block_hasher = hasher


def _limit_running(core: Any, most: int | None) -> None:
    """Lets the check of fair shares build up a queue. None puts vLLM's own limits back."""
    scheduler = core.scheduler
    own = {name: getattr(scheduler, name) for name in _LIMITS if hasattr(scheduler, name)}
    for name, limit in vars(core).setdefault("tsvllm_own_limits", own).items():
        setattr(scheduler, name, limit if most is None else most)
