"""The result file, from which every table and report is made."""

import json
import os
import platform
import re
import shutil
import tempfile
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from tsvllm import __version__
from tsvllm.config import Config
from tsvllm.config.text import read_json_object
from tsvllm.engine.options.releases import installed_vllm
from tsvllm.errors import ConfigError
from tsvllm.measure.load.workload import Workload
from tsvllm.redaction import without_secrets
from tsvllm.system import machine

FORMAT_VERSION = 1
Results = dict[str, Any]


class Report:
    """The results of one command so far, and the files NAME.json and NAME.html that they go to."""

    def __init__(self, name: str, kind: str, config: Config | None, workload: Workload) -> None:
        base = str(Path(name).expanduser()).removesuffix(".json").removesuffix(".html")
        self.json, self.html = Path(f"{base}.json"), Path(f"{base}.html")
        for path in (self.json, self.html):
            check_writable(path)  # now, and not after an engine has taken minutes to start
        self.is_saved = False
        self.results: Results = {
            "format_version": FORMAT_VERSION,
            "kind": kind,
            "complete": False,
            "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
            "machine": _machine(),
            "engine_options": without_secrets(config.engine) if config else None,
            "seed": workload.seed,
            "extra_body": without_secrets(workload.extra_body),
        }

    def add(self, key: str, entry: Any) -> None:
        self.results[key].append(entry)
        self.save()

    def save(self) -> None:
        write_whole(self.json, json.dumps(self.results, indent=1) + "\n")
        self.is_saved = True

    def earlier(self) -> Results | None:
        """What an earlier command of the same kind has left in the file, if anything."""
        if not self.json.exists():
            return None
        results = read_json_object(self.json)
        if (version := results.get("format_version")) != FORMAT_VERSION:
            problem = f"{self.json} has format_version {version}, and this tsvllm reads"
            raise ConfigError(f"{problem} {FORMAT_VERSION}; name another --report")
        return results if results.get("kind") == self.results["kind"] else None


def _machine() -> dict[str, Any]:
    cpu = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return {
        "cpu": cpu[1].strip() if cpu else platform.machine(),
        "cores": os.cpu_count(),
        "gpus": [card.name for card in machine.nvidia_devices(None).values()],
        "python": platform.python_version(),
        "vllm": installed_vllm(),
        "tsvllm": __version__,
    }


def check_writable(path: Path) -> None:
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise ConfigError(f"cannot write {path}")


def write_whole(path: Path, text: str, like: Path | None = None) -> None:
    """If the process is killed in the middle, the file stays as it was.

    The file keeps its permissions, and a new one gets those of `like`.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".tsvllm-", dir=path.parent) as folder:
        (draft := Path(folder, path.name)).write_text(text, "utf-8", errors="backslashreplace")
        if like := path if path.exists() else like:
            shutil.copymode(like, draft)
        draft.replace(path)
