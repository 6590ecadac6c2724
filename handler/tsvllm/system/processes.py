"""Ends processes that we started, and waits until they have let go of their memory."""

import importlib
import os
import threading
import time
from collections.abc import Iterable
from contextlib import suppress

import psutil

FORK_SERVER = "tsvllm fork server"


def kill_all(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def end_with_parent() -> None:
    """Kills this process and its descendants within a second of its parent's end."""

    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(1)
        kill_all([*psutil.Process().children(recursive=True), psutil.Process()])

    threading.Thread(target=watch, args=[os.getppid()], daemon=True, name="parent-watch").start()


def wait_until_gone(processes: Iterable[psutil.Process], timeout_s: float) -> list[psutil.Process]:
    """Returns those that are left. A zombie is gone: it may be another's to reap."""
    deadline = time.monotonic() + timeout_s
    left = list(processes)
    while (left := list(filter(_is_alive, left))) and time.monotonic() < deadline:
        time.sleep(0.02)
    return left


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def resident_bytes(processes: Iterable[psutil.Process]) -> int:
    """Without the idle fork servers among them, whose memory is shared with the rest."""
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            # The kernel keeps 15 characters of a name.
            if not process.name().startswith(FORK_SERVER[:15]):
                total += process.memory_info().rss
    return total


def find_room_for_title() -> None:
    """Call this before the environment changes, or neither we nor a fork can set a title."""
    with suppress(ImportError):
        importlib.import_module("setproctitle").getproctitle()


def set_title(title: str) -> None:
    """What `ps` shows for this process. The package that can change it comes with vLLM."""
    with suppress(ImportError):
        importlib.import_module("setproctitle").setproctitle(title)
