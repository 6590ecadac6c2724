"""Adds and removes entries of a keys file, and leaves its other lines and its comments alone."""

import fcntl
import os
import tempfile
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml

from tsvllm.config.document import plain_key, read_document
from tsvllm.config.text import read_text
from tsvllm.controller.keys.file import FORMAT_VERSION, Key, parse_keys, read_keys
from tsvllm.errors import ConfigError

_NEW_FILE = f"""\
# API keys for `tsvllm serve --keys`. A running server follows changes to this file.
format_version: {FORMAT_VERSION}
keys:
"""


def add_key(path: Path, name: str, key: Key) -> None:
    with _locked(path, create=True):
        document = read_document(path)
        keys = parse_keys(document)
        if name in keys:
            raise ConfigError(f"{path} already has a key named '{name}'; revoke it first")
        lines = read_text(path).splitlines()
        if ("keys",) not in document.lines:
            lines.append("keys:")
        start = document.lines.get(("keys",), len(lines)) - 1
        end = _end_of_section(lines, start)
        indents = (_indent(line) for line in lines[start + 1 : end] if _has_content(line))
        entry = textwrap.indent(_dump({name: _settings(key)}), " " * next(indents, 2))
        lines[end:end] = entry.splitlines()
        _save(path, lines, keys | {name: key})


def revoke_key(path: Path, name: str) -> None:
    with _locked(path, create=False):
        document = read_document(path)
        keys = parse_keys(document)
        if keys.pop(name, None) is None:
            raise ConfigError(f"{path} has no key named '{name}'")
        lines = read_text(path).splitlines()
        start = document.lines["keys", plain_key(name)] - 1
        del lines[start : _end_of_section(lines, start)]
        _save(path, lines, keys)


@contextmanager
def _locked(path: Path, create: bool) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDWR | (os.O_CREAT if create else 0), 0o600)
    with os.fdopen(descriptor, "r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if create and not os.fstat(descriptor).st_size:
            print(_NEW_FILE, end="", file=file, flush=True)
        yield


def _end_of_section(lines: list[str], start: int) -> int:
    """The index after the last line that is indented under line `start`."""
    end = start + 1
    for index in range(start + 1, len(lines)):
        if _has_content(lines[index]):
            if _indent(lines[index]) <= _indent(lines[start]):
                break
            end = index + 1
    return end


def _has_content(line: str) -> bool:
    return bool(line.partition("#")[0].strip())


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip(" "))


def _settings(key: Key) -> dict[str, Any]:
    changed = [field.name for field in fields(Key) if getattr(key, field.name) != field.default]
    return {name: getattr(key, name) for name in changed}


def _dump(values: dict[str, Any]) -> str:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def _save(path: Path, lines: list[str], keys: dict[str, Key]) -> None:
    text = "\n".join(lines) + "\n"
    if not _holds(text, keys):  # braces or anchors, which cannot be edited by the line
        entries = {name: _settings(key) for name, key in keys.items()}
        text = _dump({"format_version": FORMAT_VERSION, "keys": entries})
    # In place, so that the file keeps its owner, its links, and its mount in a container.
    with path.open("r+", encoding="utf-8") as file:
        file.write(text)
        file.truncate()


def _holds(text: str, keys: dict[str, Key]) -> bool:
    with tempfile.NamedTemporaryFile() as draft, suppress(ConfigError):
        Path(draft.name).write_text(text, encoding="utf-8")
        return read_keys(Path(draft.name)) == keys
    return False
