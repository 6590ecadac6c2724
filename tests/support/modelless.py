"""vLLM's real scheduler and KV cache manager with our additions, and a stand-in for the model.

Time is simulated: each step takes what a `Device` says.
"""

import copy
import time
import zlib
from collections import deque
from dataclasses import dataclass
from functools import cache

from tsvllm.engine.inside import notes
from tsvllm.engine.inside.host_cache import HostCache
from tsvllm.engine.inside.scheduler import Additions

VOCABULARY = 512
_BLOCK_BYTES = 4096


@dataclass(frozen=True)
class Layers:
    """A model's kinds of layer, in vLLM's groups. One group has full attention."""

    block: int = 16
    windows: int = 0
    window: int = 128
    states: int = 0


DENSE, WINDOWED, HYBRID = Layers(), Layers(windows=2), Layers(block=128, states=3)


@dataclass(frozen=True)
class Device:
    """The defaults are about those of an 8B model on an H100."""

    step_s: float = 0.0062
    free_tokens: int = 128  # so many cost nothing, since reading the weights takes longer
    token_s: float = 25e-6
    context_token_s: float = 45e-9

    def seconds(self, tokens, context):
        if not tokens:
            return 0.001
        extra = max(0, tokens - self.free_tokens) * self.token_s
        return self.step_s + extra + context * self.context_token_s


@cache
def _config(model):
    from vllm import EngineArgs

    arguments = {"block_size": DENSE.block, "enable_lora": True, "max_loras": 2}
    return EngineArgs(model=str(model), **arguments).create_engine_config()


@cache
def _grammars(model):
    from vllm.v1.structured_output import StructuredOutputManager

    return StructuredOutputManager(_config(model))


def _groups(layers):
    import torch
    from vllm.v1 import kv_cache_interface as kv
    from vllm.v1.core import single_type_kv_cache_manager as managers

    attention = {"block_size": layers.block, "num_kv_heads": 1, "head_size": 64}
    attention["dtype"] = torch.half
    state = {"block_size": layers.block, "shapes": ((1,),), "dtypes": (torch.half,)}
    if hasattr(kv, "KVCacheGroupSpec"):
        full = kv.FullAttentionSpec(**attention)
        window = kv.SlidingWindowSpec(**attention, sliding_window=layers.window)
        state = kv.MambaSpec(**state, mamba_cache_mode="align")
    else:  # later releases keep a layer's kind apart from its shape
        spec = kv.AttentionSpec(**attention)
        full = managers.FullAttentionManager.layer_config(spec)
        window = managers.SlidingWindowManager.layer_config(spec, sliding_window=layers.window)
        state = managers.MambaManager.layer_config(
            kv.MambaSpec(**state), enable_prefix_caching=True
        )
    for number, kind in enumerate([full, *[window] * layers.windows, *[state] * layers.states]):
        if hasattr(kv, "KVCacheGroupSpec"):
            yield kv.KVCacheGroupSpec([str(number)], kind)
        else:
            yield kv.KVCacheGroup.from_layers({str(number): kind})


def _cache_layout(blocks, layers):
    from vllm.v1 import kv_cache_interface as kv

    groups = list(_groups(layers))
    names = [name for group in groups for name in group.layer_names]
    tensor = kv.KVCacheTensor(blocks * _BLOCK_BYTES, names, blocks * _BLOCK_BYTES, _BLOCK_BYTES)
    layout = kv.KVCacheConfig(num_blocks=blocks, kv_cache_tensors=[tensor], kv_cache_groups=groups)
    if hasattr(kv, "KVCacheStage"):
        layout.global_kv_cache_groups = groups
        layout.pipeline_stages = [kv.KVCacheStage(_BLOCK_BYTES, frozenset(names))]
    return layout


def offloading_connector(blocks, **settings):
    from vllm.config import KVTransferConfig

    settings["cpu_bytes_to_use"] = blocks * _BLOCK_BYTES
    return KVTransferConfig(
        kv_connector="OffloadingConnector", kv_role="kv_both", kv_connector_extra_config=settings
    )


def _indexes(names):
    """Later releases work these out by themselves."""
    from vllm.v1.outputs import ModelRunnerOutput

    if "req_id_to_index" not in ModelRunnerOutput.__dataclass_fields__:
        return {}
    return {"req_id_to_index": {name: index for index, name in enumerate(names)}}


