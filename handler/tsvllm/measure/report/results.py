"""The result file, from which every table and report is made."""

import json
import os
import platform
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from tsvllm import __version__
from tsvllm.config import Config
from tsvllm.engine.releases import installed_vllm
from tsvllm.errors import ConfigError
from tsvllm.measure import progress
from tsvllm.measure.load.workload import Workload
from tsvllm.measure.report.html import render_html
from tsvllm.measure.report.page import Page, render_text
from tsvllm.redaction import without_secrets

FORMAT_VERSION = 1
Results = dict[str, Any]


def new_results(kind: str, config: Config | None, workload: Workload) -> Results:
    engine = without_secrets(config.engine) if config else None
    return {
        "format_version": FORMAT_VERSION,
        "kind": kind,
        "complete": False,
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "machine": _machine(),
        "engine_options": engine,
        "seed": workload.seed,
        "extra_body": without_secrets(workload.extra_body),
    }


def _machine() -> dict[str, Any]:
    cpu, gpus = platform.machine(), []
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        cpu = next(x for x in lines if x.startswith("model name")).partition(":")[2].strip()
    with suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        gpus = subprocess.run(
            query, capture_output=True, timeout=20, check=True
        ).stdout.splitlines()
    return {
        "cpu": cpu,
        "cores": os.cpu_count(),
        "gpus": [name.decode() for name in gpus],
        "python": platform.python_version(),
        "vllm": installed_vllm(),
        "tsvllm": __version__,
    }


def check_writable(path: Path) -> None:
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise ConfigError(f"cannot write {path}")


def write_whole(path: Path, text: str) -> None:
    """A process killed in the middle leaves the file as it was."""
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(text, "utf-8", errors="backslashreplace")
        if path.exists():
            draft.chmod(path.stat().st_mode)
        draft.replace(path)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None


class ReportFiles:
    """NAME.json and NAME.html."""

    def __init__(self, name: str) -> None:
        base = str(Path(name).expanduser()).removesuffix(".json").removesuffix(".html")
        self.json = Path(f"{base}.json")
        self.html = Path(f"{base}.html")

    @contextmanager
    def reporting(
        self, results: Results, page_of: Callable[[Results], Page]
    ) -> Iterator[Callable[[], None]]:
        """Gives a function that saves the JSON so far. The report follows however the run ends."""
        for path in (self.json, self.html):
            check_writable(path)  # now, not after the first engine's minutes
        saved = False

        def save() -> None:
            nonlocal saved
            write_whole(self.json, json.dumps(results, indent=1) + "\n")
            saved = True

        try:
            yield save
        finally:
            if saved:
                save()
                page = page_of(results)
                print(f"\n{render_text(page)}", flush=True)
                write_whole(self.html, render_html(page))
                progress.say(f"Wrote {self.json} and {self.html}")

    def load(self, kind: str) -> Results | None:
        """What an earlier run of this kind left, if anything."""
        try:
            results = json.loads(self.json.read_bytes())
            version = results["format_version"]
        except FileNotFoundError:
            return None
        except (OSError, KeyError, TypeError, ValueError):
            raise ConfigError(
                f"{self.json} is no result of tsvllm; name another --report"
            ) from None
        if version != FORMAT_VERSION:
            problem = f"{self.json} has format_version {version}, and this tsvllm reads"
            raise ConfigError(f"{problem} {FORMAT_VERSION}; name another --report")
        return results if results.get("kind") == kind else None
