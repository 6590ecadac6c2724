"""Keeps the one process of a server that imports vLLM. Its workers are forks of that process."""

import os
import pickle
import shlex
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from signal import SIGKILL, SIGTERM
from typing import TypeVar

import psutil

import tsvllm
from tsvllm.engine.lifecycle import preload
from tsvllm.system import forks
from tsvllm.system.processes import call_in_child
from tsvllm.worker.process import stand_in

T = TypeVar("T")


class ForkServer:
    """Runs the fork server, and starts it again if it is killed.

    This process owns the socket, so a request for a fork waits there while the fork server imports
    vLLM or is replaced.
    """

    def __init__(self, folder: Path, environment: Mapping[str, str], log: Path) -> None:
        self._folder = folder
        self._environment = dict(environment) | preload.libraries()
        self._log = log
        self._requests = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._requests.bind(str(folder / stand_in.SOCKET))
        self._watched, self._lifeline = os.pipe()
        self._is_stopped = False
        self._process: psutil.Popen | None = None
        self._keeper = threading.Thread(target=self._keep_running, daemon=True, name="fork-server")
        self._keeper.start()

    def _keep_running(self) -> None:
        files = (self._requests.fileno(), self._watched)
        command = [sys.executable, "-m", "tsvllm.worker.process.forked", *map(str, files)]
        with self._requests, self._log.open("ab") as output:
            while not self._is_stopped:
                self._process = psutil.Popen(
                    [*command, self._folder / stand_in.REFUSAL],
                    cwd=self._folder,
                    env=self._environment,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    pass_fds=files,
                    start_new_session=True,
                )
                if self._process.wait() not in (-SIGKILL, -SIGTERM):
                    break  # it would end in the same way again, so workers are spawned from now on
        os.close(self._watched)

    def write_stand_in(self) -> str:
        """The program to give TorchServe as its Python."""
        root = str(Path(tsvllm.__file__).parents[1])
        code = f"import sys; sys.path.append({root!r}); import {stand_in.__name__} as s; s.main()"
        words = shlex.join([sys.executable, "-I", "-S", "-c", code, str(self._folder)])
        program = self._folder / "python"
        program.write_bytes(os.fsencode(f'#!/bin/sh\nexec {words} "$@"\n'))
        program.chmod(0o700)
        if os.access(program, os.X_OK):
            return str(program)
        problem = f"no program may run from {self._folder}"
        print(f"Workers are spawned and not forked: {problem}.", file=sys.stderr)
        return sys.executable

    def call(self, function: Callable[[], T]) -> T:
        """Blocks while a new process runs a picklable function."""
        with (
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as server,
            self._log.open("ab") as output,
            suppress(forks.NoFork),
        ):
            if not server.connect_ex(str(self._folder / stand_in.SOCKET)):
                return forks.call(server, pickle.dumps(function), output.fileno())
        return call_in_child(function)

    def descendants(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            return self._process.children(recursive=True) if self._process else []
        return []

    def stop(self) -> None:
        self._is_stopped = True
        os.close(self._lifeline)
        self._keeper.join()
