"""Our changes to the engine's processes. Outside a tsvllm worker, this plugin does nothing."""

import os
from functools import cache, partial, partialmethod
from importlib import import_module
from typing import Any

from tsvllm.engine.inside import faults, report, verdicts
from tsvllm.engine.inside.block_hashes import RememberingHasher
from tsvllm.engine.inside.resumption import RESUMED_TOKENS
from tsvllm.engine.inside.scheduler import Additions

_NAME = "tsvllm"


def register() -> None:
    """vLLM calls this in each of its processes, through the entry point in pyproject.toml."""
    if faults.VARIABLE in os.environ:
        _change_vllm()


@cache
def _change_vllm() -> None:
    faults.report_logged_exceptions()
    for change, features in (
        (report.answer_the_worker, ()),  # with no answer, the worker turns all of these off
        (extend_scheduler, report.IN_SCHEDULER),
        (resume_in_v1_runner, ["resume"]),
        (tell_size_of_weights, ["sleep"]),
        (remember_block_hashes, ["hash_cache"]),
        (mend_adapters_on_cpu, ()),
        (send_media_with_each_request, ()),  # `report` looks at the outcome
    ):
        with verdicts.checking(*features):
            change()


def enable() -> None:
    """Call this in the worker, before it imports vLLM."""
    if "VLLM_PLUGINS" in os.environ:
        os.environ["VLLM_PLUGINS"] += f",{_NAME}"


def extend_scheduler() -> None:
    from vllm.config import SchedulerConfig

    usual_class = SchedulerConfig.get_scheduler_cls

    def extended_class(config: Any) -> type:
        usual = usual_class(config)
        verdicts.check_overrides(Additions, usual)
        return type(usual.__name__, (Additions, usual), {})

    SchedulerConfig.get_scheduler_cls = extended_class


def resume_in_v1_runner() -> None:
    """The V1 model runner takes a request that is new to it to have no output yet."""
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    init_device = WorkerWrapperBase.init_device

    def init_device_and_runner(worker: Any) -> None:
        init_device(worker)
        if hasattr(getattr(worker, "model_runner", None), "_update_states"):
            with verdicts.checking("resume"):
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
    home: Any = import_module("vllm.multimodal.registry").MultiModalRegistry
    if not hasattr(home, "_get_cache_type"):
        home = import_module("vllm.multimodal.cache.factories")
    usual_mode = home._get_cache_type

    def mode(*args: Any, **kwargs: Any) -> str | None:
        usual = usual_mode(*args, **kwargs)
        return "processor_only" if usual == "lru" else usual

    home._get_cache_type = mode


def mend_adapters_on_cpu() -> None:
    """In the CPU build, a token of the base model can get an adapter that is in its batch.

    Its index is -1, which selects the last one. A token whose input is zero gets nothing from it.
    """
    from vllm.platforms import current_platform

    if not current_platform.is_cpu():
        return
    homes = ("ops.torch_ops.lora_ops", "ops.torch_ops", "punica_wrapper.punica_cpu")
    modules = [import_module(f"vllm.lora.{home}") for home in homes]
    for name in ("bgmv_shrink", "bgmv_expand", "bgmv_expand_slice"):
        mended = partial(_without_base_tokens, getattr(modules[0], name))
        for module in modules:
            setattr(module, name, mended)


def _without_base_tokens(
    operation: Any, inputs: Any, weights: Any, output: Any, indices: Any, *args: Any, **kwargs: Any
) -> None:
    inputs = inputs.masked_fill((indices < 0).unsqueeze(-1), 0)
    operation(inputs, weights, output, indices, *args, **kwargs)


def tell_size_of_weights() -> None:
    """Lets the worker ask how much host memory a sleep will take."""
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    WorkerWrapperBase.tsvllm_weight_bytes = lambda worker: int(
        getattr(worker.model_runner, "model_memory_usage", 0)
    )


def remember_block_hashes() -> None:
    from vllm.v1.engine import core

    usual_hasher = core.get_request_block_hasher

    def hasher(block_size: int, *args: Any, **kwargs: Any) -> Any:
        return RememberingHasher(usual_hasher(block_size, *args, **kwargs), block_size)

    core.get_request_block_hasher = hasher
