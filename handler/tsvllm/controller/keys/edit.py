"""Adds, changes and removes entries of a keys file, and leaves its comments alone."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from tsvllm.config.editing import Draft, edit_yaml
from tsvllm.controller.keys.file import FORMAT_VERSION, Key, make_key, parse_keys
from tsvllm.errors import ConfigError

_NEW_FILE = f"""\
# API keys for `tsvllm serve --keys`. A running server follows changes to this file.
format_version: {FORMAT_VERSION}
keys:
"""


def add_key(path: Path, name: str, key: Key) -> None:
    with _editing(path, name, _NEW_FILE) as keys:
        if name in keys:
            advice = "Change it with `tsvllm keys set`, or replace it with `tsvllm keys rotate`."
            raise ConfigError(f"{path} already has a key named '{name}'. {advice}")
        keys[name] = key


def change_key(path: Path, name: str, given: Mapping[str, Any], unset: Collection[str]) -> Key:
    with _editing(path, name) as keys:
        kept = {f: value for f, value in _settings(keys[name]).items() if f not in unset}
        keys[name] = make_key(name, kept | dict(given))
    return keys[name]


def revoke_key(path: Path, name: str) -> None:
    with _editing(path, name) as keys:
        del keys[name]


@contextmanager
def _editing(path: Path, name: str, new_text: str | None = None) -> Iterator[dict[str, Key]]:
    """Yields the file's keys, and then saves what the block has done to the one called `name`."""
    with edit_yaml(path, new_text) as draft:
        keys = parse_keys(draft.document())
        if name not in keys and not new_text:
            raise ConfigError(f"{path} has no key named '{name}'")
        yield keys
        if not _edit_one_entry(draft, name, keys):
            draft.text = _NEW_FILE
            draft.set(["keys"], {name: _settings(key) for name, key in keys.items()})


def _edit_one_entry(draft: Draft, name: str, keys: dict[str, Key]) -> bool:
    """Edits one entry in place. Returns False if that changes others, through a YAML anchor."""
    with suppress(ConfigError):
        if name in keys:
            draft.set(["keys", name], _settings(keys[name]))
        else:
            draft.delete(["keys", name])
        return parse_keys(draft.document()) == keys
    return False


def _settings(key: Key) -> dict[str, Any]:
    changed = {f.name: value for f in fields(Key) if (value := getattr(key, f.name)) != f.default}
    return changed | ({"models": list(key.models)} if key.models else {})
