"""Turns each change of a keys file into a line for the plugin, which never reads the file."""

import json
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from tsvllm.controller.keys.file import read_keys
from tsvllm.errors import ConfigError

_LOOK_EVERY_S = 0.25


def updates(path: Path) -> Iterator[str]:
    """Yields at once, and then after each change, for ever."""
    sent = before = _contents(path)
    yield _update(path)
    while True:
        time.sleep(_LOOK_EVERY_S)
        now = _contents(path)
        # A file that is half written may be valid and lack a limit, so it must stand still first.
        if now == before != sent:
            update = _update(path)
            if _contents(path) == now:
                sent = now
                yield update
        before = now


def _contents(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError:
        return None


def _update(path: Path) -> str:
    try:
        keys = [{"name": name, **asdict(key)} for name, key in read_keys(path).items()]
    except ConfigError as error:
        return json.dumps({"problem": str(error)})
    return json.dumps({"keys": keys})
