"""Hides the secrets in a model's options, wherever those are shown."""

import re
from typing import Any

HIDDEN = "(hidden)"
_SECRET_NAME = re.compile(
    r"(^|[_.-])(token|key|secret|passw(or)?d|credentials?|authorization)([_-]id)?$", re.IGNORECASE
)
_URL_PASSWORD = re.compile(r"(?<=://)[^/@\s]+(?=@)")


def without_secrets(value: Any) -> Any:
    """A copy, at any depth, in which no value under a secret's name and no URL's login is left."""
    if isinstance(value, dict):
        return {
            name: HIDDEN if _is_secret(str(name), item) else without_secrets(item)
            for name, item in value.items()
        }
    if isinstance(value, (list, tuple)):
        return [without_secrets(item) for item in value]
    return _URL_PASSWORD.sub(HIDDEN, value) if isinstance(value, str) else value


def _is_secret(name: str, value: object) -> bool:
    return bool(_SECRET_NAME.search(name)) and not isinstance(value, bool) and value is not None
