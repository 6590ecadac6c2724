"""Our changes to vLLM's model runner, which `inside/plugin.py` applies."""

from functools import cache, partial, partialmethod
from importlib import import_module
from typing import Any

from tsvllm.engine.inside import verdicts
from tsvllm.engine.inside.resumption import RESUMED_TOKENS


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

    WorkerWrapperBase.tsvllm_skip_unwanted_proposals = _skip_unwanted_proposals
    WorkerWrapperBase.tsvllm_weight_bytes = lambda worker: int(
        getattr(worker.model_runner, "model_memory_usage", 0)
    )


def copy_blocks_for_host_cache() -> None:
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    execute_model = WorkerWrapperBase.execute_model

    def open_copier(worker: Any) -> int:
        from tsvllm.engine.inside.model_runner.block_copies import CpuCopier, CudaCopier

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


def _skip_unwanted_proposals(worker: Any) -> None:
    """vLLM would search the contexts in each step, also for a next step that takes no drafts."""
    speculator = worker.model_runner.speculator
    propose = speculator.propose

    def propose_if_wanted(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("num_speculative_tokens") == 0:
            kwargs["dummy_run"] = True
        return propose(*args, **kwargs)

    speculator.propose = propose_if_wanted
