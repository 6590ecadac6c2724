"""A process that a measurement started, with its log and everything that it starts in turn."""

import re
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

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


def out_of_memory(error: str) -> bool:
    return bool(_MEMORY.search(error)) or "signal 9" in error


def free_ports(count: int, taken: set[int]) -> int:
    """The first of `count` free ports in a row, which are added to `taken`.

    They lie below the ports that the system hands out, since a server binds them much later.
    """
    first_try = 21000 + psutil.Process().pid % 90 * 10
    for first in range(first_try, 32000, count):
        ports = set(range(first, first + count))
        with suppress(OSError), ExitStack() as sockets:
            for port in ports:
                sockets.enter_context(socket.socket()).bind(("127.0.0.1", port))
            if not ports & taken:
                taken |= ports
                return first
    raise TsvllmError(f"found no {count} free ports in a row from {first_try} to 32000")


class Child:
    """With `piped`, its stdin and stdout are ours to talk over, and only stderr is logged."""

    def __init__(
        self, command: Sequence[str], env: Mapping[str, str], log: Path, part: str, piped: bool
    ) -> None:
        self.log = log
        self.started = time.monotonic()
        with log.open("wb") as file:
            self.process = subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.PIPE if piped else subprocess.DEVNULL,
                stdout=subprocess.PIPE if piped else file,
                stderr=file,
            )
        self.tree = ProcessTree(psutil.Process(self.process.pid), part)

    def check(self) -> None:
        """Raises ChildFailed if the process has ended."""
        self.tree.members()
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
            # Ours may go on for some lines.
            return " ".join(" ".join(lines).rpartition("tsvllm: ")[2].split())[:800]
        return (memory or causes or lines or ["it printed nothing"])[-1][:800]

    def ask_to_stop(self) -> None:
        self.tree.members()
        self.process.terminate()

    def stop(self) -> None:
        """Returns when the device is free again. Call `ask_to_stop` first."""
        try:
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(_STOP_TIMEOUT_S)
        finally:
            left = self.tree.members()
            kill_all(left)
        with suppress(OSError), self.process:  # closes the pipes
            pass
        wait_until_gone(left, _STOP_TIMEOUT_S)
