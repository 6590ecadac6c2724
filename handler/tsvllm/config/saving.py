"""Writes a change to a running server's models into its file, as `--save` asks."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tsvllm.config.editing import Draft, edit_yaml
from tsvllm.config.loader import load_document
from tsvllm.config.schema import Config
from tsvllm.config.server_file import ServerFile, load_entry, load_server
from tsvllm.errors import ConfigError

# The models that a file gave before it was changed, and those that it gives now.
Saved = tuple[list[Config], list[Config]]


def save_model(path: Path, config: Config, replaces: str | None = None) -> Saved:
    """Writes the model over the entry named `replaces`, or its own entry, or else at the end."""
    with edit_yaml(path.absolute()) as draft:
        file = load_server(draft.document())
        index = _index_of(file, replaces or config.name, config.served_names[0])
        return _put(draft, file, len(file.configs) if index is None else index, config)


def drop_model(path: Path, name: str) -> Saved:
    """Changes nothing if the file has no such model, as after an `add` that was not saved."""
    with edit_yaml(path.absolute()) as draft:
        file = load_server(draft.document())
        if (index := _index_of(file, name)) is None:
            return file.configs, file.configs
        draft.delete(("models", index))
        return _check(draft, file, index, [])


def save_adapter(path: Path, model_name: str, name: str, folder: str | Path | None) -> Saved:
    """Adds an adapter, or with no folder removes it, in the file that holds the model's config."""
    with edit_yaml(path.absolute()) as draft:
        file = load_server(draft.document())
        if (index := _index_of(file, model_name)) is None:
            raise ConfigError(f"{path} has no model '{model_name}'; save the model first")
        old = file.configs[index]
        new = _with_adapter(old, name, folder)
        if new == old:
            return file.configs, file.configs
        # A hub id, a folder or a file in vLLM's format has no `handler.adapters` to edit.
        if ("handler",) not in old.lines or new.engine != old.engine:
            return _put(draft, file, index, new)
        if old.source == file.path:
            _edit_adapter(draft, ("models", index), name, folder)
        else:
            with edit_yaml(old.source or path) as own:
                _edit_adapter(own, (), name, folder)
                if load_document(own.document()).adapters != new.adapters:
                    raise _by_hand(own)
        return _check(draft, file, index, [new])


def _with_adapter(config: Config, name: str, folder: str | Path | None) -> Config:
    adapters = {other: path for other, path in config.adapters.items() if other != name}
    config = replace(config, adapters=adapters | ({name: str(folder)} if folder else {}))
    modules = config.engine.get("lora_modules", [])  # each is NAME=PATH, or has a `name`
    names = [m.get("name") if isinstance(m, dict) else str(m).partition("=")[0] for m in modules]
    if name not in names:
        return config
    return config.with_engine(
        lora_modules=[module for module, n in zip(modules, names, strict=True) if n != name]
    )


def _edit_adapter(draft: Draft, at: tuple[Any, ...], name: str, folder: str | Path | None) -> None:
    if folder:
        draft.set((*at, "handler", "adapters", name), str(folder))
    else:
        draft.delete((*at, "handler", "adapters", name))


def _index_of(file: ServerFile, *names: str) -> int | None:
    for name in names:
        for index, config in enumerate(file.configs):
            if name in (config.name, config.with_full_paths().name, *config.served_names):
                return index
    return None


def _put(draft: Draft, file: ServerFile, index: int, config: Config) -> Saved:
    wanted = file.apply(config.with_full_paths())
    entry: Any
    for entry in _short_entries(file, config):
        with suppress(ConfigError):
            if _same(file.apply(load_entry(file, index, entry)), wanted):
                break
    else:
        entry = _in_place(file, config)
    entries = draft.document().values["models"] or []
    if entries[index : index + 1] != [entry]:
        draft.set(("models", index), entry)
    return _check(draft, file, index, [wanted])


def _short_entries(file: ServerFile, config: Config) -> Iterator[str]:
    """Yields the config's path and its model's name, since either may be enough as an entry."""
    if config.source and config.source.resolve() != file.path.resolve():
        path, folder = config.source.absolute(), file.path.parent
        # A path under the file's folder is written as a relative one, so that the folder can move.
        yield str(path.relative_to(folder) if path.is_relative_to(folder) else path)
    yield config.served_names[0]


def _in_place(file: ServerFile, config: Config) -> dict[str, Any]:
    """The config written inline, without the settings that the `server` section gives.

    A later change to that section then reaches this model too.
    """
    if config.folder.resolve() != file.path.parent.resolve() or config.source != file.path:
        config = config.with_full_paths()
    document = config.document()
    handler = document["handler"]
    handler["vllm_engine_config"] = {
        key: value
        for key, value in config.engine.items()
        if (key, value) not in file.options.items()
    }
    for key in ("format_version", *(k for k in ("on_demand", "access_log") if file.server.get(k))):
        handler.pop(key, None)
    return document


def _same(one: Config, other: Config) -> bool:
    def in_full(config: Config) -> Config:
        return config.with_full_paths().with_engine(served_model_name=config.served_names)

    return in_full(one) == in_full(other)


def _check(draft: Draft, file: ServerFile, index: int, new: list[Config]) -> Saved:
    """Raises unless the draft gives the file's models, with `new` in place of that at `index`."""
    wanted = [*file.configs[:index], *new, *file.configs[index + 1 :]]
    with suppress(ConfigError):
        found = load_server(draft.document()).configs
        if len(found) == len(wanted) and all(map(_same, found, wanted)):
            return file.configs, found
    raise _by_hand(draft)


def _by_hand(draft: Draft) -> ConfigError:
    problem = "the edited file would not give this model, as when an anchor shares its entry"
    return ConfigError(f"{problem}. Make this change by hand.", where=str(draft.path))
