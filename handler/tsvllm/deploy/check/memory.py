"""Estimates whether a model's weights and KV cache fit a device. Only vLLM's start can be sure."""

import math
from typing import NamedTuple

from tsvllm.config import Config
from tsvllm.config.shape import read_shape
from tsvllm.config.text import size
from tsvllm.deploy.check import weights
from tsvllm.deploy.check.placement import share_of
from tsvllm.deploy.check.report import Report
from tsvllm.engine.options.model_sizes import ModelSizes
from tsvllm.engine.options.vllm_args import cpu_defaults
from tsvllm.system.machine import GIB, Device

# Activations and CUDA graphs. vLLM measures these at start-up; this is a round allowance.
OVERHEAD_BYTES = int(1.5 * GIB)
# The most that vLLM reports an engine to keep on its GPU while it sleeps.
ASLEEP_BYTES = 3 * GIB
_BFLOAT16_CAPABILITY = 8.0
_FP8_CAPABILITY = 8.9
# With any of these, a device holds less than its part of the files.
_SHRINKING = {"quantization", "quantization_config", "cpu_offload_gb", "offload_group_size"}
_SHRINKING |= {"hf_overrides", "engram_config"}
_ESTIMATE = "This is an estimate, good to about 2 GiB; vLLM's own figure at start-up decides."


class _Weights(NamedTuple):
    on_each_device: int
    # Why the true size may be far from this, if it may.
    doubt: str = ""


def _gib(count: float) -> str:
    return f"{max(count, 0) / GIB:.1f} GiB"


def assess(config: Config, model: ModelSizes, device: Device, report: Report) -> int:
    """Returns about how many bytes of RAM one replica takes for weights and caches."""
    if device.capability:
        _check_dtypes(config, device.name, device.capability, report)
    if (found := _weights(config, model)) is None:
        report.notes.append("no memory estimate: the headers of the weights could not be read")
        return 0
    engine = config.engine if device.capability else cpu_defaults(config) | config.engine
    # `room` is the memory that is left for the weights.
    if cache := size(engine.get("kv_cache_memory_bytes")):
        room = device.free_bytes - OVERHEAD_BYTES - cache
    else:
        room = min(int(device.total_bytes * share_of(config)), device.free_bytes) - OVERHEAD_BYTES
        cache = max(0, room - found.on_each_device)
    per_token, length = model.kv_bytes_per_token, model.max_model_len
    fits = cache // (per_token * length) if per_token else None
    report.memory = {
        "device": device.name,
        "device_bytes": device.total_bytes,
        "weights_bytes": found.on_each_device,
        "kv_cache_bytes": cache if per_token else 0,
        "kv_bytes_per_token": per_token,
        "max_model_len": length,
        "full_length_requests": fits,
    }
    if found.on_each_device > room:
        _weights_do_not_fit(found, room, device, report)
    elif fits == 0 and engine.get("max_model_len") not in (-1, "auto"):
        more = "gpu_memory_utilization" if device.capability else "kv_cache_memory_bytes"
        report.warnings.append(
            f"one request of {length} tokens needs {_gib(per_token * length)} of KV cache, and "
            f"there is {_gib(cache)}: set max_model_len to {cache // per_token} or less, "
            f"or raise {more}. {found.doubt or _ESTIMATE}"
        )
    else:
        note = f"{device.name}: weights {_gib(found.on_each_device)}"
        if fits:
            about = "at most" if model.has_other_layers else "about"
            note += (
                f", KV cache {_gib(cache)}, so {about} {fits} requests of {length} tokens at once"
            )
        report.notes.append(f"{note}. {found.doubt}" if found.doubt else note)
    if device.capability:
        return _standby_on_gpu(config, found, cache, device, report) if config.standby else 0
    ranks = config.devices_per_worker
    engine_bytes = ranks * (found.on_each_device + cache + OVERHEAD_BYTES)
    if ranks > 1 and "kv_cache_memory_bytes" in engine and engine_bytes > device.free_bytes:
        report.warnings.append(
            f"each of {ranks} ranks has its own KV cache, {_gib(ranks * cache)} together. With "
            f"their weights they take about {_gib(engine_bytes)}, and {_gib(device.free_bytes)} of "
            f"{device.name} is free: lower kv_cache_memory_bytes. This is an estimate."
        )
    if config.standby:
        report.notes.append(f"the standby is a whole second engine, of about {_gib(engine_bytes)}")
    return engine_bytes * (2 if config.standby else 1)


