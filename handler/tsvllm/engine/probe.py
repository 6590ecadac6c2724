"""Asks the installed vLLM about itself in a child process, so that ours stays small."""

import json
import os
import subprocess
import sys
from functools import cache
from typing import Any, NamedTuple

from tsvllm.config.options import Flag
from tsvllm.engine import vllm_args
from tsvllm.errors import TsvllmError


class Platform(NamedTuple):
    name: str
    # The variable that narrows an engine to some of the devices, if there is one.
    variable: str | None
    device_count: int


@cache
def flags() -> dict[str, Flag]:
    """Every flag of `vllm serve`, a vendor's included, by its name with underscores."""
    if "vllm" in sys.modules:
        return vllm_args.flags()
    return {name: Flag(*flag) for name, flag in _ask("flags").items()}


@cache
def platform() -> Platform:
    return Platform(*_ask("platform"))


def _ask(question: str) -> Any:
    command = [sys.executable, "-m", __name__, question]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        cause = (result.stderr.strip().splitlines() or ["it crashed"])[-1]
        raise TsvllmError(f"cannot ask vLLM for its {question}: {cause}")
    # vLLM logs to standard output too.
    return json.loads(next(line for line in result.stdout.splitlines() if line[:1] == "\0")[1:])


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


if __name__ == "__main__":
    print("\n\0" + json.dumps(vllm_args.flags() if sys.argv[1] == "flags" else _platform()))
