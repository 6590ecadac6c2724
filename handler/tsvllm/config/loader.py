"""Turns a YAML file or a model's name into a checked Config."""

import json
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import yaml

from tsvllm.config.document import Document, Scalar, plain_key, read_document
from tsvllm.config.schema import (
    ENGINE,
    FORMAT_VERSION,
    HANDLER_KEYS,
    TORCHSERVE_KEYS,
    Config,
    Limits,
    http_replacement,
)
from tsvllm.config.text import nearest, typed
from tsvllm.errors import ConfigError, KeyPath

LIMIT_KEYS: dict[str, type] = {f.name: type(f.default) for f in fields(Limits)}
_SECTIONS: dict[KeyPath, dict[str, type]] = {
    (): TORCHSERVE_KEYS | {"handler": dict},
    ("handler",): HANDLER_KEYS,
    ("handler", "limits"): LIMIT_KEYS,
}
_MAY_BE_ZERO = {"drain_timeout_s", "engine_retries", "hold_s"}
_KIND_NAMES = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    list: "a list",
    dict: "a section of keys",
}
# Engine options whose value is a name or a path, however much it looks like a number.
_TEXT_OPTIONS = {"model", "served_model_name", "tokenizer", "chat_template", "download_dir"}
_TEXT_OPTIONS |= {"revision", "code_revision", "tokenizer_revision"}
_LIST_OPTIONS = {"served_model_name", "allowed_media_domains", "lora_modules", "middleware"}
_COMMON_OPTIONS = _TEXT_OPTIONS | {"dtype", "max_model_len", "max_num_seqs", "enforce_eager"}
_COMMON_OPTIONS |= {"gpu_memory_utilization", "tensor_parallel_size", "max_num_batched_tokens"}
_MUST_BE_OFF = ("continuousBatching", "sequenceBatching", "useJobTicket", "torchrun")


def load_target(
    target: str, options: Mapping[str, Any] | None = None, server: dict[str, Any] | None = None
) -> Config:
    """Loads a YAML file, a model folder or a hub id, with command-line `options` on top."""
    path = Path(target).expanduser()
    if path.suffix.lower() in (".yaml", ".yml") or (path.is_file() and path.suffix != ".gguf"):
        return load_config(path, options, server)
    values = {"handler": {"vllm_engine_config": {"model": target}}}
    return _Loader(Document(Path.cwd() / "-", values)).load(options or {})


def load_config(
    path: Path, options: Mapping[str, Any] | None = None, server: dict[str, Any] | None = None
) -> Config:
    """Loads our YAML, or a `vllm serve --config` file.

    Only the latter may hold options of the HTTP server. They are moved into `server`, if given.
    """
    document = read_document(path)
    if document.values and not any(key in _SECTIONS[()] for key in document.values):
        document = _from_vllm_file(document, server)
    return _Loader(document).load(options or {})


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
        return _free_form(value)
    if key in _TEXT_OPTIONS:
        return str(value)
    if value.lstrip().startswith("{"):
        try:
            return json.loads(value)
        except ValueError:
            pass
    return typed(str(value))


