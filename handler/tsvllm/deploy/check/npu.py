"""Checks a config against a folder that was compiled for a Rebellions NPU."""

import importlib.util
import math
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from tsvllm.config import ENGINE, Config
from tsvllm.config.rbln import CONFIG_FILE, Compiled
from tsvllm.deploy.check.report import Report
from tsvllm.errors import ConfigError


def assess(config: Config, compiled: Compiled, report: Report) -> None:
    file, settings = compiled.folder / CONFIG_FILE, compiled.settings
    if "_meta" in compiled.values:
        raise ConfigError(f"{file} is of a format that optimum-rbln refuses: compile again")
    fixed = ", ".join(f"{key} {value}" for key, value in settings.items())
    report.notes.append(f"compiled for {compiled.devices} NPUs, with {fixed}")
    for needed in _files(compiled, compiled.folder, compiled.values):
        if not needed.is_file() or not needed.stat().st_size:
            report.errors.append(f"the compiled model lacks {needed}")
    report.errors += [f"{file} {problem}" for problem in _faults_of_file(compiled)]
    for key, problem in _forbidden(config, compiled):
        report.errors.append(str(config.error(problem, *ENGINE, key)))
    for key, value in _overriding(config.engine, compiled).items():
        if config.engine.get(key, value) != value:
            problem = f"{key}: {config.engine[key]} is overridden; the compiled model has {value}"
            report.warnings.append(str(config.error(problem, *ENGINE, key)))
    report.warnings += _other_warnings(config.engine, compiled)


def _files(compiled: Compiled, folder: Path, values: dict[str, Any]) -> Iterator[Path]:
    """The files that one part of the model needs, and then those of the parts inside it."""
    names = {f"{x.get('compiled_model_name')}.rbln" for x in _listed(values, "_compile_cfgs", dict)}
    if values is compiled.language and compiled.is_decoder:
        # Older folders have one decoder, for the full batch.
        if not (folder / "decoder.rbln").exists() and "decoder.rbln" not in names:
            sizes = _listed(values, "decoder_batch_sizes", int) or [values.get("batch_size")]
            names |= {f"decoder_batch_{size}.rbln" for size in sizes if size}
        names.add("prefill.rbln")
    if values.get("use_inputs_embeds"):
        names.add("torch_artifacts.pth")
    yield from (folder / name for name in sorted(names))
    for name, part in values.items():
        if isinstance(part, dict) and part.get("_compile_cfgs"):
            yield from _files(compiled, folder / name, part)


def _faults_of_file(compiled: Compiled) -> Iterator[str]:
    required = {
        "cls_name": compiled.values.get("cls_name"),
        "batch_size": compiled.settings.get("max_num_seqs"),
        "max_seq_len": compiled.settings.get("max_model_len"),
    }
    if compiled.is_decoder:
        required["kvcache_num_blocks"] = compiled.size("kvcache_num_blocks")
        required["kvcache_block_size"] = compiled.kv_block_size
    yield from (f"lacks '{key}'" for key, value in required.items() if not value)
    if compiled.size("kvcache_partition_len") not in (None, compiled.kv_block_size):
        yield "is wrong: kvcache_partition_len must equal kvcache_block_size"


def _forbidden(config: Config, compiled: Compiled) -> Iterator[tuple[str, str]]:
    """Each option with which the compiled model cannot start, and why."""
    engine, chunk = config.engine, compiled.settings.get("max_num_batched_tokens", 1)
    if compiled.is_decoder and engine.get(key := "max_num_batched_tokens", chunk) != chunk:
        yield key, f"{key} must be the compiled prefill_chunk_size, {chunk}"
    for key in ("tensor_parallel_size", "pipeline_parallel_size"):
        if engine.get(key, 1) != 1:
            yield key, f"{key} must be 1: the compiled model spans {compiled.devices} NPUs itself"
    if engine.get("speculative_config"):
        yield "speculative_config", "a compiled model cannot take speculative_config"
    if compiled.is_decoder and (block := compiled.kv_block_size):
        step = _block_size(engine, compiled)
        if step != block and (type(step) is not int or step % chunk or block % step):
            rule = f"a multiple of prefill_chunk_size ({chunk}) that divides {block}"
            yield "additional_config", f"the prefix cache's block, {step}, must be {rule}"
    lora = compiled.language.get("lora_config")
    if (wanted := bool(engine.get("enable_lora") or config.adapters)) != (lora is not None):
        problem = "enable_lora must be on exactly when adapters were compiled in"
        yield "enable_lora", f"{problem}, and {'none' if wanted else 'some'} were"
    elif isinstance(lora, dict):
        known = [str(adapter.get("lora_name")) for adapter in _listed(lora, "adapters", dict)]
        for name in config.adapters.keys() - known:
            yield "adapters", f"the adapter '{name}' is not among those compiled: {known}"


def _overriding(engine: dict[str, Any], compiled: Compiled) -> dict[str, Any]:
    """The options that vLLM takes from the compiled model, whatever the config says."""
    options: dict[str, Any] = dict(compiled.settings)
    if compiled.values.get("dtype") and engine.get("dtype") != "auto":
        options["dtype"] = compiled.values["dtype"]
    if not compiled.is_decoder:
        return options | {"enable_prefix_caching": False}
    del options["max_num_batched_tokens"]  # for a decoder, another value is an error
    return options | {"block_size": _block_size(engine, compiled)}


def _block_size(engine: dict[str, Any], compiled: Compiled) -> Any:
    """With prefix caching, vLLM's blocks are parts of the compiled ones."""
    if not engine.get("enable_prefix_caching", True):
        return compiled.kv_block_size
    extra = engine.get("additional_config")
    extra = extra if isinstance(extra, dict) else {}
    chunk = compiled.settings["max_num_batched_tokens"]
    return extra.get("sub_block_size") or extra.get("prefix_block_size") or chunk


def _other_warnings(engine: dict[str, Any], compiled: Compiled) -> Iterator[str]:
    if importlib.util.find_spec("vllm_rbln") is None:
        yield "this folder is for an NPU, and vllm-rbln is not installed"
    with suppress(metadata.PackageNotFoundError):
        installed = metadata.version("optimum-rbln")
        if (built_by := compiled.values.get("optimum_rbln_version")) not in (None, installed):
            yield f"compiled by optimum-rbln {built_by}; here is {installed}"
    if compiled.is_decoder and (block := compiled.kv_block_size):
        have = engine.get("num_gpu_blocks_override") or compiled.size("kvcache_num_blocks")
        each = math.ceil(compiled.settings.get("max_model_len", 0) / block)
        if type(have) is int and have < each * (batch := compiled.settings.get("max_num_seqs", 0)):
            yield f"{have} KV blocks hold only {have // each} full-length requests, not {batch}"


def _listed(section: dict[str, Any], key: str, kind: type) -> list[Any]:
    """The items of a list that have this type. A damaged file may hold anything."""
    items = section.get(key)
    return [item for item in items if isinstance(item, kind)] if isinstance(items, list) else []
