"""Remembers which slow checks have passed, for each build of vLLM and each config."""

import hashlib
import os
import re
import sys
from contextlib import suppress
from functools import cached_property
from importlib import metadata
from pathlib import Path

from tsvllm.config import Config


class PassedChecks:
    """Records each passed check as an empty file.

    A failure is not recorded, since its cause may be gone by the next start.
    """

    def __init__(self, config: Config) -> None:
        self._config = config

    def __contains__(self, check: str) -> bool:
        return os.access(self._folder / check, os.F_OK)

    def add(self, check: str) -> None:
        with suppress(OSError):  # where the home folder is read-only, each start checks again
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / check).touch()

    @cached_property
    def _folder(self) -> Path:
        from vllm.envs import environment_variables

        plugins = [each.value for each in metadata.entry_points(group="vllm.general_plugins")]
        packages = {"vllm", *(re.split("[.:]", name)[0] for name in plugins)}  # ours is among them
        code = [_stamps(name) for name in sorted(packages)]
        variables = sorted(item for item in os.environ.items() if item[0] in environment_variables)
        facts = (code, variables, self._config.engine)
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
        return Path(cache, "tsvllm", "checks", hashlib.sha256(ascii(facts).encode()).hexdigest())


def _stamps(package: str) -> list[tuple[str, int]]:
    """Lists a package's files with their modification times, which show even a local edit."""
    if not (file := getattr(sys.modules.get(package), "__file__", None)):
        return []
    main = Path(file)
    files = main.parent.rglob("*.py") if main.name == "__init__.py" else [main]
    return sorted((str(each), each.stat().st_mtime_ns) for each in files)
