"""The CPU time and memory of a server's processes, by the part that each plays."""

from collections.abc import Callable
from contextlib import suppress

import psutil

# A mark in a process's command line, and the part that it stands for.
_PARTS = (
    ("VLLM::EngineCore", "engine"),
    ("VLLM::Worker", "engine"),
    ("VLLM::APIServer", "front end"),
    ("org.pytorch.serve", "java"),
    ("model_service_worker.py", "worker"),
    ("vllm-rs", "rust front end"),
)


class ProcessTree:
    def __init__(self, root: psutil.Process, root_part: str) -> None:
        self._root = root
        self._root_part = root_part
        self._seen = {root}

    def members(self) -> list[psutil.Process]:
        """The root and its descendants. They are remembered, so that an orphan is still found."""
        self._seen = {process for process in self._seen if process.is_running()}
        with suppress(psutil.Error):
            self._seen.update(self._root.children(recursive=True))
        return list(self._seen)

    def cpu_seconds(self) -> dict[str, float]:
        """By part. The time of a child that has ended is counted with its parent's."""
        return self._total(lambda process: sum(process.cpu_times()[:4]))

    def memory_mb(self) -> dict[str, float]:
        """By part. It is the PSS, which counts shared memory once among all that use it."""
        return self._total(lambda process: process.memory_full_info().pss / 1e6)

    def _total(self, read: Callable[[psutil.Process], float]) -> dict[str, float]:
        totals: dict[str, float] = {}
        for process in self.members():
            with suppress(psutil.Error, OSError):
                command = " ".join(process.cmdline())
                unmarked = self._root_part if process == self._root else "other"
                part = next((part for mark, part in _PARTS if mark in command), unmarked)
                totals[part] = totals.get(part, 0) + read(process)
        return dict(sorted(totals.items()))


def server_on_port(port: int | None) -> ProcessTree | None:
    """The processes of the server that listens on a port of this machine, if we may see them."""
    with suppress(psutil.Error, OSError):
        for socket in psutil.net_connections("tcp"):
            if socket.status == psutil.CONN_LISTEN and socket.pid and socket.laddr[1:] == (port,):
                listener = psutil.Process(socket.pid)
                # Under `tsvllm serve` the JVM listens, and the workers descend from its parent.
                if "TSVLLM_SUPERVISED" in listener.environ() and (parent := listener.parent()):
                    return ProcessTree(parent, "launcher")
                return ProcessTree(listener, "front end")
    return None
