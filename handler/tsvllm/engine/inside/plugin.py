"""Our changes to the engine's processes. Outside a tsvllm worker, vLLM stays as it is."""

import os
from functools import cache, partial, partialmethod
from importlib import import_module
from typing import Any

from tsvllm.engine import vllm_serve
from tsvllm.engine.inside import drafts, faults, report, verdicts
from tsvllm.engine.inside.block_hashes import RememberingHasher
from tsvllm.engine.inside.resumption import RESUMED_TOKENS
from tsvllm.engine.inside.scheduler import Additions

_NAME = "tsvllm"


def register() -> None:
    """vLLM calls this in each of its processes, through the entry point in pyproject.toml."""
    if faults.VARIABLE in os.environ:
        _change_vllm()
    else:
        vllm_serve.keep_choice_of_front_end()


@cache
def _change_vllm() -> None:
    faults.report_logged_exceptions()
    for change, features in (
        (report.answer_the_worker, ()),  # with no answer, the worker turns all of these off
        (extend_scheduler, report.IN_SCHEDULER),
        (resume_in_v1_runner, ["resume"]),
        (answer_in_model_processes, ["sleep", "drafts"]),
        (copy_blocks_for_host_cache, ["host_cache"]),
        (remember_block_hashes, ["hash_cache"]),
        (mend_adapters_on_cpu, ()),
        (send_media_with_each_request, ()),  # `report` checks whether this took effect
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
    post_init(state)
    extra = state.sampling_params and state.sampling_params.extra_args
    if extra and not state.output_token_ids:
        state.output_token_ids.extend(extra.get(RESUMED_TOKENS, ()))
    if state.generator is None:
        return
    if state.generator.device.type == "cpu":
        state.generator = _cpu_generator_with_offset()(state)
    if state.output_token_ids:  # a seeded request draws once for each token
        state.generator.set_offset(4 * len(state.output_token_ids))


@cache
def _cpu_generator_with_offset() -> type:
    """Gives a CPU's random generator the offset that a CUDA generator has.

    vLLM rewinds that offset to undo the sample that it draws for an unfinished prefill.
    """
    import torch

    class Generator(torch.Generator):
        def __new__(cls, state: Any) -> Any:
            return super().__new__(cls)

        def __init__(self, state: Any) -> None:
            self._reply = state.output_token_ids
            self.manual_seed(state.generator.initial_seed())

        def get_offset(self) -> int:
            return 4 * (len(self._reply) + 1)

        def set_offset(self, offset: int) -> None:
            self.manual_seed(self.initial_seed())
            for _ in range(offset // 4):
                torch.randint(0, 2**31, (1,), generator=self)

    return Generator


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

    Such a token's adapter index is -1, which selects the last adapter. So we zero the token's
    input, and the adapter then adds nothing.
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


def answer_in_model_processes() -> None:
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    WorkerWrapperBase.tsvllm_skip_unwanted_proposals = drafts.skip_unwanted_proposals
    WorkerWrapperBase.tsvllm_weight_bytes = lambda worker: int(
        getattr(worker.model_runner, "model_memory_usage", 0)
    )


def copy_blocks_for_host_cache() -> None:
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    execute_model = WorkerWrapperBase.execute_model

    def open_copier(worker: Any) -> int:
        from tsvllm.engine.inside.block_copies import CpuCopier, CudaCopier

        runner = worker.model_runner
        kind = CudaCopier if runner.kv_caches[0].is_cuda else CpuCopier
        worker.tsvllm_copier = kind(runner.kv_caches, runner.kv_cache_config.num_blocks)
        return worker.tsvllm_copier.block_bytes

    def copy_and_execute(worker: Any, step: Any, *args: Any, **kwargs: Any) -> Any:
        if worker.tsvllm_copier:
            worker.tsvllm_copier.before_step(getattr(step, "tsvllm_copies", None))
        return execute_model(worker, step, *args, **kwargs)

    WorkerWrapperBase.tsvllm_copier = None
    WorkerWrapperBase.tsvllm_open_copier = open_copier
    WorkerWrapperBase.tsvllm_free_copies = lambda worker: worker.tsvllm_copier.free()
    WorkerWrapperBase.execute_model = copy_and_execute


def remember_block_hashes() -> None:
    from vllm.v1.engine import core

    usual_hasher = core.get_request_block_hasher

    def hasher(block_size: int, *args: Any, **kwargs: Any) -> Any:
        return RememberingHasher(usual_hasher(block_size, *args, **kwargs), block_size)

    core.get_request_block_hasher = hasher
