"""The process of a server's fork server, and the first steps of each worker that it forks."""

import importlib
import logging
import os
import runpy
import socket
import sys
from pathlib import Path

from setproctitle import setproctitle

from tsvllm.engine.lifecycle import forking, preload
from tsvllm.system import forks
from tsvllm.system.processes import FORK_SERVER
from tsvllm.worker.process import setup


def main(requests: int, lifeline: int, refusal: Path) -> None:
    forks.die_with_writer(lifeline)
    sys.path.pop(0)  # our working folder, which `python -m` has put there
    try:
        preload.import_vllm()
        importlib.import_module("tsvllm.entry")
        reason = preload.why_not_share()
    except Exception as error:  # each worker then meets the same fault, and reports it in full
        reason = f"the import failed: {error}"
    if reason:
        refusal.write_text(" ".join(reason.split()))
        os._exit(1)
    setproctitle(f"{FORK_SERVER} for workers")
    forks.serve(socket.socket(fileno=requests))


def run_worker(
    arguments: list[str], folder: str, environment: dict[str, str], front_end: int, _: list[int]
) -> None:
    """Does what `python ts/model_service_worker.py` would."""
    os.setpgid(0, 0)
    os.chdir(folder)
    os.environ.update(environment | preload.variables())
    setup.forked_for = front_end
    added = environment.get("PYTHONPATH", "").split(os.pathsep)
    sys.path[:0] = [each for each in added if each and each not in sys.path]
    sys.argv, sys.orig_argv = arguments, [sys.executable, *arguments]
    forking.start_fork_server()  # now, since the user's handler file may start threads or CUDA
    logging.root.handlers.clear()  # TorchServe reads the worker's id from the handler that it adds
    importlib.import_module("numpy").random.seed()
    runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
