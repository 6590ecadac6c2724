"""What is off in this engine, and why. The worker asks for it, and adds what it has turned off."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from tsvllm.engine.features import Broken, reason_of

F = TypeVar("F", bound=Callable[..., Any])
# Users do not see this feature. It means that the scheduler strips the worker's metadata
# (`notes.py`) from each request.
NOTES = "notes"

OFF: dict[str, str] = {}


def is_on(feature: str) -> bool:
    return feature not in OFF


@contextmanager
def checking(*features: str) -> Iterator[None]:
    """Any exception in the block turns these features off."""
    try:
        yield
    except Exception as error:
        for feature in features:
            OFF.setdefault(feature, reason_of(error))


def overrides(*features: str, alias: str = "") -> Callable[[F], F]:
    """Marks a method that these features need vLLM to call, by its own name or by `alias`."""

    def mark(method: F) -> F:
        vars(method)["needed_by"] = features, alias
        return method

    return mark


def check_overrides(mixin: type, base: type) -> None:
    """A method that vLLM has renamed would otherwise never be called, and nobody would know."""
    for name in dir(mixin):
        features, alias = getattr(getattr(mixin, name), "needed_by", ((), ""))
        with checking(*features):
            if not (hasattr(base, name) or hasattr(base, alias)):
                raise Broken(f"vLLM's {base.__name__} has no method {name}")
