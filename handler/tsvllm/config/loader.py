"""Turns a YAML file or a model's name into a checked Config."""

import json
from collections.abc import Mapping
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

from tsvllm.config import secrets, treatments
from tsvllm.config.document import Document, plain_key, read_document
from tsvllm.config.options import ALIASES, AskVllm, find_flag, known_options, opposite
from tsvllm.config.schema import (
    ENGINE,
    FORMAT_VERSION,
    OWN_KEYS,
    REMOTE,
    SECTIONS,
    SUBSECTIONS,
    Config,
    Remote,
)
from tsvllm.config.text import nearest, typed
from tsvllm.config.values import check_version, convert, free_form
from tsvllm.errors import ConfigError, KeyPath

Options = Mapping[str, Any]


def is_config_file(target: str) -> bool:
    path = Path(target).expanduser()
    return path.suffix.lower() in (".yaml", ".yml") or (path.is_file() and path.suffix != ".gguf")


def is_vllm_file(document: Document) -> bool:
    """Whether this is a file for `vllm serve --config`, and not one of ours."""
    ours = {*SECTIONS[()], "vllm_engine_config", "model_path"}
    others = set(map(plain_key, document.values)) - known_options().keys()
    return not any(get_close_matches(key, ours, cutoff=0.8) for key in others)


def holds_server(document: Document) -> bool:
    """Whether this file is about a whole server, and not about one model."""
    keys = set(map(plain_key, document.values))
    return bool(keys & {"models", "server"}) and not keys & {"handler", "model"}


def load_target(
    target: str,
    options: Options | None = None,
    server: dict[str, Any] | None = None,
    ask: AskVllm | None = None,
    folder: Path | None = None,
) -> Config:
    """Loads a YAML file, a model folder or a hub id, with command-line `options` on top.

    `folder` stands in for the current folder.
    """
    path = (folder or Path()) / Path(target).expanduser()
    if is_config_file(str(path)):
        document = read_document(path)
    else:
        values = {"handler": {"vllm_engine_config": {"model": target}}}
        document = Document((folder or Path.cwd()) / "-", values)
    return check_routes(load_document(document, options, server, ask, folder))


def require_engine(config: Config) -> Config:
    """For a command that runs the model's engine in some other way than `serve` does."""
    if config.remote:
        raise config.error("this command needs an engine, and a remote model has none", *REMOTE)
    return config


def check_routes(config: Config) -> Config:
    """Refuses options that need routes which we lack. A stored package with one still loads."""
    for key, routes in treatments.NEEDS_ROUTES.items():
        if config.engine.get(key):
            problem = f"'{key}' works through vLLM's {routes}, which tsvllm does not serve"
            raise config.error(f"{problem}. Use `vllm serve` for it.", *ENGINE, key)
    return config


def load_config(
    path: Path,
    options: Options | None = None,
    server: dict[str, Any] | None = None,
    ask: AskVllm | None = None,
) -> Config:
    """Loads our YAML, or a `vllm serve --config` file.

    Options of the HTTP server, which ours may not hold, are moved into `server` if it is given.
    """
    return load_document(read_document(path), options, server, ask)


def load_document(
    document: Document,
    options: Options | None = None,
    server: dict[str, Any] | None = None,
    ask: AskVllm | None = None,
    folder: Path | None = None,
) -> Config:
    path, options = document.path, dict(options or {})
    if holds_server(document):
        problem = f"{path} describes a whole server, so `serve` and `check` take it alone"
        raise ConfigError(f"{problem}. Name one model's config here.")
    if not is_vllm_file(document):
        return _load(document, _without_server(options, server))
    from_file, lines = _vllm_options(document, ask)
    if "middleware" in options and "middleware" in from_file:
        options["middleware"] = _listed(from_file["middleware"]) + options["middleware"]
    # As in vLLM, a flag replaces the file's value whole, and paths count from the current folder.
    lines = {key: line for key, line in lines.items() if key[-1] not in options}
    engine = _without_server(from_file | options, server)
    if () in document.lines:
        lines[()] = document.lines[()]
    document = Document(path, {"handler": {"vllm_engine_config": engine}}, lines)
    return replace(_load(document, {}), folder=folder or Path.cwd(), source=path)


