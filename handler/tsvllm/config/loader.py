"""Turns a YAML file or a model's name into a checked Config."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from tsvllm.config.document import Document, plain_key, read_document
from tsvllm.config.schema import (
    ENGINE,
    FORMAT_VERSION,
    OWN_KEYS,
    SECTIONS,
    Config,
    Limits,
    http_replacement,
)
from tsvllm.config.text import nearest, typed
from tsvllm.config.values import convert, free_form
from tsvllm.errors import ConfigError, KeyPath

# Engine options whose value is a name or a path, however much it looks like a number.
_TEXT_OPTIONS = {"model", "served_model_name", "tokenizer", "chat_template", "download_dir"}
_TEXT_OPTIONS |= {"revision", "code_revision", "tokenizer_revision"}
_LIST_OPTIONS = {"served_model_name", "allowed_media_domains", "lora_modules", "middleware"}
_COMMON_OPTIONS = _TEXT_OPTIONS | {"dtype", "max_model_len", "max_num_seqs", "enforce_eager"}
_COMMON_OPTIONS |= {"gpu_memory_utilization", "tensor_parallel_size", "max_num_batched_tokens"}


def load_target(
    target: str, options: Mapping[str, Any] | None = None, server: dict[str, Any] | None = None
) -> Config:
    """Loads a YAML file, a model folder or a hub id, with command-line `options` on top."""
    path = Path(target).expanduser()
    if path.suffix.lower() in (".yaml", ".yml") or (path.is_file() and path.suffix != ".gguf"):
        return load_config(path, options, server)
    values = {"handler": {"vllm_engine_config": {"model": target}}}
    return _load(Document(Path.cwd() / "-", values), options or {})


def load_config(
    path: Path, options: Mapping[str, Any] | None = None, server: dict[str, Any] | None = None
) -> Config:
    """Loads our YAML, or a `vllm serve --config` file.

    Only the latter may hold options of the HTTP server. They are moved into `server`, if given.
    """
    document = read_document(path)
    if document.values and not any(key in SECTIONS[()] for key in document.values):
        document = _from_vllm_file(document, server)
    return _load(document, options or {})


def _from_vllm_file(document: Document, server: dict[str, Any] | None) -> Document:
    if any(plain_key(key) in ("vllm_engine_config", "model_path") for key in document.values):
        return document  # ours after all, with `handler` left out
    if not any(plain_key(key) in _COMMON_OPTIONS for key in document.values):
        return document
    engine = {}
    for key, value in document.values.items():
        if server is not None and http_replacement(plain_key(key)):
            server[plain_key(key)] = value
        else:
            engine[key] = value
    lines = {(*ENGINE, *key): line for key, line in document.lines.items()}
    return Document(document.path, {"handler": {"vllm_engine_config": engine}}, lines)


def option_value(key: str, value: Any) -> Any:
    """One engine option's value in its one normal form."""
    if key in _LIST_OPTIONS and not isinstance(value, list):
        value = [value]
    if isinstance(value, list):
        return [_item_value(key, item) for item in value]
    return _item_value(key, value)


def _item_value(key: str, value: Any) -> Any:
    if not isinstance(value, str):
        return free_form(value)
    if key in _TEXT_OPTIONS:
        return str(value)
    if value.lstrip().startswith("{"):
        try:
            return json.loads(value)
        except ValueError:
            pass
    return typed(str(value))


def _merge(base: Any, top: Any) -> Any:
    if isinstance(base, dict) and isinstance(top, dict):
        return base | {key: _merge(base.get(key), value) for key, value in top.items()}
    return top


def home_of(key: str) -> str | None:
    """Where a key of ours or TorchServe's belongs, for a message about one at the wrong depth."""
    for at, known in SECTIONS.items():
        if key in known:
            return f"under '{'.'.join(at)}'" if at else "at the top level"
    return f"under '{'.'.join(ENGINE)}'" if key in _COMMON_OPTIONS else None


