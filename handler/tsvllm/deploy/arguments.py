"""Turns the command line, and a `vllm serve --config` file, into configs and a Listen."""

import argparse
import json
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from tsvllm import keys
from tsvllm.config import Config, load_target
from tsvllm.config.options import parse_options
from tsvllm.config.schema import http_replacement
from tsvllm.config.text import typed
from tsvllm.config.vllm_args import PATH_OPTIONS
from tsvllm.deploy.listen import Listen
from tsvllm.errors import ConfigError

# There is no uvicorn here, so what these ask for is so already.
_NO_EFFECT = ("disable_uvicorn_access_log", "uvicorn_log_level")


def load(args: argparse.Namespace, target: str, server: dict[str, Any] | None = None) -> Config:
    """One target with the command line's options on top. Their paths count from here."""
    options = {k: v for k, v in parse_options(args.vllm_options).items() if k not in _NO_EFFECT}
    for key in PATH_OPTIONS:
        if isinstance(options.get(key), str) and (path := Config({}).find(options[key])):
            options[key] = str(path)
    config = load_target(target, options, server)
    extra_files = (
        str(Path(p).absolute()) for listed in args.extra_files for p in listed.split(",")
    )
    entry = str(Path(args.handler).absolute()) if args.handler else config.entry
    return replace(config, entry=entry, extra_files=(*config.extra_files, *extra_files))


def api_keys(args: argparse.Namespace) -> list[str]:
    return args.api_key or keys.listed(keys.KEYS_VARIABLE)


def listen(args: argparse.Namespace, from_file: dict[str, Any]) -> Listen:
    known = {field.name: field.default for field in fields(Listen)}
    for key in from_file.keys() - known.keys() - set(_NO_EFFECT):
        raise ConfigError(f"'{key}' is for vLLM's own HTTP server. Use {http_replacement(key)}.")
    given = {key: value for key, value in vars(args).items() if value is not None}
    values = {"api_key": api_keys(args) or None} | from_file | given
    return Listen(
        **{
            key: _convert(key, values[key], default)
            for key, default in known.items()
            if values.get(key) is not None
        }
    )


def _convert(key: str, value: Any, default: object) -> Any:
    if isinstance(default, tuple):
        items = value if isinstance(value, list) else [value]
        if key != "api_key" and len(items) == 1 and str(items[0]).startswith("["):
            try:  # as `vllm serve` takes them
                items = json.loads(items[0])
            except ValueError:
                raise ConfigError(f"'{key}' is not a JSON list: {items[0]}") from None
        return tuple(map(str, items))
    if key.endswith("port") or isinstance(default, bool):
        kind = bool if isinstance(default, bool) else int
        if type(result := typed(str(value))) is not kind:
            raise ConfigError(f"'{key}' cannot be {value!r}")
        return result
    if key.startswith("ssl_"):
        return str(Path(str(value)).expanduser())
    return "0.0.0.0" if value in ("::", "") else str(value)
