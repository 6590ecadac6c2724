"""Reads a model folder compiled for a Rebellions NPU, by the rules of vllm-rbln 0.12."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tsvllm.config.text import read_json_object
from tsvllm.errors import ConfigError

CONFIG_FILE = "rbln_config.json"


@dataclass(frozen=True)
class Compiled:
    folder: Path
    values: dict[str, Any]

    @property
    def language(self) -> dict[str, Any]:
        """The section with the language model's sizes, which a multimodal model may nest."""
        if not {"kvcache_block_size", "kvcache_partition_len"} & _given(self.values):
            for name in ("language_model", "text_model"):
                if isinstance(self.values.get(name), dict):
                    return self.values[name]
        return self.values

    @property
    def is_decoder(self) -> bool:
        marks = {"kvcache_block_size", "kvcache_partition_len", "prefill_chunk_size"}
        causal = "CausalLM" in str(self.values.get("cls_name"))
        return not self.size("dec_max_seq_len") and (causal or bool(marks & _given(self.language)))

    def size(self, key: str) -> int | None:
        value = self.language.get(key, self.values.get(key))
        if value is not None and (type(value) is not int or value < 1):
            problem = f"'{key}' must be a whole number above 0, not {value!r}"
            raise ConfigError(problem, where=str(self.folder / CONFIG_FILE))
        return value

    @property
    def kv_block_size(self) -> int | None:
        return self.size("kvcache_block_size") or self.size("kvcache_partition_len")

    @property
    def devices(self) -> int:
        return self.size("num_devices") or self.size("tensor_parallel_size") or 1

    @property
    def settings(self) -> dict[str, int]:
        """The engine options that were fixed when the folder was compiled."""
        length = self.size("dec_max_seq_len") or self.size("max_seq_len")
        batch = self.size("batch_size")
        tokens = (self.size("prefill_chunk_size") or 128) if self.is_decoder else None
        found = {
            "max_num_seqs": batch,
            "max_model_len": length,
            "max_num_batched_tokens": tokens or max(length or 0, batch or 0),
        }
        return {key: value for key, value in found.items() if value}


def _given(values: dict[str, Any]) -> set[str]:
    return {key for key, value in values.items() if value is not None}


def read_compiled(folder: Path) -> Compiled | None:
    path = folder / CONFIG_FILE
    return Compiled(folder, read_json_object(path)) if path.is_file() else None
