"""Finds the secrets in a model's options, so that they are neither shown nor packaged."""

import re
from collections.abc import Callable
from typing import Any

HIDDEN = "(hidden)"
_SECRET_NAME = re.compile(
    r"(^|[_.-])(token|(api)?key([_-]id)?|secret|passw(or)?d|credentials?|authorization)$", re.I
)
# These are tokens of a tokenizer.
_PLAIN_NAME = re.compile(r"(^|_)(bos|eos|pad|unk|sep|cls|mask|image|video|audio|per|from)_token$")
_URL_LOGIN = re.compile(r"(?<=://)[^/@\s]+(?=@)")


def map_secrets(value: Any, function: Callable[[tuple[str, ...], Any], Any], *at: str) -> Any:
    """A copy in which `function`, given the keys and the value, has replaced each secret.

    A secret is a value under a name such as `api_key`, or a URL with a login, at any depth.
    """
    if _has_secret_name(at, value) or (isinstance(value, str) and _URL_LOGIN.search(value)):
        return function(at, value)
    if isinstance(value, dict):
        return {name: map_secrets(item, function, *at, str(name)) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [map_secrets(item, function, *at, str(index)) for index, item in enumerate(value)]
    return value


def without_secrets(value: Any) -> Any:
    return map_secrets(
        value,
        lambda at, secret: (
            HIDDEN if _has_secret_name(at, secret) else _URL_LOGIN.sub(HIDDEN, secret)
        ),
    )


def _has_secret_name(at: tuple[str, ...], value: object) -> bool:
    if not at or value is None or isinstance(value, bool):
        return False
    return bool(_SECRET_NAME.search(at[-1])) and not _PLAIN_NAME.search(at[-1])
