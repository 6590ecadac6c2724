"""What TorchServe starts in place of Python. It has a worker forked, and exits when that does.

The worker dies with its stand-in, so TorchServe can kill and watch it as a child of its own.
"""

import os
import select
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from tsvllm.system.forks import Fork, NoFork

SOCKET, REFUSAL = "forks", "no-forks.txt"
# TorchServe gives a worker two minutes to open its socket.
_PATIENCE_S = 90


def main() -> NoReturn:
    folder, *arguments = sys.argv[1:]
    if "--async" in arguments and Path("tsvllm-package.json").exists():
        try:
            _follow(_fork_worker(folder, arguments))
        except (OSError, NoFork) as error:
            reason = str(error)
            with suppress(OSError):
                reason = Path(folder, REFUSAL).read_text()
            said = f"the worker is spawned and not forked, so it imports vLLM again: {reason}"
            print(f"tsvllm WARNING {said}", flush=True)
    os.execv(sys.executable, [sys.executable, *arguments])


def _fork_worker(folder: str, arguments: list[str]) -> Fork:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as server:
        server.connect(str(Path(folder, SOCKET)))
        place = (str(Path.cwd()), dict(os.environ), os.getppid())
        function = "tsvllm.worker.process.forked:run_worker"
        return Fork(server, function, arguments, *place, timeout_s=_PATIENCE_S)


def _follow(worker: Fork) -> NoReturn:
    # TorchServe never writes to our input, which therefore becomes readable when the JVM ends.
    select.select([sys.stdin, worker], [], [])
    code = worker.exit_code(0)
    os._exit(128 + signal.SIGKILL if code is None else 128 - code if code < 0 else code)
