"""Reads `vllm serve` options from a command line, without the seconds that importing vLLM takes.

The values end up in the config, where vLLM's own parser checks them.
"""

import re
from collections.abc import Sequence
from typing import Any

from tsvllm.config.document import plain_key
from tsvllm.config.text import typed
from tsvllm.errors import ConfigError

_SHORT = {
    "q": "quantization",
    "n": "nnodes",
    "r": "node_rank",
    "O": "optimization_level",
    "tp": "tensor_parallel_size",
    "pp": "pipeline_parallel_size",
    "dp": "data_parallel_size",
    "dpl": "data_parallel_size_local",
    "dpa": "data_parallel_address",
    "dpp": "data_parallel_rpc_port",
    "dpb": "data_parallel_backend",
    "dpn": "data_parallel_rank",
    "dpr": "data_parallel_start_rank",
    "dph": "data_parallel_hybrid_lb",
    "dpe": "data_parallel_external_lb",
    "dpm": "data_parallel_multi_port_external_lb",
    "dc": "diffusion_config",
    "dcp": "decode_context_parallel_size",
    "pcp": "prefill_context_parallel_size",
    "ep": "enable_expert_parallel",
    "cc": "compilation_config",
    "ac": "attention_config",
    "sc": "speculative_config",
    "asc": "api_server_count",
}
FLAG = re.compile(r"--?[A-Za-z]\S*")


def parse_options(words: Sequence[str]) -> dict[str, Any]:
    groups: list[tuple[str, list[str]]] = []
    for word in words:
        flag, equals, value = re.sub(r"^-O([0-3])$", r"-O=\1", word).partition("=")
        if FLAG.fullmatch(flag):
            groups.append((flag, [value] if equals else []))
        elif groups:
            groups[-1][1].append(word)
        else:
            raise ConfigError(f"unexpected '{word}': name the targets first, then the options")
    options: dict[str, Any] = {}
    for flag, values in groups:
        _add(options, flag, values)
    return options


def _add(options: dict[str, Any], flag: str, values: list[str]) -> None:
    name, *inner = flag.lstrip("-").split(".")
    if not flag.startswith("--"):
        if name not in _SHORT:
            raise ConfigError(f"unknown option '{flag}'; use its long name")
        name = _SHORT[name]
    key = plain_key(name)
    value: Any = values[0] if len(values) == 1 else values or True
    if not values and key.startswith("no_"):
        key, value = key.removeprefix("no_"), False
    if key == "middleware":
        value = options.get(key, []) + values
    if inner and isinstance(value, str):
        value = value.split(",") if inner[-1].endswith("+") else typed(value)
    *parents, last = key, *(part.rstrip("+") for part in inner)
    for parent in parents:
        options = options.setdefault(parent, {})
        if not isinstance(options, dict):
            raise ConfigError(f"'{flag}' conflicts with an earlier '--{name}'")
    options[last] = value