def with_options(config: Config, options: Options) -> Config:
    """A config that is loaded already, with `options` on top as a command line would put them."""
    if not options:
        return config
    loaded = _load(Document(config.folder / "-", config.document()), options)
    lines = {
        at: line for at, line in config.lines.items() if at[:2] != ENGINE or at[-1] not in options
    }
    notes = tuple(dict.fromkeys(config.notes + loaded.notes))
    return replace(loaded, source=config.source, lines=lines, notes=notes)


def _vllm_options(
    document: Document, ask: AskVllm | None
) -> tuple[dict[str, Any], dict[KeyPath, int]]:
    options, lines = {}, {}
    for spelling, value in document.values.items():
        line = document.lines.get((plain_key(spelling),), 1)
        try:
            flag = find_flag(plain_key(spelling), None if plain_key(spelling) in OWN_KEYS else ask)
        except ConfigError as error:
            raise ConfigError(error.problem, where=f"{document.path}:{line}") from None
        options[flag.option] = value if flag.turns_on else opposite(value)
        lines[(*ENGINE, flag.option)] = line
    return options, lines


def _without_server(options: Options, server: dict[str, Any] | None) -> Options:
    if server is None:
        return options
    server |= {key: value for key, value in options.items() if key in treatments.SERVER}
    return {key: value for key, value in options.items() if key not in treatments.SERVER}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_text(key: str) -> bool:
    """Whether an option's value is text, however much it looks like a number."""
    return known_options().get(key) in ("texts", "text_lists")


def _is_list(key: str) -> bool:
    return known_options().get(key) in ("lists", "text_lists") or key == "middleware"


def option_value(key: str, value: Any) -> Any:
    """An option's value, typed alike whether it came from a flag, from JSON or from YAML."""
    if key == "device_ids":  # vLLM takes these as one word
        return ",".join(map(str, _listed(value)))
    if _is_list(key) or isinstance(value, list):
        return [_item_value(key, item) for item in _listed(value)]
    return _item_value(key, value)


def _item_value(key: str, value: Any) -> Any:
    if not isinstance(value, str):
        return free_form(value)
    if _is_text(key):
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


def _home_of(key: str) -> str | None:
    """Where a key of ours or TorchServe's belongs, for a message about one at the wrong depth."""
    for at, known in SECTIONS.items():
        if key in known and at != REMOTE:  # vLLM has a `model` too, which is far more often meant
            return f"under '{'.'.join(at)}'" if at else "at the top level"
    return f"under '{'.'.join(ENGINE)}'" if key in known_options() else None


def _load(document: Document, options: Mapping[str, Any]) -> Config:
    lines = dict(document.lines)
    config = Config(
        engine={},
        folder=document.path.absolute().parent,
        source=document.path if document.lines else None,
        lines=lines,
    )
    try:
        check_version(document.values.get("handler"), FORMAT_VERSION, "handler")
        torchserve = _section(document.values, ())
        handler = _section(torchserve.pop("handler", {}), ("handler",))
        own = {key: value for key, value in handler.items() if key in OWN_KEYS}
        engine = _engine(handler, options, lines)
        config = replace(config, engine=engine, torchserve=torchserve, **own)
        if config.remote:
            _check_remote(config.remote, _engine(handler, {}, lines) | own)
        if config.remote or engine.get("model"):
            _check_together(config)
            return secrets.fill_in(_translate(config))
    except ConfigError as error:
        raise config.error(error.problem, *error.key) from None
    problem = "no model: set handler.vllm_engine_config.model, or `model` in a file of vLLM's"
    line = f":{lines[()]}" if () in lines else ""  # for a config inside a server's file
    raise ConfigError(problem, ENGINE, f"{document.path}{line}")


