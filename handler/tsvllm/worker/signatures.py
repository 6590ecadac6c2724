"""Refuses hooks that are written for another handler, before any weights load."""

import inspect

from tsvllm.errors import ConfigError

_PARAMETERS = {
    "handle": ("self", "request", "context"),
    "preprocess": ("self", "request"),
    "inference": ("self", "request"),
    "postprocess": ("self", "reply", "request"),
}


def overridden(handler: type, base: type) -> set[str]:
    return {name for name in _PARAMETERS if getattr(handler, name) is not getattr(base, name)}


def check(handler: type) -> None:
    wrong = [name for name in _PARAMETERS if not _fits(name, handler)]
    if wrong:
        lines = "; ".join(f"async def {name}({', '.join(_PARAMETERS[name])})" for name in wrong)
        problem = f"{handler.__name__} has hooks that tsvllm cannot call. Declare them as: {lines}."
        raise ConfigError(f"{problem} docs/hooks.md shows how to port a TorchServe handler.")


def _fits(name: str, handler: type) -> bool:
    hook = getattr(handler, name)
    is_static = isinstance(inspect.getattr_static(handler, name), (staticmethod, classmethod))
    try:
        inspect.signature(hook).bind(*_PARAMETERS[name][is_static:])
    except TypeError:
        return False
    yields_events = name == "inference" and inspect.isasyncgenfunction(hook)
    return yields_events or inspect.iscoroutinefunction(hook)
