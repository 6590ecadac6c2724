"""Converts what a YAML file holds to the types that the schema declares, and checks it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import UnionType
from typing import Annotated, Any, get_args, get_origin

from tsvllm.config.document import Scalar, plain_key
from tsvllm.config.text import typed
from tsvllm.errors import ConfigError, KeyPath

_KIND_NAMES = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    list: "a list",
    dict: "a section of keys",
}
# Any negative number and YAML's `.inf` both become math.inf.
SecondsOrForEver = Annotated[float, "or for ever"]


@dataclass(frozen=True)
class Rule:
    """A test of a value, for `Annotated`. The message may hold {key} and {value}."""

    holds: Callable[[Any], bool]
    problem: str


def check_version(section: Any, known: int, *at: str) -> None:
    """Call this before any other check, since a later format may have keys that we would refuse."""
    key = (*at, "format_version")
    given = section.get(key[-1]) if isinstance(section, dict) else None
    if given is not None and convert(given, int, key) != known:
        raise ConfigError(f"this tsvllm reads format_version {known} only", key)


def convert(value: Any, hint: Any, at: KeyPath) -> Any:
    """The value as the type `hint`. A ConfigError carries `at`, and no line yet."""
    kind, inner = get_origin(hint) or hint, get_args(hint)
    if kind is Any:
        return free_form(value)
    if hint == SecondsOrForEver:
        seconds = math.inf if str(value).lower() in (".inf", "inf") else _as(float, value, at)
        return math.inf if seconds < 0 else seconds
    if kind is UnionType:  # `X | None`; a key with no value is left out before it gets here
        return convert(value, inner[0], at)
    if kind is Annotated:
        result, rule = convert(value, inner[0], at), inner[1]
        if not rule.holds(result):
            raise ConfigError(rule.problem.format(key=at[-1], value=result), at)
        return result
    if kind in (list, tuple):
        items = _as(list, value if isinstance(value, (list, dict)) else [value], at)
        return kind(convert(item, inner[0], at) for item in items)
    if kind is dict and inner:
        items = _as(dict, value, at).items()
        return {key: convert(item, inner[1], (*at, plain_key(key))) for key, item in items}
    return _as(kind, value, at)


def _as(kind: type, value: Any, at: KeyPath) -> Any:
    result = value
    if isinstance(value, str):
        result = str(value) if kind is str else typed(str(value))
    if kind is float and type(result) is int:
        result = float(result)
    elif kind is int and type(result) is float and result.is_integer():
        result = int(result)
    if type(result) is not kind:
        raise ConfigError(f"'{at[-1]}' must be {_KIND_NAMES[kind]}, not {value!r}", at)
    return result


def free_form(value: Any) -> Any:
    """For a value whose type we do not know. As in plain YAML, a quoted number stays text."""
    if isinstance(value, dict):
        return {key: free_form(item) for key, item in value.items()}
    if isinstance(value, list):
        return [free_form(item) for item in value]
    if isinstance(value, Scalar):
        return str(value) if value.quoted else typed(str(value))
    return value
