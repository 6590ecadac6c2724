"""Checks a config against a folder that was compiled for a Rebellions NPU."""

import importlib.util
import math
from importlib import metadata
from pathlib import Path
from typing import Any

from tsvllm.config import ENGINE, Config
from tsvllm.config.rbln import CONFIG_FILE, Compiled
from tsvllm.deploy.check.report import Report


def assess(config: Config, compiled: Compiled, report: Report) -> None:
    check = _Check(config, compiled, report)
    if "_meta" in compiled.values:
        report.errors.append(
            f"{check.file} is of a format that optimum-rbln refuses: compile again"
        )
        return
    check.files(compiled.folder, compiled.values)
    check.required_keys()
    check.versions()
    check.overrides()
    check.blocks()
    check.lora()


class _Check:
    def __init__(self, config: Config, compiled: Compiled, report: Report) -> None:
        self.config, self.engine = config, config.engine
        self.compiled, self.report = compiled, report
        self.file = compiled.folder / CONFIG_FILE

    def forbid(self, key: str, problem: str) -> None:
        self.report.errors.append(str(self.config.error(problem, *ENGINE, key)))

    def override(self, key: str, value: object) -> None:
        if key in self.engine and self.engine[key] != value:
            problem = f"{key}: {self.engine[key]} is overridden; the compiled model has {value}"
            self.report.warnings.append(str(self.config.error(problem, *ENGINE, key)))

    def files(self, folder: Path, values: dict[str, Any]) -> None:
        names = {
            f"{part.get('compiled_model_name')}.rbln"
            for part in _list(values.get("_compile_cfgs"))
            if isinstance(part, dict)
        }
        if values is self.compiled.language and self.compiled.is_decoder:
            # Older folders have one decoder, for the full batch.
            if not (folder / "decoder.rbln").exists() and "decoder.rbln" not in names:
                sizes = _list(values.get("decoder_batch_sizes")) or [values.get("batch_size")]
                names |= {f"decoder_batch_{size}.rbln" for size in sizes if size}
            names.add("prefill.rbln")
        if values.get("use_inputs_embeds"):
            names.add("torch_artifacts.pth")
        for file in (folder / name for name in sorted(names)):
            if not file.is_file() or not file.stat().st_size:
                self.report.errors.append(f"the compiled model lacks {file}")
        for name, part in values.items():
            if isinstance(part, dict) and part.get("_compile_cfgs"):
                self.files(folder / name, part)

    def required_keys(self) -> None:
        size, settings = self.compiled.size, self.compiled.settings
        present = {
            "cls_name": self.compiled.values.get("cls_name"),
            "batch_size": settings.get("max_num_seqs"),
            "max_seq_len": settings.get("max_model_len"),
        }
        if self.compiled.is_decoder:
            present["kvcache_num_blocks"] = size("kvcache_num_blocks")
            present["kvcache_block_size"] = self.kv_block
        self.report.errors += [f"{self.file} lacks '{k}'" for k, v in present.items() if not v]
        if size("kvcache_partition_len") not in (None, self.kv_block):
            problem = "kvcache_partition_len must equal kvcache_block_size"
            self.report.errors.append(f"{self.file}: {problem}")

    @property
    def kv_block(self) -> int | None:
        return self.compiled.size("kvcache_block_size") or self.compiled.size(
            "kvcache_partition_len"
        )

    def versions(self) -> None:
        if importlib.util.find_spec("vllm_rbln") is None:
            self.report.warnings.append("this folder is for an NPU, and vllm-rbln is not installed")
        try:
            installed = metadata.version("optimum-rbln")
        except metadata.PackageNotFoundError:
            return
        if (built_by := self.compiled.values.get("optimum_rbln_version")) not in (None, installed):
            self.report.warnings.append(f"compiled by optimum-rbln {built_by}; here is {installed}")

    def overrides(self) -> None:
        settings = self.compiled.settings
        tokens = settings.get("max_num_batched_tokens")
        for key, value in settings.items():
            if key != "max_num_batched_tokens" or not self.compiled.is_decoder:
                self.override(key, value)
            elif self.engine.get(key, tokens) != tokens:
                self.forbid(key, f"{key} must be the compiled prefill_chunk_size, {tokens}")
        if self.compiled.values.get("dtype") and self.engine.get("dtype") != "auto":
            self.override("dtype", self.compiled.values["dtype"])
        devices = self.compiled.devices
        for key in ("tensor_parallel_size", "pipeline_parallel_size"):
            if self.engine.get(key, 1) != 1:
                self.forbid(key, f"{key} must be 1: the compiled model spans {devices} NPUs itself")
        if self.engine.get("speculative_config"):
            self.forbid("speculative_config", "a compiled model cannot take speculative_config")
        fixed = ", ".join(f"{key} {value}" for key, value in settings.items())
        self.report.notes.append(f"compiled for {devices} NPUs, with {fixed}")

    def blocks(self) -> None:
        settings, block = self.compiled.settings, self.kv_block
        if not self.compiled.is_decoder:
            self.override("enable_prefix_caching", False)
        if not (self.compiled.is_decoder and block):
            return
        step = block
        if self.engine.get("enable_prefix_caching", True):
            chunk = settings["max_num_batched_tokens"]
            extra = self.engine.get("additional_config")
            extra = extra if isinstance(extra, dict) else {}
            step = extra.get("sub_block_size") or extra.get("prefix_block_size") or chunk
            if type(step) is not int or step % chunk or block % step:
                rule = f"a multiple of prefill_chunk_size ({chunk}) that divides {block}"
                self.forbid(
                    "additional_config", f"the prefix cache's block, {step}, must be {rule}"
                )
        self.override("block_size", step)
        have = self.engine.get("num_gpu_blocks_override") or self.compiled.size(
            "kvcache_num_blocks"
        )
        each = math.ceil(settings.get("max_model_len", 0) / block)
        if type(have) is int and have < each * settings.get("max_num_seqs", 0):
            self.report.warnings.append(
                f"{have} KV blocks hold only {have // each} full-length requests, "
                f"of a batch of {settings['max_num_seqs']}"
            )

    def lora(self) -> None:
        compiled = self.compiled.language.get("lora_config")
        wanted = bool(self.engine.get("enable_lora") or self.config.adapters)
        if wanted != (compiled is not None):
            problem = "enable_lora must be on exactly when adapters were compiled in"
            self.forbid("enable_lora", f"{problem}, and {'none' if wanted else 'some'} were")
        elif isinstance(compiled, dict):
            known = [
                a.get("lora_name") for a in _list(compiled.get("adapters")) if isinstance(a, dict)
            ]
            for name in self.config.adapters.keys() - set(map(str, known)):
                self.report.errors.append(
                    f"the adapter '{name}' is not among those compiled: {known}"
                )


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
