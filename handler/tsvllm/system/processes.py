"""Calls a function in a child, ends processes that we started, and names them for `ps`."""

import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

import psutil
import setproctitle

from tsvllm.system import forks

T = TypeVar("T")
FORK_SERVER = "tsvllm fork server"


def call_in_child(function: Callable[[], T], timeout_s: float | None = None) -> T:
    """Runs a picklable function in a new Python, so that what it imports does not stay in ours.

    Raises the function's exception, TimeoutExpired, or ChildProcessError if the child dies.
    """
    with tempfile.TemporaryFile() as answer:
        child = subprocess.run(
            [sys.executable, "-m", __name__, str(answer.fileno())],
            input=pickle.dumps(function),
            pass_fds=[answer.fileno()],
            capture_output=True,
            timeout=timeout_s,
            check=False,
        )
        if not answer.tell():
            last_words = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise ChildProcessError(f"the process ended with code {child.returncode}. {last_words}")
        answer.seek(0)
        return forks.read_outcome(answer)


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
    """Returns those that are left. A zombie counts as gone, since only its parent can reap it."""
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


def prepare_title() -> None:
    """Call this before the environment changes, or neither we nor a fork can set a title.

    A title overwrites the memory of the first environment, which setproctitle can find only then.
    """
    setproctitle.getproctitle()


if __name__ == "__main__":
    forks.write_outcome(sys.stdin.buffer.read(), [int(sys.argv[1])])
    os._exit(0)  # threads of vLLM, Ray or a user's code could hold up a plain exit