def _section(values: Mapping[str, Any], at: KeyPath) -> dict[str, Any]:
    known = SECTIONS[at]
    result: dict[str, Any] = {}
    for spelling, value in values.items():
        key = plain_key(spelling)
        here = (*at, key)
        if key not in known:
            home = at != REMOTE and _home_of(key)
            advice = f"It belongs {home}." if home else nearest(key, known)
            raise ConfigError(f"unknown key '{spelling}'. {advice}", here)
        if value is not None and key in SUBSECTIONS:
            result[key] = SUBSECTIONS[key](**_section(convert(value, dict, here), here))
        elif value is not None:
            result[key] = convert(value, known[key], here)
    for key in result.keys() & {"deviceType", "parallelType"}:
        result[key] = result[key].lower()
    return result


def _engine(
    handler: Mapping[str, Any], options: Mapping[str, Any], lines: dict[KeyPath, int]
) -> dict[str, Any]:
    engine = {
        key: option_value(key, value)
        for spelling, value in handler.get("vllm_engine_config", {}).items()
        if value is not None and (key := ALIASES.get(plain_key(spelling), plain_key(spelling)))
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
    if use := treatments.SERVER.get(key):
        return f"'{key}' is a setting of the server, not of one model. Use {use}."
    if key in treatments.REFUSED and value:
        return f"'{key}' is not supported: {treatments.REFUSED[key]}"
    if key == "api_server_count" and value == 0:
        return f"'{key}: 0' is not supported: {treatments.REFUSED['headless']}"
    if key == "config":
        return "'config' cannot name another file; pass that file with --config instead"
    if key not in known_options() and (home := _home_of(key)):
        return f"'{key}' is not an option of vLLM. It belongs {home}."
    items = value if _is_list(key) else [value]
    if _is_text(key) and any(isinstance(item, (bool, list, dict)) for item in items):
        return f"'{key}' must be text, not {value!r}"
    return None


def _translate(config: Config) -> Config:
    """Takes out the options that vLLM's own server would have acted on."""
    engine = config.engine
    config = replace(config, notes=tuple(treatments.notes_on(engine)))
    # If a file has both `shutdown_timeout` and our key for it, ours wins. The flag
    # --shutdown-timeout has no line in the file, so it wins over both.
    timeout = (*ENGINE, "shutdown_timeout")
    has_both = {timeout, ("handler", "limits", "drain_timeout_s")} <= config.lines.keys()
    if "shutdown_timeout" in engine and not has_both:
        hint = SECTIONS["handler", "limits"]["drain_timeout_s"]
        seconds = convert(engine["shutdown_timeout"], hint, timeout)
        config = replace(config, limits=replace(config.limits, drain_timeout_s=seconds))
    if (key := "disable_uvicorn_access_log") in engine:
        config = replace(config, access_log=not convert(engine[key], bool, (*ENGINE, key)))
    taken = {*treatments.TRANSLATED, *treatments.UNUSED, *treatments.REFUSED}
    if config.remote:  # a command line or a server's file gives its options to every model
        taken = engine.keys() - {"served_model_name"}
    return replace(config, engine={k: v for k, v in engine.items() if k not in taken})


def _check_remote(remote: Remote, given: Mapping[str, Any]) -> None:
    if not (remote.name and remote.url):
        raise ConfigError("'remote' needs a 'name' and a 'url'", REMOTE)
    usable = OWN_KEYS.keys() - {"adapters", "standby", "drafts"} | {"served_model_name"}
    if key := next((key for key in given if given[key] and key not in usable), None):
        raise ConfigError(f"a remote model has no engine, so it cannot have '{key}'", REMOTE)


def _check_together(config: Config) -> None:
    if config.adapters and config.engine.get("enable_lora") is False:
        raise ConfigError("adapters need enable_lora", (*ENGINE, "enable_lora"))
    for name in config.presets.keys() & {*config.served_names, *config.adapters}:
        raise ConfigError(f"the preset '{name}' needs a name of its own", ("handler", "presets"))
    for name in {*config.fallbacks} & {*config.names}:
        raise ConfigError(f"the fallback '{name}' is this model itself", ("handler", "fallbacks"))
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
