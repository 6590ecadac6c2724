"""One YAML for a whole server: the flags of `serve`, and its models."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

from tsvllm.config.document import Document, plain_key, read_document
from tsvllm.config.loader import (
    Options,
    check_routes,
    holds_server,
    is_config_file,
    load_document,
    load_target,
    option_value,
    with_options,
)
from tsvllm.config.options import AskVllm, Flag, find_flag, opposite
from tsvllm.config.schema import ENGINE, Config
from tsvllm.config.text import nearest
from tsvllm.config.values import Rule, check_version, convert
from tsvllm.errors import ConfigError, KeyPath

FORMAT_VERSION = 1
_KEYS = ("format_version", "server", "models")
_Count = Annotated[int, Rule(lambda count: 0 < count < 2**31, "'{key}' cannot be {value}")]
_Port = Annotated[int, Rule(lambda port: 0 < port < 2**16, "'{key}' must be from 1 to 65535")]
_FILES = ("uds", "keys", "ssl_certfile", "ssl_keyfile", "ssl_ca_certs", "state_dir", "handler")
# The flags that `serve` acts on itself. Any other is an option of vLLM, for every model.
FLAGS: dict[str, Any] = {
    **dict.fromkeys(_FILES, Annotated[str, Rule(bool, "'{key}' names no file")]),
    **dict.fromkeys(("host", "root_path", "ssl_ciphers", "ray"), str),
    **dict.fromkeys(("port", "grpc_port"), _Port),
    **dict.fromkeys(("max_loaded", "max_connections", "h11_max_header_count"), _Count),
    "h11_max_incomplete_event_size": _Count,
    "ssl_cert_reqs": int,
    "batch_quota_gb": Annotated[float, Rule(lambda size: size >= 0, "'{key}' cannot be {value}")],
    **dict.fromkeys(("on_demand", "access_log", "verbose", "allow_no_key"), bool),
    **dict.fromkeys(("enable_ssl_refresh", "allow_credentials"), bool),
    **dict.fromkeys(("allowed_origins", "allowed_methods", "allowed_headers"), list[str]),
    **dict.fromkeys(("api_key", "extra_files", "allowed_hosts"), list[str]),
}


@dataclass
class ServerFile:
    path: Path
    # Those of FLAGS that the file sets, with full paths.
    server: dict[str, Any] = field(default_factory=dict)
    # One for each entry of `models`, with the server's settings applied.
    configs: list[Config] = field(default_factory=list)
    # The file itself, and the configs that it names.
    watched: list[Path] = field(default_factory=list)
    # vLLM's options for every model.
    options: dict[str, Any] = field(default_factory=dict)
    lines: dict[KeyPath, int] = field(default_factory=dict)

    def apply(self, config: Config) -> Config:
        """The config as this server runs it. Applying it twice changes nothing more."""
        config = with_options(config, self.options)
        set_here = (name for name in self.options if ("server", name) in self.lines)
        lines = {(*ENGINE, name): f"{self.path}:{self.lines['server', name]}" for name in set_here}
        return replace(
            config,
            lines={**config.lines, **lines},
            on_demand=config.on_demand or self.server.get("on_demand", False),
            access_log=config.access_log or self.server.get("access_log", False),
            entry=self.server.get("handler", config.entry),
            extra_files=tuple(
                dict.fromkeys((*config.extra_files, *self.server.get("extra_files", ())))
            ),
        )

    @contextmanager
    def at(self, *key: str) -> Iterator[None]:
        """Adds this file and a line under `key` to any error that names no file yet."""
        try:
            yield
        except ConfigError as error:
            if str(error) != error.problem:
                raise
            line = self.lines.get((*key, *error.key[-1:])) or self.lines.get(key, 1)
            raise ConfigError(error.problem, error.key, f"{self.path}:{line}") from None


def is_server_file(target: str) -> bool:
    return is_config_file(target) and holds_server(read_document(Path(target).expanduser()))


def read_server_file(
    path: Path, options: Options | None = None, ask: AskVllm | None = None
) -> ServerFile:
    """Reads the file and the configs that it names, with command-line `options` on top."""
    return load_server(read_document(path.expanduser().absolute()), options, ask)


def load_server(
    document: Document, options: Options | None = None, ask: AskVllm | None = None
) -> ServerFile:
    file = ServerFile(document.path, watched=[document.path], lines=document.lines)
    values = {plain_key(key): value for key, value in document.values.items()}
    _check_keys(file, values)
    with file.at("server"):
        _read_flags(file, convert(values.get("server") or {}, dict, ("server",)), ask)
        # Tried on a made-up model, so that a wrong option is reported at its own line.
        check_routes(with_options(Config({"model": "any"}), file.options))
    for name, value in (options or {}).items():
        (file.server if name in FLAGS else file.options)[name] = value
        file.lines.pop(("server", name), None)
    with file.at("models"):
        entries = values["models"] or []
        if not isinstance(entries, list):
            raise ConfigError("'models' must be a list, with '- ' before each model")
    for index, entry in enumerate(entries):
        with file.at("models", str(index)):
            file.configs.append(check_routes(file.apply(load_entry(file, index, entry, ask))))
    return file


def _check_keys(file: ServerFile, values: dict[str, Any]) -> None:
    with file.at():
        check_version(values, FORMAT_VERSION)
        for key in values:
            if key not in _KEYS:
                advice = "It belongs under 'server'." if key in FLAGS else nearest(key, _KEYS)
                raise ConfigError(f"unknown key '{key}'. {advice}", (key,))
        # A file that an editor has half written must not remove every model.
        if "models" not in values:
            raise ConfigError("a server's file needs 'models'; write `models: []` for none")


def _read_flags(file: ServerFile, section: dict[str, Any], ask: AskVllm | None) -> None:
    def every_flag() -> dict[str, Flag]:
        return {**(ask() if ask else {}), **{name: Flag(name, 1) for name in FLAGS}}

    folder = file.path.parent
    for spelling, value in section.items():
        name = plain_key(spelling)
        with file.at("server", name):
            flag = Flag(name, 1) if name in FLAGS else find_flag(name, ask and every_flag)
            name, value = flag.option, value if flag.turns_on else opposite(value)  # noqa: PLW2901
            if name in ("model", "config"):
                raise ConfigError(f"'{name}' cannot be set for every model; list it under 'models'")
            if value is None and name in ("keys", "api_key"):
                raise ConfigError(f"'{name}' has no value, which would leave the server open")
            if value is not None and name in FLAGS:
                file.server[name] = flag_value(folder, name, value)
            elif value is not None:
                file.options[name] = option_value(name, value)
    file.options = Config(file.options, folder=folder).with_full_paths().engine


def flag_value(folder: Path, name: str, value: Any) -> Any:
    """A flag's value in its own type, with any path in it counted from `folder`."""
    value = convert(value, FLAGS[name], (name,))
    if name == "extra_files":
        return [str(folder / Path(p).expanduser()) for listed in value for p in listed.split(",")]
    return str(folder / Path(value).expanduser()) if name in _FILES else value


def load_entry(file: ServerFile, index: int, entry: Any, ask: AskVllm | None = None) -> Config:
    """One entry of `models`, without the server's settings."""
    at, folder = ("models", str(index)), file.path.parent
    if isinstance(entry, dict):
        lines = {key[2:]: line for key, line in file.lines.items() if key[:2] == at}
        return load_document(Document(file.path, entry, lines), None, None, ask, folder)
    if not isinstance(entry, str) or not entry.strip():
        raise ConfigError("a model is a YAML file, a folder, a hub id, or a config in place")
    of_vllm_file: dict[str, Any] = {}
    config = load_target(str(entry), None, of_vllm_file, ask, folder)
    for name, value in of_vllm_file.items():
        file.server.setdefault(name, flag_value(folder, name, value))
    if config.source:
        file.watched.append(config.source)
        return config
    return replace(config, source=file.path, lines={(*ENGINE, "model"): file.lines.get(at, 1)})
