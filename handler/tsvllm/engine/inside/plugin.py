"""Our changes to the engine's processes. Outside a tsvllm worker, this plugin does nothing."""

import os
from functools import partialmethod
from importlib import import_module, metadata
from typing import Any

from tsvllm.engine.inside import faults
from tsvllm.engine.inside.block_hashes import RememberingHasher
from tsvllm.engine.inside.scheduler import RESUMED_TOKENS, Additions
from tsvllm.engine.releases import patch, release

_NAME = "tsvllm"


def register() -> None:
    """vLLM calls this once in each of its processes, through the entry point in pyproject.toml."""
    if faults.VARIABLE in os.environ:
        faults.report_logged_exceptions()
        _change_engine()


def enable() -> bool:
    """Call this in the worker, before it imports vLLM. False if vLLM will not find the plugin."""
    if "VLLM_PLUGINS" in os.environ:
        os.environ["VLLM_PLUGINS"] += f",{_NAME}"
    return bool(metadata.entry_points(group="vllm.general_plugins", name=_NAME))


@patch(without="keys get no fair share")
def _change_engine() -> None:
    extend_scheduler()
    resume_in_v1_runner()
    send_media_with_each_request()
    tell_size_of_weights()
    remember_block_hashes()


def extend_scheduler() -> None:
    from vllm.config import SchedulerConfig

    usual_class = SchedulerConfig.get_scheduler_cls

    def extended_class(config: Any) -> type:
        usual = usual_class(config)
        return type(usual.__name__, (Additions, usual), {})

    SchedulerConfig.get_scheduler_cls = extended_class


def resume_in_v1_runner() -> None:
    """The V1 model runner takes a request that is new to it to have no output yet."""
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    init_device = WorkerWrapperBase.init_device

    def init_device_and_runner(worker: Any) -> None:
        init_device(worker)
        if hasattr(getattr(worker, "model_runner", None), "_update_states"):
            # Only now, since importing it touches the device.
            from vllm.v1.worker.gpu_input_batch import CachedRequestState as State

            State.__post_init__ = partialmethod(_catch_up, State.__post_init__)

    WorkerWrapperBase.init_device = init_device_and_runner


def _catch_up(state: Any, post_init: Any) -> None:
    import torch

    post_init(state)
    extra = state.sampling_params and state.sampling_params.extra_args
    if not extra or state.output_token_ids or not (tokens := extra.get(RESUMED_TOKENS)):
        return
    state.output_token_ids.extend(tokens)
    # A seeded request draws once for each token.
    if (generator := state.generator) is not None and generator.device.type == "cuda":
        generator.set_offset(4 * len(tokens))
    elif generator is not None and generator.device.type == "cpu":
        for _ in tokens:
            torch.randint(0, 2**31, (1,), generator=generator)


def send_media_with_each_request() -> None:
    """By default, an image that the engine has seen travels as a hash, and dies with the engine.

    This picks the mode that vLLM itself uses with several API servers, in which the worker keeps
    the processed media.
    """
    if release() >= (0, 31):
        home: Any = import_module("vllm.multimodal.cache.factories")
    else:
        home = import_module("vllm.multimodal.registry").MultiModalRegistry
    usual_mode = home._get_cache_type

    def mode(*args: Any) -> str | None:
        usual = usual_mode(*args)
        return "processor_only" if usual == "lru" else usual

    home._get_cache_type = mode


def tell_size_of_weights() -> None:
    """Lets the worker ask how much host memory a sleep will take."""
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    WorkerWrapperBase.tsvllm_weight_bytes = lambda worker: int(
        getattr(worker.model_runner, "model_memory_usage", 0)
    )


def remember_block_hashes() -> None:
    from vllm.v1.engine import core

    usual_hasher = core.get_request_block_hasher

    def hasher(block_size: int, hash_function: Any, *lookahead: int) -> Any:
        usual = usual_hasher(block_size, hash_function, *lookahead)
        # For some drafting models, a hash also covers tokens after its block.
        return usual if any(lookahead) else RememberingHasher(usual, block_size)

    core.get_request_block_hasher = hasher