class Engine:
    """With `computes`, each token follows from what the request's KV blocks really hold."""

    def __init__(
        self,
        model,
        cache_tokens,
        *,
        host_tokens=0,
        layers=DENSE,
        connector=None,
        is_async=False,
        computes=False,
        device=Device(),
        additions=Additions,
        logs_iterations=False,
        **scheduler_options,
    ):
        from vllm.utils.hashing import sha256
        from vllm.v1.core import kv_cache_utils
        from vllm.v1.core.sched.async_scheduler import AsyncScheduler
        from vllm.v1.core.sched.scheduler import Scheduler

        config = copy.deepcopy(_config(model))
        options = {"max_num_seqs": 256, "max_num_batched_tokens": 8192} | scheduler_options
        options["max_num_scheduled_tokens"] = options["max_num_batched_tokens"]
        vars(config.scheduler_config).update(options, async_scheduling=is_async)
        config.observability_config.enable_logging_iteration_details = logs_iterations
        config.cache_config.num_gpu_blocks = cache_tokens // layers.block
        config.cache_config.block_size = self._block = block = layers.block
        if layers.states:
            vars(config.cache_config).update(mamba_cache_mode="align", mamba_block_size=block)
        config.kv_transfer_config = connector
        kv_cache_utils.init_none_hash(sha256)
        self._hasher = kv_cache_utils.get_request_block_hasher(block, sha256)
        self.now = 1.0
        bases = (additions, AsyncScheduler if is_async else Scheduler)
        kind = type("Scheduler", tuple(filter(None, bases)), {"clock": lambda _: self.now})
        self._grammars = _grammars(model)
        arguments = (
            config,
            _cache_layout(cache_tokens // block, layers),
            self._grammars,
            block,
            block,
        )
        self.scheduler = kind(*arguments)
        for name in ("log_stats", "collect_stats"):  # one name in each release
            if logs_iterations and name in vars(self.scheduler):
                self.scheduler = kind(*arguments, **{name: True})
        if host_tokens:
            manager, size = self.scheduler.kv_cache_manager, host_tokens // block * _BLOCK_BYTES
            self.scheduler.host_cache = HostCache(manager, _BLOCK_BYTES, size, self.scheduler.clock)
        self._window = layers.window
        self._device, self._is_async, self._computes = device, is_async, computes
        self._under_way = deque()
        self._free_at = self.now
        self._kv, self._host_kv = {}, {}
        self._loading, self.loads, self.stores = {}, 0, 0

    def add(self, name, prompt, note=None, adapter=0, priority=0, regex=None, **sampling):
        from vllm import SamplingParams
        from vllm.lora.request import LoRARequest
        from vllm.sampling_params import StructuredOutputsParams
        from vllm.v1.request import Request

        grammar = regex and StructuredOutputsParams(regex=regex)
        params = SamplingParams(structured_outputs=grammar, **sampling)
        request = Request(
            name,
            list(prompt),
            params,
            None,
            lora_request=LoRARequest(str(adapter), adapter, "/adapter") if adapter else None,
            priority=priority,
            arrival_time=time.time() + 3600,  # so that no real time counts as waiting
            trace_headers=note and notes.attach(note, None),
            block_hasher=self._hasher,
        )
        if grammar:
            grammar._backend = "xgrammar"
            self._grammars.grammar_init(request)
            while request.structured_output_request.grammar is None:  # so that a seed repeats
                pass
        self.scheduler.add_request(request)
        return request

    def abort(self, name):
        from vllm.v1.request import RequestStatus

        self.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)

    @property
    def has_work(self):
        return self.scheduler.has_requests() or bool(self._under_way)

    def step(self):
        """Gives vLLM's outputs. The asynchronous scheduler plans a step while the last one runs."""
        if has_requests := self.scheduler.has_requests():
            plan = self.scheduler.schedule()
            work = {name: self._work(name, n) for name, n in plan.num_scheduled_tokens.items()}
            context = sum(end for _, _, end, _ in work.values())
            seconds = self._device.seconds(plan.total_num_scheduled_tokens, context)
            self._free_at = max(self.now, self._free_at) + seconds
            self._under_way.append((plan, work, self._free_at))
        if not self._under_way or (self._is_async and has_requests and len(self._under_way) < 2):
            return []
        plan, work, self.now = self._under_way.popleft()
        outputs = self.scheduler.update_from_output(plan, self._run(plan, work))
        return [output for each in outputs.values() for output in each.outputs]

    def _work(self, name, count):
        request = self.scheduler.requests[name]
        blocks = self._computes and self.scheduler.kv_cache_manager.get_block_ids(name)
        end = request.num_computed_tokens
        return request, end - count, end, blocks

    def _run(self, plan, work):
        from vllm.v1.outputs import ModelRunnerOutput

        masks, copies = {}, getattr(plan, "tsvllm_copies", None)
        late_stores = self._begin_copies(copies) if copies else {}
        if grammars := self.scheduler.get_grammar_bitmask(plan):
            names = grammars.structured_output_request_ids
            masks = dict(zip(names, grammars.grammar_bitmask, strict=False))
        if self._computes:
            for request, start, end, blocks in work.values():
                adapter = request.lora_request.lora_int_id if request.lora_request else 0
                for at in range(start, min(end, request.num_tokens)):
                    for group, table in enumerate(blocks):
                        slot = table[at // self._block], at % self._block
                        self._kv[slot] = request.all_token_ids[at], adapter, group
        self._copy(late_stores, to_host=True)
        sampled = [
            [self._sample(request, end, blocks, masks.get(name))] * (end >= request.num_tokens)
            for name, (request, _, end, blocks) in work.items()
        ]
        output = ModelRunnerOutput(req_ids=list(work), **_indexes(work))
        output.sampled_token_ids = sampled
        return output

    def _begin_copies(self, copies):
        """Each copy happens as late as its orders allow. Gives the stores that may still wait."""
        for number in copies.awaited_loads:
            self._copy(self._loading.pop(number), to_host=False)
        self._loading |= copies.loads
        self.loads += len(copies.loads)
        self.stores += len(copies.stores)
        if not copies.step_reuses_stored_blocks:
            return copies.stores
        self._copy(copies.stores, to_host=True)
        return {}

    def _copy(self, pairs, to_host):
        for slot, block in pairs.items() if self._computes else ():
            for at in range(self._block):
                if to_host:
                    self._host_kv[slot, at] = self._kv.get((block, at))
                else:
                    self._kv[block, at] = self._host_kv.get((slot, at))

    def _sample(self, request, end, blocks, mask):
        if not self._computes:
            return 7
        held = [
            self._kv.get((table[at // self._block], at % self._block))
            for group, table in enumerate(blocks)
            for at in range(max(0, end - self._window) if group else 0, end)
        ]
        # A seed shows only after some tokens, so that the choices of one request start alike.
        seed = request.num_output_tokens >= 20 and request.sampling_params.seed
        allowed = range(VOCABULARY)
        if mask is not None:
            allowed = [token for token in allowed if mask[token // 32] >> token % 32 & 1]
        return allowed[zlib.crc32(repr((held, seed or None)).encode()) % len(allowed)]
