"""Adds, changes and removes entries of a keys file, and leaves its comments alone."""

import math
import secrets
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from tsvllm.config.editing import Draft, edit_yaml
from tsvllm.controller.keys.file import FORMAT_VERSION, ROLES, Key, make_key, parse_keys
from tsvllm.controller.usage.periods import read_moment, write_moment
from tsvllm.errors import ConfigError
from tsvllm.keys import NAMED_PREFIX, digest

# What the command and the page can set, each with a placeholder for its value and its meaning.
SETTINGS = {
    "role": ("ROLE", f"one of {', '.join(ROLES)}; a new key's is user"),
    "models": ("A,B", "the only models that it may list and call"),
    "max_in_flight": ("N", "requests that it may have open at once"),
    "tokens_per_minute": ("N", "prompt and output tokens together"),
    "weight": ("X", "its share of a busy model; a new key's is 1"),
    "tokens_per_day": ("N", "its budget for each day, in UTC"),
    "tokens_per_month": ("N", "its budget for each calendar month, in UTC"),
    "expires": ("WHEN", "a duration such as 30d, or a date such as 2027-01-31"),
    "team": ("TEAM", "the keys of one team share their caches; a key with no team has its own"),
}
_NEW_FILE = f"""\
# API keys for `tsvllm serve --keys`. A running server follows changes to this file.
format_version: {FORMAT_VERSION}
keys:
"""


@dataclass(frozen=True)
class KeysFile:
    """Each edit holds the file's lock from its read to its write, so none is lost in a race."""

    path: Path
    # This refuses an edit after which the last admin's key is gone, or expires sooner than before.
    keeps_an_admin: bool = False

    def add(self, name: str, given: Mapping[str, str]) -> tuple[str, Key]:
        """Returns the secret too, which is stored nowhere."""
        secret = _new_secret()
        key = make_key(name, {"sha256": digest(secret), **_with_date(given)})
        with self._editing(name, _NEW_FILE) as keys:
            if name in keys:
                advice = "Choose another name, or change or rotate that key."
                raise ConfigError(f"{self.path} already has a key named '{name}'. {advice}")
            keys[name] = key
        return secret, key

    def change(self, name: str, given: Mapping[str, str], unset: Collection[str] = ()) -> Key:
        with self._editing(name) as keys:
            kept = {f: value for f, value in settings_of(keys[name]).items() if f not in unset}
            keys[name] = make_key(name, kept | _with_date(given))
        return keys[name]

    def rotate(self, name: str) -> tuple[str, Key]:
        secret = _new_secret()
        return secret, self.change(name, {"sha256": digest(secret)})

    def revoke(self, name: str) -> None:
        with self._editing(name) as keys:
            del keys[name]

    @contextmanager
    def _editing(self, name: str, new_text: str | None = None) -> Iterator[dict[str, Key]]:
        """Yields the file's keys, and then saves what the block has done to the one of `name`."""
        with edit_yaml(self.path, new_text) as draft:
            keys = parse_keys(draft.document())
            if name not in keys and not new_text:
                raise ConfigError(f"{self.path} has no key named '{name}'")
            had_admin_until = _has_admin_until(keys)
            yield keys
            if self.keeps_an_admin and _has_admin_until(keys) < had_admin_until:
                advice = "Add another admin's key first, with no expiry."
                raise ConfigError(f"That would leave nobody to manage the keys. {advice}")
            if not _edit_one_entry(draft, name, keys):
                draft.text = _NEW_FILE
                draft.set(["keys"], {name: settings_of(key) for name, key in keys.items()})


def _new_secret() -> str:
    return NAMED_PREFIX + secrets.token_urlsafe(32)


def _with_date(given: Mapping[str, str]) -> dict[str, str]:
    """The file holds an expiry as a date, though it may be given as a duration."""
    if "expires" not in given:
        return dict(given)
    moment = read_moment("'expires'", given["expires"], time.time(), direction=1)
    return {**given, "expires": write_moment(moment)}


def _has_admin_until(keys: dict[str, Key]) -> float:
    admins = (key for key in keys.values() if key.role == "admin")
    return max((key.expires_at or math.inf for key in admins), default=0)


def _edit_one_entry(draft: Draft, name: str, keys: dict[str, Key]) -> bool:
    """Edits one entry in place. Returns False if that changes others, through a YAML anchor."""
    with suppress(ConfigError):
        if name in keys:
            draft.set(["keys", name], settings_of(keys[name]))
        else:
            draft.delete(["keys", name])
        return parse_keys(draft.document()) == keys
    return False


def settings_of(key: Key) -> dict[str, Any]:
    """Those that differ from the defaults."""
    changed = {f.name: value for f in fields(Key) if (value := getattr(key, f.name)) != f.default}
    return changed | ({"models": list(key.models)} if key.models else {})
