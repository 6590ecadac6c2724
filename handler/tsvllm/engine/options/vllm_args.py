"""Hands a config's engine options to vLLM's own parser. Calling into here imports vLLM."""

import argparse
import importlib
import io
import json
import os
from contextlib import redirect_stdout, suppress
from functools import cache
from typing import Any, NoReturn

from tsvllm.config.options import Flag
from tsvllm.config.schema import ENGINE, Config
from tsvllm.config.shape import read_shape
from tsvllm.config.text import nearest, size
from tsvllm.engine.options.releases import TESTED, installed_vllm
from tsvllm.errors import ConfigError, TsvllmError
from tsvllm.system import machine
from tsvllm.system.machine import GIB

_CPU_KV_CACHE_BYTES = 2 * GIB
# vLLM reads an empty list as "any domain", so the closed default is a name that cannot exist.
NO_MEDIA_DOMAIN = "none.invalid"
# Where a name has lived in the releases of vLLM that we know, newest first.
_HOMES = (
    "vllm.entrypoints.common.cli_args",
    "vllm.entrypoints.common.startup",
    "vllm.entrypoints.launchers.cli_args",
    "vllm.entrypoints.launchers.launcher",
    "vllm.entrypoints.serve.utils.api_utils",
    "vllm.logger",
)


def vllm_function(name: str) -> Any:
    """One of vLLM's start-up functions, or None if this release has none of that name."""
    for home in _HOMES:
        try:
            module = importlib.import_module(home)
        except ModuleNotFoundError as error:
            if not home.startswith(error.name or "?"):
                raise
            continue
        if hasattr(module, name):
            return getattr(module, name)
    return None


def _reject(message: str) -> NoReturn:
    raise ValueError(message)


@cache
def _parser() -> argparse.ArgumentParser:
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    try:
        from vllm.utils.argparse_utils import FlexibleArgumentParser
    except ImportError as error:
        raise TsvllmError(f"vLLM did not import: {error}") from error
    make_arg_parser = vllm_function("make_arg_parser")
    if make_arg_parser is None:
        raise TsvllmError(
            f"vLLM {installed_vllm()} has no parser of options that we know; {TESTED} do"
        )
    parser: argparse.ArgumentParser = make_arg_parser(FlexibleArgumentParser())
    parser.error = _reject  # type: ignore[method-assign]
    return parser


def _actions() -> dict[str, argparse.Action]:
    return {
        flag[2:].replace("-", "_"): action
        for flag, action in _parser()._option_string_actions.items()
        if flag.startswith("--") and flag != "--help"
    }


def help_text(topic: str) -> str:
    """What `vllm serve --help=TOPIC` prints. The CPU build's own `vllm` command fails."""
    parser = _parser()
    parser.prog = "tsvllm serve"
    with redirect_stdout(io.StringIO()) as text, suppress(SystemExit):
        parser.parse_args([f"--help={topic}"])
    return text.getvalue()


def option_names() -> set[str]:
    return set(_actions())


def flags() -> dict[str, Flag]:
    found = {}
    for name, action in _actions().items():
        if action.nargs != 0:
            most = None if action.nargs in ("+", "*") else 1
            found[name] = Flag(action.dest if action.dest in _actions() else name, most)
        elif _actions().get(action.dest) is action:
            same = _effect(action, _flag(name)) == _effect(action, _flag(action.dest))
            found[name] = Flag(action.dest, 0, same)
        else:
            found[name] = Flag(name, 0)
    return found


def argument_name(option: str) -> str:
    """The parsed argument that an option sets. A switch and its opposite set the same one."""
    return _actions()[option].dest