def _load(document: Document, options: Mapping[str, Any]) -> Config:
    config = Config(
        engine={},
        folder=document.path.absolute().parent,
        source=document.path if document.lines else None,
        lines=dict(document.lines),
    )
    try:
        _check_version(document.values.get("handler"))
        torchserve = _section(document.values, ())
        handler = _section(torchserve.pop("handler", {}), ("handler",))
        own = {key: value for key, value in handler.items() if key in OWN_KEYS}
        engine = _engine(handler, options, config.lines)
        config = replace(config, engine=engine, torchserve=torchserve, **own)
        _check_together(config)
    except ConfigError as error:
        raise config.error(error.problem, *error.key) from None
    if not engine.get("model"):
        problem = "no model: set handler.vllm_engine_config.model or handler.model_path"
        raise ConfigError(problem, ENGINE, str(config.source or ""))
    return config


def _check_version(handler: Any) -> None:
    """First of all, since a later format may have keys that this one would refuse."""
    if isinstance(handler, dict) and handler.get("format_version") is not None:
        key = ("handler", "format_version")
        if convert(handler["format_version"], int, key) != FORMAT_VERSION:
            raise ConfigError(f"this tsvllm reads format_version {FORMAT_VERSION} only", key)


def _section(values: Mapping[str, Any], at: KeyPath) -> dict[str, Any]:
    known = SECTIONS[at]
    result: dict[str, Any] = {}
    for spelling, value in values.items():
        key = plain_key(spelling)
        here = (*at, key)
        if key not in known:
            home = home_of(key)
            advice = f"It belongs {home}." if home else nearest(key, known)
            raise ConfigError(f"unknown key '{spelling}'. {advice}", here)
        if value is not None and known[key] is Limits:
            result[key] = Limits(**_section(convert(value, dict, here), here))
        elif value is not None:
            result[key] = convert(value, known[key], here)
    for key in result.keys() & {"deviceType", "parallelType"}:
        result[key] = result[key].lower()
    return result


def _engine(
    handler: Mapping[str, Any], options: Mapping[str, Any], lines: dict[KeyPath, int]
) -> dict[str, Any]:
    engine = {
        plain_key(key): option_value(plain_key(key), value)
        for key, value in handler.get("vllm_engine_config", {}).items()
        if value is not None
    }
    if "chat_template" in handler and "chat_template" in engine:
        raise ConfigError("'chat_template' is set twice", ("handler", "chat_template"))
    for ours, theirs in (("model_path", "model"), ("chat_template", "chat_template")):
        if ours in handler and not engine.get(theirs):
            engine[theirs] = handler[ours]
            lines[(*ENGINE, theirs)] = lines[("handler", ours)]
    for key, value in options.items():
        engine[key] = _merge(engine.get(key), option_value(key, value))
        lines.pop((*ENGINE, key), None)
    for key, value in engine.items():
        if problem := _problem_with(key, value):
            raise ConfigError(problem, (*ENGINE, key))
    return engine


def _problem_with(key: str, value: Any) -> str | None:
    if use := http_replacement(key):
        return f"'{key}' is an option of vLLM's HTTP server, which is not used. Use {use}."
    if key == "config":
        return "'config' cannot name another file; give that file as the target instead"
    if key not in _COMMON_OPTIONS and (home := home_of(key)):
        return f"'{key}' is not an option of vLLM. It belongs {home}."
    items = value if key in _LIST_OPTIONS else [value]
    if key in _TEXT_OPTIONS and not all(isinstance(item, str) for item in items):
        return f"'{key}' must be text, not {value!r}"
    return None


def _check_together(config: Config) -> None:
    if config.adapters and config.engine.get("enable_lora") is False:
        raise ConfigError("adapters need enable_lora", (*ENGINE, "enable_lora"))
    if config.torchserve.get("maxWorkers", config.workers) < config.workers:
        raise ConfigError("maxWorkers is below minWorkers", ("maxWorkers",))


def dump_config(config: Config) -> str:
    return yaml.dump(config.document(), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    """Quotes text that our loader, though not YAML, would take for a number."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = None if typed(text) is text and text.isprintable() else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)
