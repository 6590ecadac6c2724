"""Asks the installed vLLM about itself in a child process, so that ours stays small."""

import os
import sys
from collections.abc import Callable
from functools import cache
from typing import NamedTuple, TypeVar

from tsvllm.config.options import Flag
from tsvllm.engine.options import vllm_args
from tsvllm.errors import TsvllmError
from tsvllm.system.processes import call_in_child

T = TypeVar("T")


class Platform(NamedTuple):
    name: str
    # The variable that narrows an engine to some of the devices, if there is one.
    variable: str | None
    device_count: int


@cache
def flags() -> dict[str, Flag]:
    """Every flag of `vllm serve`, a vendor's included, by its name with underscores."""
    return vllm_args.flags() if "vllm" in sys.modules else _ask(vllm_args.flags, "flags")


@cache
def platform() -> Platform:
    return _ask(_platform, "platform")


def _ask(function: Callable[[], T], topic: str) -> T:
    try:
        return call_in_child(function)
    except Exception as error:
        raise TsvllmError(f"cannot ask vLLM for its {topic}: {error}") from None


def _platform() -> Platform:
    from vllm.platforms import current_platform

    variable = current_platform.device_control_env_var
    if current_platform.is_cpu() or "PLACEHOLDER" in variable:
        return Platform(current_platform.device_name, None, 0)
    if visible := os.environ.get(variable):
        count = visible.count(",") + 1
    else:
        count = current_platform.device_count() if current_platform.device_count else 0
    return Platform(current_platform.device_name, variable, count)
