"""Estimates from a model's config.json whether its weights and KV cache fit a device."""

import os
import re
from dataclasses import dataclass
from typing import Any

from tsvllm.config import Config
from tsvllm.deploy.check.placement import share_of
from tsvllm.deploy.check.report import Report
from tsvllm.engine.vllm_args import CPU_KV_CACHE_BYTES
from tsvllm.system.machine import GIB, Device

# Activations and CUDA graphs. vLLM measures these at start-up; this is a round allowance.
OVERHEAD_BYTES = int(1.5 * GIB)
_BFLOAT16_CAPABILITY = 8.0
_FP8_CAPABILITY = 8.9
_SPELLINGS = {
    "layers": ("num_hidden_layers", "n_layer", "num_layers"),
    "width": ("hidden_size", "n_embd", "d_model"),
    "heads": ("num_attention_heads", "n_head", "decoder_attention_heads"),
    "length": ("max_position_embeddings", "n_positions", "max_target_positions"),
    "experts": ("num_local_experts", "num_experts", "n_routed_experts"),
}


@dataclass(frozen=True)
class Shape:
    values: dict[str, Any]

    def get(self, name: str, default: int = 0) -> int:
        found = (self.values.get(key) for key in _SPELLINGS.get(name, (name,)))
        return next((value for value in found if type(value) is int and value > 0), default)

    @property
    def head_width(self) -> int:
        return self.get("head_dim", self.get("width") // self.get("heads"))

    @property
    def kv_heads(self) -> int:
        return self.get("num_key_value_heads", self.get("heads"))

    @property
    def parameters(self) -> int:
        """As for Llama, with a gated MLP. Used only when the weights are not at hand."""
        width = self.get("width")
        attention = 2 * width * self.head_width * (self.get("heads") + self.kv_heads)
        inner = self.get("moe_intermediate_size", self.get("intermediate_size", 4 * width))
        tables = 1 if self.values.get("tie_word_embeddings") else 2
        layer = attention + 3 * width * inner * self.get("experts", 1)
        return self.get("layers") * layer + tables * self.get("vocab_size") * width

    def kv_values_per_token(self, tensor_ranks: int) -> int:
        if latent := self.get("kv_lora_rank"):
            return self.get("layers") * (latent + self.get("qk_rope_head_dim"))
        return 2 * self.get("layers") * max(1, self.kv_heads // tensor_ranks) * self.head_width


def _size(value: object) -> int:
    """A count as vLLM's options spell it: 4096, 4k (1000) or 4K (1024). 0 if it is none."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT]?)", str(value))
    if not match:
        return 0
    power = " kmgt".index(match[2].lower() or " ")
    return int(float(match[1]) * (1024 if match[2].isupper() else 1000) ** power)


def _gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"


def assess(
    config: Config, model: dict[str, Any], stored: tuple[int, int], device: Device, report: Report
) -> None:
    """`stored` is the count of parameters on disk and their bytes, or zeros."""
    inner = model.get("text_config")
    shape = Shape(model | (inner if isinstance(inner, dict) else {}))
    if not (shape.get("layers") and shape.get("width") and shape.get("heads")):
        report.notes.append("no memory estimate: config.json does not give the model's shape")
        return
    engine = config.engine
    value_bytes = _value_bytes(config, shape, device, report)
    tensor_ranks = _size(engine.get("tensor_parallel_size")) or 1
    stages = _size(engine.get("pipeline_parallel_size")) or 1
    weights = _weight_bytes(config, shape, stored, value_bytes) // (tensor_ranks * stages)
    kv_bytes = 1 if str(engine.get("kv_cache_dtype")).startswith("fp8") else value_bytes
    per_token = shape.kv_values_per_token(tensor_ranks) * kv_bytes // stages
    if not any(
        re.search("CausalLM|Generation|LMHead", str(a)) for a in model.get("architectures") or ()
    ):
        per_token = 0  # an encoder keeps no cache
    length = _size(engine.get("max_model_len")) or shape.get("length")
    room, cache = _budget(config, device, weights)
    fits = cache // (per_token * length) if per_token and length else None
    report.memory = {
        "device": device.name,
        "device_bytes": device.total_bytes,
        "weights_bytes": weights,
        "kv_cache_bytes": cache if per_token else 0,
        "kv_bytes_per_token": per_token,
        "max_model_len": length,
        "full_length_requests": fits,
    }
    if weights > room:
        more = (
            "raise gpu_memory_utilization or tensor_parallel_size"
            if device.capability
            else "free memory"
        )
        report.errors.append(
            f"the weights ({_gib(weights)}) do not fit the {_gib(max(room, 0))} left for them on "
            f"{device.name}: {more}, or use a smaller dtype or a quantized model"
        )
    elif fits == 0 and engine.get("max_model_len") not in (-1, "auto"):
        more = "gpu_memory_utilization" if device.capability else "kv_cache_memory_bytes"
        # A sliding window needs less than this sum says.
        sliding = shape.get("sliding_window") and shape.values.get("use_sliding_window", True)
        (report.warnings if sliding else report.errors).append(
            f"one request of {length} tokens needs {_gib(per_token * length)} of KV cache, and "
            f"there is {_gib(cache)}: set max_model_len to {cache // per_token} or less, "
            f"or raise {more}"
        )
    else:
        note = f"{device.name}: weights {_gib(weights)}"
        if fits is not None:
            note += f", KV cache {_gib(cache)}, so about {fits} requests of {length} tokens at once"
        report.notes.append(note)


def _value_bytes(config: Config, shape: Shape, device: Device, report: Report) -> int:
    asked = config.engine.get("dtype", "auto")
    native = shape.values.get("dtype") or shape.values.get("torch_dtype")
    if device.capability and device.capability < _BFLOAT16_CAPABILITY:
        lacks = f"{device.name} (compute capability {device.capability}) lacks bfloat16"
        if asked == "bfloat16":
            report.warnings.append(f"{lacks}, and vLLM will refuse it: set dtype to half")
        elif asked == "auto" and native == "bfloat16":
            report.warnings.append(f"{lacks}, which the model was saved in: set dtype to half")
    wants_fp8 = str(config.engine.get("kv_cache_dtype")).startswith("fp8")
    if wants_fp8 and device.capability and device.capability < _FP8_CAPABILITY:
        report.warnings.append(f"{device.name} lacks fp8 arithmetic: set kv_cache_dtype to auto")
    return 4 if asked in ("float", "float32") else 2  # "auto" halves a float32 model


def _weight_bytes(config: Config, shape: Shape, stored: tuple[int, int], value_bytes: int) -> int:
    count, size = stored
    if isinstance(quantized := shape.values.get("quantization_config"), dict):
        return size or shape.parameters * (_size(quantized.get("bits")) or 8) // 8
    halved = config.engine.get("quantization") == "fp8"
    return (count or shape.parameters) * (1 if halved else value_bytes)


def _budget(config: Config, device: Device, weights: int) -> tuple[int, int]:
    """The room for the weights, and the size of the KV cache."""
    fixed = _size(config.engine.get("kv_cache_memory_bytes"))
    if device.capability is None and not fixed:
        fixed = _size(os.environ.get("VLLM_CPU_KVCACHE_SPACE")) * GIB
        if "gpu_memory_utilization" not in config.engine:
            fixed = fixed or CPU_KV_CACHE_BYTES
    if fixed:
        return device.free_bytes - OVERHEAD_BYTES - fixed, fixed
    room = int(device.total_bytes * share_of(config)) - OVERHEAD_BYTES
    return room, max(0, room - weights)