def cpu_defaults(config: Config) -> dict[str, Any]:
    """Our defaults for a CPU engine: no compilation, and a small KV cache.

    Compiling needs a C++ compiler and takes minutes, and vLLM's cache would take 92% of the RAM.
    """
    engine = config.engine
    options: dict[str, Any] = {}
    if not {"compilation_config", "optimization_level"} & engine.keys():
        options["enforce_eager"] = True
    if space := size(os.environ.get("VLLM_CPU_KVCACHE_SPACE")):
        return options | {"kv_cache_memory_bytes": space * GIB}
    if {"gpu_memory_utilization", "kv_cache_memory_bytes"} & engine.keys():
        return options
    shape = read_shape(config)
    length = size(engine.get("max_model_len"))
    bytes_per_value = 4 if engine.get("dtype") in ("float", "float32") else 2
    # vLLM starts only if one request of full length fits, in whole blocks and with one block left
    # over.
    tokens = (length or shape.get("length")) + 1024
    cache = max(_CPU_KV_CACHE_BYTES, tokens * shape.kv_values_per_token * bytes_per_value)
    if not length and cache > (most := max(_CPU_KV_CACHE_BYTES, machine.cpu().total_bytes // 2)):
        cache, options["max_model_len"] = most, -1  # vLLM then takes the longest that fits
    return options | {"kv_cache_memory_bytes": cache}


def effective_options(config: Config) -> dict[str, Any]:
    """The config's options with paths resolved, over the defaults in which we differ from vLLM."""
    _parser()
    from vllm.platforms import current_platform

    config = config.with_full_paths()
    options: dict[str, Any] = {
        "enable_prompt_tokens_details": True,
        "allowed_media_domains": [NO_MEDIA_DOMAIN],
    }
    if current_platform.is_cpu():
        options |= cpu_defaults(config)
    options |= {key: value for key, value in config.engine.items() if value != []}
    options["served_model_name"] = [*config.served_names, *config.presets]
    if options["allowed_media_domains"] == ["*"]:
        del options["allowed_media_domains"]
    if str(options.get("reasoning_parser")).lower() == "none":  # our word; vLLM has none for it
        options.pop("reasoning_parser", None)
    if config.adapters:
        options["enable_lora"] = True
        options["lora_modules"] = options.get("lora_modules", []) + [
            {"name": name, "path": path} for name, path in config.adapters.items()
        ]
    return options


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def _words(key: str, value: Any, action: argparse.Action) -> list[str]:
    flag = _flag(key)
    if action.nargs == 0:
        if value not in (True, False):
            raise ValueError(f"expected true or false, not {value!r}")
        return [flag] if value else _opposite(flag, action)
    if isinstance(value, bool):
        if action.nargs == "?" and value:
            return [flag]
        if (word := "on" if value else "off") not in (action.choices or ()):
            raise ValueError("expected a value, not true or false")
        value = word
    if not isinstance(value, list):
        return [f"{flag}={_text(value)}"]
    if action.nargs in ("+", "*"):
        return [flag, *map(_text, value)]
    if isinstance(action, argparse._AppendAction):
        return [f"{flag}={_text(item)}" for item in value]
    return [f"{flag}={_text(value)}"]


def _effect(action: argparse.Action, flag: str) -> object:
    """What a switch sets. A vendor's may keep it under any name, or inside another option."""
    result = argparse.Namespace()
    action(_parser(), result, [], flag)
    return vars(result)


def _opposite(flag: str, action: argparse.Action) -> list[str]:
    """What undoes a switch. Releases and vendors spell that differently, so each is tried."""
    effect = _effect(action, flag)
    spellings = [f for f, each in _parser()._option_string_actions.items() if each is action]
    opposites = [each for each in spellings if _effect(action, each) != effect]
    if not opposites and effect == {action.dest: action.default}:
        raise ValueError("it cannot be turned off")
    return opposites[:1]


def _text(value: Any) -> str:
    return json.dumps(value) if isinstance(value, (dict, list)) else str(value)


def command_line(config: Config) -> list[str]:
    """The arguments that give `vllm serve` this config's engine. Raises ConfigError."""
    actions = _actions()
    words = []
    for key, value in effective_options(config).items():
        if key not in actions:
            raise config.error(
                f"unknown vLLM option '{key}'. {nearest(key, actions)}", *ENGINE, key
            )
        try:
            option = _words(key, value, actions[key])
            _parser().parse_args(option)
        except (ValueError, TypeError) as error:
            reason = " ".join(str(error).split()).split(": ", str(error).startswith("argument"))[-1]
            raise config.error(f"bad value for '{key}': {reason[:600]}", *ENGINE, key) from None
        words += option
    return words


def parse(config: Config) -> argparse.Namespace:
    """What `vllm serve` would parse from this config, checked as it checks it."""
    args = _parser().parse_args(command_line(config))
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager

    try:
        vllm_function("validate_parsed_serve_args")(args)
        if args.tool_parser_plugin:
            ToolParserManager.import_tool_parser(args.tool_parser_plugin)
        if args.reasoning_parser_plugin:
            ReasoningParserManager.import_reasoning_parser(args.reasoning_parser_plugin)
        vllm_function("validate_api_server_args")(args)
    except (KeyError, TypeError, ValueError) as error:
        raise ConfigError(str(error.args[0]).removeprefix("Error: "), ENGINE) from None
    return args
