"""Decides whether a model's engines get our KV cache in host RAM, and starts it in each."""

import argparse
import logging
from typing import Any

from tsvllm.engine.features import Features
from tsvllm.engine.inside.faults import IN_HOST_CACHE
from tsvllm.engine.inside.scheduler import FEWEST_TOKENS_ON_HOST
from tsvllm.engine.lifecycle.process import EngineProcess
from tsvllm.system.machine import GIB

log = logging.getLogger("tsvllm")
NAME = "host_cache"


class HostCache:
    def __init__(self, args: argparse.Namespace, features: Features) -> None:
        """Takes `kv_offloading_size` out of `args` where our cache serves in place of vLLM's."""
        from vllm.platforms import current_platform
        from vllm.v1.core.sched.scheduler import Scheduler

        self._features = features
        size = getattr(args, "kv_offloading_size", None)
        self._max_bytes = int(size * GIB) if size else None
        reason = ""
        if size == 0:
            reason = "kv_offloading_size is 0"
        elif args.kv_transfer_config or (size and args.kv_offloading_backend != "native"):
            reason = "the model has a KV connector of its own"
        elif not (current_platform.is_cuda() or (size and current_platform.is_cpu())):
            reason = "it is turned on unasked only for NVIDIA GPUs"
        elif args.distributed_executor_backend not in (None, "uni", "mp") or args.nnodes > 1:
            reason = "the engine may span several machines"
        elif not hasattr(Scheduler, "_handle_blocked_waiting_request"):
            reason = "this vLLM's scheduler cannot be made to wait for a copy"
        if not (size and reason):  # vLLM would fail on a size of 0
            args.kv_offloading_size = None
        if reason:
            features.leave_off(NAME, reason)

    async def start(self, engine: EngineProcess, vllm_config: Any) -> None:
        """Call this for each new engine. A check of `checks/trials.py` then gives the verdict."""
        if reason := _why_useless(vllm_config):
            self._features.leave_off(NAME, reason)
        if "fair_share" in self._features.off:
            self._features.leave_off(NAME, "it needs fair_share, which is off")
        if NAME not in self._features.off:
            with self._features.trying(NAME):
                size = await engine.call("tsvllm_start_host_cache", self._max_bytes)
                log.info("the KV cache may take up to %.1f GiB of host RAM", size / GIB)

    def note_death(self, cause: str) -> None:
        if IN_HOST_CACHE in cause:
            self._features.turn_off(NAME, f"an engine died of it: {cause}")


def _why_useless(config: Any) -> str:
    model = config.model_config
    if model.runner_type != "generate" or model.is_encoder_decoder:
        return "the model has no conversations"
    if model.max_model_len < 2 * max(FEWEST_TOKENS_ON_HOST, 2 * config.cache_config.block_size):
        return "the model's context is too short to gain from it"
    if not config.cache_config.enable_prefix_caching:
        return "prefix caching is off"
    if config.kv_transfer_config:
        return "the model has a KV connector of its own"
    if getattr(getattr(config, "aux_output_config", None), "enabled", False):
        return "vLLM keeps the routed experts of each cached block apart from the block"
    return ""
