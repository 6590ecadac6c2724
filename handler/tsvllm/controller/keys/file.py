"""The keys file: what it holds, and its one parser."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, get_type_hints

from tsvllm.config.document import Document, plain_key, read_document
from tsvllm.config.text import nearest
from tsvllm.config.values import Rule, convert
from tsvllm.controller.usage.periods import Span, read_date
from tsvllm.errors import ConfigError, KeyPath
from tsvllm.keys import FIXED_NAME, FIXED_TEAM, digest

FORMAT_VERSION = 1
ROLES = ("user", "admin", "metrics")
_NAME = re.compile(r"\w[\w.@+-]{0,63}")
# The message leaves the value out, since it may be a key that was pasted in by mistake.
_DIGEST = Rule(
    lambda value: bool(re.fullmatch("[0-9a-f]{64}", value)),
    "'sha256' must be the key's SHA-256, as 64 hex digits, and never the key itself",
)
_ROLE = Rule(ROLES.__contains__, "'role' must be user, admin or metrics, not '{value}'")
_TEAM = Rule(
    lambda value: bool(_NAME.fullmatch(value)),
    "'team' is up to 64 letters, digits and _.@+-, unlike '{value}'",
)
_POSITIVE = Rule(lambda value: 0 < value < 1e15, "'{key}' must be above 0, not {value}")
_SOME = Rule(bool, "'models' is empty; leave it out to allow every model")
_DATE = Rule(
    lambda value: read_date(value) is not None,
    "'expires' must be a date such as 2027-01-31 or 2027-01-31T18:00:00Z, not '{value}'",
)


@dataclass(frozen=True)
class Key:
    """One entry of the file. A limit of 0, or no models, stands for no restriction."""

    sha256: Annotated[str, _DIGEST]
    role: Annotated[str, _ROLE] = "user"
    models: Annotated[tuple[str, ...], _SOME] = ()
    max_in_flight: Annotated[int, _POSITIVE] = 0
    tokens_per_minute: Annotated[int, _POSITIVE] = 0
    weight: Annotated[float, _POSITIVE] = 1.0
    tokens_per_day: Annotated[int, _POSITIVE] = 0
    tokens_per_month: Annotated[int, _POSITIVE] = 0
    expires: Annotated[str, _DATE] = ""
    team: Annotated[str, _TEAM] = ""

    @property
    def cache_scope(self) -> str | None:
        """Names the caches that its requests use. None stands for those of the fixed keys."""
        if self.team == FIXED_TEAM:
            return None
        # A name may pass to another person once it is revoked, so the scope comes from the key's
        # digest and not from its name.
        return digest(f"team {self.team}" if self.team else f"key {self.sha256}")[:32]

    @property
    def budgets(self) -> dict[Span, int]:
        given: dict[Span, int] = {"day": self.tokens_per_day, "month": self.tokens_per_month}
        return {span: tokens for span, tokens in given.items() if tokens}

    @property
    def expires_at(self) -> float:
        """The time in seconds since 1970, or 0 if the key never expires."""
        return read_date(self.expires) or 0


_HINTS = get_type_hints(Key, include_extras=True)


def read_keys(path: Path) -> dict[str, Key]:
    return parse_keys(read_document(path))


def parse_keys(document: Document) -> dict[str, Key]:
    try:
        return _keys(document.values)
    except ConfigError as error:
        paths = (tuple(map(plain_key, error.key[:n])) for n in range(len(error.key), 0, -1))
        line = next((document.lines[at] for at in paths if at in document.lines), 1)
        raise ConfigError(error.problem, where=f"{document.path}:{line}") from None


def _keys(values: dict[str, Any]) -> dict[str, Key]:
    top = _section(values, ("format_version", "keys"), ())
    if top.get("format_version") != str(FORMAT_VERSION):
        problem = f"this tsvllm reads keys files with 'format_version: {FORMAT_VERSION}'"
        raise ConfigError(problem, ("format_version",))
    entries = top.get("keys") or {}
    if not isinstance(entries, dict):
        raise ConfigError("'keys' must hold a section for each name", ("keys",))
    keys: dict[str, Key] = {}
    owners: dict[str, str] = {}
    for name, settings in entries.items():
        key = keys[name] = make_key(name, settings)
        if (owner := owners.setdefault(key.sha256, name)) != name:
            raise ConfigError(f"'{name}' has the same key as '{owner}'", ("keys", name))
    return keys


def make_key(name: str, settings: Any) -> Key:
    at = ("keys", name)
    if not _NAME.fullmatch(name):
        raise ConfigError(f"a name is up to 64 letters, digits and _.@+-, unlike {name!r}", at)
    if name == "serve" or FIXED_NAME.fullmatch(name):
        raise ConfigError(f"the server keeps the name '{name}' for a key of its own", at)
    given = _section(settings, tuple(_HINTS), at) if isinstance(settings, dict) else {}
    if not isinstance(given.get("sha256"), str):
        raise ConfigError(f"'{name}' needs a 'sha256' line; `tsvllm keys add` writes one", at)
    given["sha256"] = given["sha256"].lower()
    if isinstance(given.get("role"), str):
        given["role"] = given["role"].lower()
    if isinstance(given.get("models"), str):  # as --models takes them
        given["models"] = [model.strip() for model in given["models"].split(",") if model.strip()]
    for field, value in given.items():
        if value is None or (isinstance(value, list) and None in value):
            raise ConfigError(f"'{field}' has no value; give it one or leave it out", (*at, field))
    return Key(**{f: convert(value, _HINTS[f], (*at, f)) for f, value in given.items()})


def _section(values: dict[str, Any], known: tuple[str, ...], at: KeyPath) -> dict[str, Any]:
    """Refuses an unknown setting, since a misspelt limit would otherwise mean no limit."""
    section = {plain_key(field): value for field, value in values.items()}
    for field in section:
        if field not in known:
            raise ConfigError(f"unknown setting '{field}'. {nearest(field, known)}", (*at, field))
    return section
