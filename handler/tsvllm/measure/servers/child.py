"""A process that a measurement started, with its log and everything that it starts in turn."""

import multiprocessing
import re
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from tsvllm.errors import TsvllmError
from tsvllm.measure.servers.usage import ProcessTree
from tsvllm.system.processes import kill_all, wait_until_gone

_STOP_TIMEOUT_S = 20
_CAUSE = re.compile(r"\b\w*(?:Error|Exception): .+|\berror: .+|^tsvllm: .+")
_MEMORY = re.compile(r"out of memory|OutOfMemory|free memory|available memory|KV cache", re.I)
# What vLLM's front end says when its engine has logged the real cause.
_NO_CAUSE = re.compile(r"See root cause above|See stack trace")


class ChildFailed(TsvllmError):
    """The message holds the cause from the process's log."""


class StartFailed(ChildFailed):
    """A server or a helper did not become ready."""


def out_of_memory(error: str) -> bool:
    return bool(_MEMORY.search(error)) or "signal 9" in error


class Child:
    """A helper (`helper.py`) answers calls on its stdin, which is a socket. A server ignores it."""

    def __init__(
        self, command: Sequence[str], env: Mapping[str, str], log: Path, part: str
    ) -> None:
        self.log = log
        self.started = time.monotonic()
        self._connection, theirs = multiprocessing.Pipe()
        with theirs, log.open("wb") as file:
            self.process = subprocess.Popen(
                command, env=env, stdin=theirs.fileno(), stdout=file, stderr=file
            )
        self.tree = ProcessTree(psutil.Process(self.process.pid), part)

    def is_ready(self) -> bool:
        """Whether a helper has loaded its model. It says so once."""
        self.check()
        return self._connection.poll() and self.call() is None

    def call(self, *arguments: Any) -> Any:
        """Sends the arguments, if any, and waits for the answer. Raises ChildFailed."""
        with suppress(EOFError, OSError):
            if arguments:
                self._connection.send(arguments)
            while not self._connection.poll(0.5):
                self.check()
            return self._connection.recv()
        self.process.wait()
        return self.check()

    def check(self) -> None:
        """Raises ChildFailed if the process has ended."""
        self.tree.members()  # notes its children while they can still be found through it
        if (code := self.process.poll()) is not None:
            how = f"killed by signal {-code}" if code < 0 else f"exit code {code}"
            raise ChildFailed(f"{self._cause()} ({how})")

    def _cause(self) -> str:
        lines = self.log.read_text(errors="replace").strip().splitlines()
        causes = [
            m[0] for line in lines if (m := _CAUSE.search(line)) and not _NO_CAUSE.search(line)
        ]
        memory = [cause for cause in causes if _MEMORY.search(cause)]
        if not memory and causes and causes[-1].startswith("tsvllm: "):
            # An error of our own may go on for several lines.
            return " ".join(" ".join(lines).rpartition("tsvllm: ")[2].split())[:800]
        return (memory or causes or lines or ["it printed nothing"])[-1][:800]


def stop(children: Sequence[Child]) -> None:
    """Returns when their devices are free again."""
    try:
        for child in children:
            child.tree.members()
            child.process.terminate()
        for child in children:
            with suppress(subprocess.TimeoutExpired):
                child.process.wait(_STOP_TIMEOUT_S)
    finally:  # a second Ctrl-C must not leave anything running
        left = [process for child in children for process in child.tree.members()]
        kill_all(left)
    wait_until_gone(left, _STOP_TIMEOUT_S)