def _weights_do_not_fit(found: _Weights, room: int, device: Device, report: Report) -> None:
    more = "raise gpu_memory_utilization or tensor_parallel_size"
    advice = f"{more if device.capability else 'free memory'}, or use a quantized model"
    what = f"the weights ({_gib(found.on_each_device)})"
    # The files may hold a few layers that vLLM skips, and RAM can be swapped out.
    if device.capability and not found.doubt and found.on_each_device > 1.1 * device.total_bytes:
        whole = f"{device.name} ({_gib(device.total_bytes)})"
        advice = "raise tensor_parallel_size or cpu_offload_gb, or use a quantized model"
        report.errors.append(f"{what} are larger than {whole}: {advice}")
    else:
        left = f"the {_gib(room)} left for them on {device.name}"
        report.warnings.append(f"{what} may not fit {left}: {advice}. {found.doubt or _ESTIMATE}")


def _standby_on_gpu(
    config: Config, found: _Weights, cache: int, device: Device, report: Report
) -> int:
    in_ram = config.devices_per_worker * found.on_each_device
    keeps = f"1 to 3 GiB of {device.name} and {_gib(in_ram)} of RAM"
    report.notes.append(f"the standby sleeps, and keeps {keeps}")
    spare = device.free_bytes - found.on_each_device - cache - OVERHEAD_BYTES
    if spare < ASLEEP_BYTES:
        report.warnings.append(
            f"the engine leaves {_gib(spare)} of {device.name}, and a sleeping standby keeps 1 to "
            "3 GiB: lower gpu_memory_utilization, or there may be no room for it"
        )
    return in_ram


def _check_dtypes(config: Config, gpu: str, capability: float, report: Report) -> None:
    if capability < _BFLOAT16_CAPABILITY and config.engine.get("dtype") == "bfloat16":
        lacks = f"{gpu} (compute capability {capability}) lacks bfloat16"
        report.warnings.append(f"{lacks}, and vLLM will refuse it: set dtype to half")
    if capability < _FP8_CAPABILITY and str(config.engine.get("kv_cache_dtype")).startswith("fp8"):
        report.warnings.append(f"{gpu} lacks fp8 arithmetic: set kv_cache_dtype to auto")


def _weights(config: Config, model: ModelSizes) -> _Weights | None:
    engine, doubt = config.engine, ""
    if not (total := weights.loaded_bytes(config, model.bytes_per_value)):
        if model.is_moe or model.is_quantized:
            return None
        total = read_shape(config).parameters * model.bytes_per_value
        doubt = "No header could be read, so the weights' size is a guess from the model's shape."
    elif shrinking := sorted(_SHRINKING & engine.keys()):
        doubt = f"With {shrinking[0]}, the weights may take much less than their files."
    elif model.is_multimodal:
        doubt = "vLLM skips the parts for media that is turned off, so it may be less."
    sizes = ["tensor_parallel_size", "pipeline_parallel_size"]
    # Experts are spread over the data-parallel ranks too.
    sizes += ["data_parallel_size", "prefill_context_parallel_size"] if model.is_moe else []
    each = total // math.prod(size(engine.get(key)) or 1 for key in sizes)
    offloaded = int(float(engine.get("cpu_offload_gb", 0)) * GIB)
    return _Weights(max(0, each - offloaded), doubt) if total else None