def _free_form(value: Any) -> Any:
    """Nested values mean what YAML says: only here does quoting make a number text."""
    if isinstance(value, dict):
        return {key: _free_form(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_free_form(item) for item in value]
    if isinstance(value, Scalar):
        return str(value) if value.quoted else typed(str(value))
    return value


def _merge(base: Any, top: Any) -> Any:
    if isinstance(base, dict) and isinstance(top, dict):
        return base | {key: _merge(base.get(key), value) for key, value in top.items()}
    return top


def home_of(key: str) -> str | None:
    """Where a key of ours or TorchServe's belongs, for a message about one at the wrong depth."""
    for at, known in _SECTIONS.items():
        if key in known:
            return f"under '{'.'.join(at)}'" if at else "at the top level"
    return f"under '{'.'.join(ENGINE)}'" if key in _COMMON_OPTIONS else None


class _Loader:
    def __init__(self, document: Document) -> None:
        self.values = document.values
        self.config = Config(
            engine={},
            folder=document.path.absolute().parent,
            source=document.path if document.lines else None,
            lines=dict(document.lines),
        )
        self.error = self.config.error

    def load(self, options: Mapping[str, Any]) -> Config:
        self.check_version()
        torchserve = self.section(self.values, ())
        handler = self.section(torchserve.pop("handler", {}), ("handler",))
        limits = self.limits(handler.get("limits", {}))
        engine = self.engine(handler, options)
        adapters = {
            name: self.convert(path, str, ("handler", "adapters", plain_key(name)))
            for name, path in handler.get("adapters", {}).items()
        }
        if adapters and engine.get("enable_lora") is False:
            raise self.error("adapters need enable_lora", *ENGINE, "enable_lora")
        config = replace(
            self.config,
            engine=engine,
            torchserve=self.torchserve(torchserve),
            adapters=adapters,
            limits=limits,
            access_log=handler.get("access_log", False),
            fast_path=handler.get("fast_path", True),
            standby=handler.get("standby", False),
            on_demand=handler.get("on_demand", False),
            keep_alive_s=handler.get("keep_alive_s", Config.keep_alive_s),
            entry=handler.get("entry"),
            extra_files=tuple(
                self.convert(path, str, ("handler", "extra_files"))
                for path in handler.get("extra_files", ())
            ),
            custom=_free_form(handler.get("custom", {})),
        )
        return config

    def check_version(self) -> None:
        """First of all, since a later format may have keys that this one would refuse."""
        handler = self.values.get("handler")
        if isinstance(handler, dict) and handler.get("format_version") is not None:
            key = ("handler", "format_version")
            if self.convert(handler["format_version"], int, key) != FORMAT_VERSION:
                raise self.error(f"this tsvllm reads format_version {FORMAT_VERSION} only", *key)

    def section(self, values: Mapping[str, Any], at: KeyPath) -> dict[str, Any]:
        known = _SECTIONS[at]
        result = {}
        for spelling, value in values.items():
            key = plain_key(spelling)
            if key not in known:
                home = home_of(key)
                advice = f"It belongs {home}." if home else nearest(key, known)
                raise self.error(f"unknown key '{spelling}'. {advice}", *at, key)
            if value is not None:
                result[key] = self.convert(value, known[key], (*at, key))
        return result

    def convert(self, value: Any, kind: type, key: KeyPath) -> Any:
        result = value
        if kind is list and not isinstance(value, (list, dict)):
            result = [value]
        elif isinstance(value, str):
            result = str(value) if kind is str else typed(str(value))
        if kind is float and type(result) is int:
            result = float(result)
        elif kind is int and type(result) is float and result.is_integer():
            result = int(result)
        if type(result) is not kind:
            raise self.error(f"'{key[-1]}' must be {_KIND_NAMES[kind]}, not {value!r}", *key)
        return result

    def limits(self, values: Mapping[str, Any]) -> Limits:
        limits = self.section(values, ("handler", "limits"))
        for key, value in limits.items():
            if value < 0 or (value == 0 and key not in _MAY_BE_ZERO):
                raise self.error(f"'{key}' must be above 0, not {value}", "handler", "limits", key)
        return Limits(**limits)

    def engine(self, handler: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
        engine = {
            plain_key(key): option_value(plain_key(key), value)
            for key, value in handler.get("vllm_engine_config", {}).items()
            if value is not None
        }
        if "chat_template" in handler and "chat_template" in engine:
            raise self.error("'chat_template' is set twice", "handler", "chat_template")
        for ours, theirs in (("model_path", "model"), ("chat_template", "chat_template")):
            if ours in handler and not engine.get(theirs):
                engine[theirs] = handler[ours]
                self.config.lines[(*ENGINE, theirs)] = self.config.lines[("handler", ours)]
        for key, value in options.items():
            engine[key] = _merge(engine.get(key), option_value(key, value))
            self.config.lines.pop((*ENGINE, key), None)
        for key, value in engine.items():
            self.check_option(key, value)
        if not engine.get("model"):
            problem = "no model: set handler.vllm_engine_config.model or handler.model_path"
            raise ConfigError(problem, ENGINE, str(self.config.source or ""))
        return engine

    def check_option(self, key: str, value: Any) -> None:
        if use := http_replacement(key):
            problem = f"'{key}' is an option of vLLM's HTTP server, which is not used. Use {use}."
        elif key == "config":
            problem = "'config' cannot name another file; give that file as the target instead"
        elif key not in _COMMON_OPTIONS and (home := home_of(key)):
            problem = f"'{key}' is not an option of vLLM. It belongs {home}."
        elif key in _TEXT_OPTIONS and not all(
            isinstance(item, str) for item in (value if key in _LIST_OPTIONS else [value])
        ):
            problem = f"'{key}' must be text, not {value!r}"
        else:
            return
        raise self.error(problem, *ENGINE, key)

    def torchserve(self, values: dict[str, Any]) -> dict[str, Any]:
        if values.get("asyncCommunication") is False:
            problem = "asyncCommunication must be true: without it, one request runs at a time"
            raise self.error(problem, "asyncCommunication")
        if values.get("batchSize", 1) != 1:
            problem = "batchSize must be 1: vLLM does the batching, and a batch kills the worker"
            raise self.error(problem, "batchSize")
        for key in _MUST_BE_OFF:
            if values.get(key):
                raise self.error(f"remove {key}: vLLM schedules requests and processes itself", key)
        for key, value in values.items():
            least = 1 if key in ("minWorkers", "maxWorkers", "startupTimeout") else 0
            if type(value) is int and not least <= value < 2**31:
                raise self.error(f"'{key}' must be from {least} to {2**31 - 1}, not {value}", key)
        if values.get("maxWorkers", 2**31) < values.get("minWorkers", 1):
            raise self.error("maxWorkers is below minWorkers", "maxWorkers")
        for key, allowed in (("parallelType", ("custom",)), ("deviceType", ("cpu", "gpu"))):
            if key in values:
                values[key] = values[key].lower()
                if values[key] not in allowed:
                    raise self.error(f"{key} must be {' or '.join(allowed)}, or left out", key)
        if "deviceIds" in values:
            values["deviceIds"] = [
                self.convert(item, int, ("deviceIds",)) for item in values["deviceIds"]
            ]
        return values


def dump_config(config: Config) -> str:
    return yaml.dump(config.document(), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    """Quotes text that our loader, though not YAML, would take for a number."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = None if typed(text) is text and text.isprintable() else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)
