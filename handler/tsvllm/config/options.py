"""Reads `vllm serve` options from a command line, without the seconds that importing vLLM takes.

The values end up in the config, where vLLM's own parser checks them.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from tsvllm.config.document import plain_key
from tsvllm.config.text import nearest, size, typed
from tsvllm.errors import ConfigError

FLAG = re.compile(r"--?[A-Za-z]\S*")
ALIASES = {"device_memory_utilization": "gpu_memory_utilization"}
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


class Flag(NamedTuple):
    option: str
    most_values: int | None  # None for a list
    turns_on: bool = True


# Gives every flag of the installed vLLM. It imports vLLM, so we call it only for a flag that
# vllm_options.yaml does not list.
AskVllm = Callable[[], Mapping[str, Flag]]


@cache
def known_options() -> dict[str, str]:
    """Each option's section in vllm_options.yaml."""
    sections = yaml.safe_load(Path(__file__).with_name("vllm_options.yaml").read_bytes())
    return {name: section for section, names in sections.items() for name in names.split()}


def find_flag(name: str, ask: AskVllm | None) -> Flag:
    """What a flag means, whether it is in full, negated, abbreviated or a vendor's."""
    name = ALIASES.get(name, name)
    option = name.removeprefix("no_")
    section = known_options().get(option)
    if section == "switches":
        return Flag(option, 0, name == option)
    if section and name == option:
        return Flag(option, None if section.endswith("lists") else 1)
    if ask is None:  # vLLM's parser judges it later
        return Flag(option, None, name == option)
    flags = ask()
    matches = {flags[name]} if name in flags else {flags[f] for f in flags if f.startswith(name)}
    if not matches:
        raise ConfigError(f"unknown vLLM option '{name}'. {nearest(name, flags)}")
    if len(matches) > 1:
        options = ", ".join(sorted({flag.option for flag in matches}))
        raise ConfigError(f"the option '{name}' could be any of {options}; write it in full")
    return matches.pop()


def parse_options(words: Sequence[str]) -> dict[str, Any]:
    targets, options = parse_command_line(words)
    if targets:
        raise ConfigError(f"unexpected '{targets[0]}': no option takes it")
    return options


def parse_command_line(
    words: Sequence[str], ask: AskVllm | None = None
) -> tuple[list[str], dict[str, Any]]:
    """The words that belong to no option, and the options."""
    targets: list[str] = []
    options: dict[str, Any] = {}
    dotted: dict[str, Any] = {}
    rest = [re.sub(r"^(-[Onqr])(?=[^=])", r"\1=", word) for word in reversed(words)]
    while rest:
        word = rest.pop()
        spelling, equals, attached = word.partition("=")
        if not FLAG.fullmatch(spelling):
            targets.append(word)
            continue
        name, *inner = _long_name(spelling).split(".")
        flag = find_flag(plain_key(name), ask)
        values = [attached] if equals else _take_values(rest, 1 if inner else flag.most_values)
        if inner:
            _set_inside(dotted, [flag.option, *inner], values)
        elif flag.option == "middleware":
            options["middleware"] = options.get("middleware", []) + values
        else:
            options[flag.option] = _value(flag, values)
    return targets, options | dotted


def _long_name(spelling: str) -> str:
    name, dot, inner = spelling.lstrip("-").partition(".")
    if spelling.startswith("--"):
        return name + dot + inner
    if name not in _SHORT:
        raise ConfigError(f"unknown option '{spelling}'; use its long name")
    return _SHORT[name] + dot + inner


def _take_values(rest: list[str], most: int | None) -> list[str]:
    if most == 0 and rest and isinstance(typed(rest[-1]), bool):
        most = 1  # `--enforce-eager false`
    values: list[str] = []
    while rest and len(values) != most and not FLAG.fullmatch(rest[-1].partition("=")[0]):
        values.append(rest.pop())
    return values


def _value(flag: Flag, values: list[str]) -> Any:
    value = values[0] if len(values) == 1 else values or True
    return value if flag.turns_on else opposite(value)


def opposite(value: Any) -> Any:
    """A switch's other setting. Any other value stays, for vLLM's parser to refuse."""
    setting = typed(value) if isinstance(value, str) else value
    return not setting if isinstance(setting, bool) else value


def _set_inside(section: dict[str, Any], keys: list[str], values: list[str]) -> None:
    """`--option.key value` sets a key of a JSON option, and `--option.key+ a,b` adds to a list."""
    *parents, last = keys
    if not values:
        raise ConfigError(f"--{'.'.join(keys)} needs a value")
    value: Any
    try:
        value = values[0].split(",") if last.endswith("+") else json.loads(values[0])
    except ValueError:
        value = size(values[0]) or values[0]
    for key in reversed([*parents, last.removesuffix("+")]):
        value = {key: value}
    _add_to(section, value)


def _add_to(section: dict[str, Any], more: dict[str, Any]) -> None:
    """As in vLLM, a key that is given twice keeps the items of both lists, or of both objects."""
    for key, value in more.items():
        if isinstance(value, dict) and isinstance(section.get(key), dict):
            _add_to(section[key], value)
        elif isinstance(value, list) and isinstance(section.get(key), list):
            section[key] += value
        else:
            section[key] = value
