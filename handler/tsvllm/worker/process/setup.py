"""Sets up the worker's process: its group, its monitor, and the one way for our log lines out."""

import logging
import os
import subprocess
import sys
import threading
import time
from functools import cache
from pathlib import Path

from tsvllm.system.processes import prepare_title
from tsvllm.worker.process import monitor

log = logging.getLogger("tsvllm")
# The JVM's id, if the fork server has made this worker, whose parent is then not the JVM.
forked_for = 0


def front_end_id() -> int:
    return forked_for or os.getppid()


class _Lines(logging.Formatter):
    """One record, one line, whatever a client put in it. A traceback follows behind a prefix."""

    def __init__(self, model: str) -> None:
        super().__init__()
        self._model = monitor.one_line(model)

    def format(self, record: logging.LogRecord) -> str:
        message = monitor.one_line(record.getMessage()[:3000])
        if record.name.startswith("ts.metrics"):
            return message
        trace = self.formatException(record.exc_info).split("\n") if record.exc_info else []
        lines = [monitor.PREFIX + monitor.one_line(line[:1000]) for line in trace]
        return "\n".join([f"tsvllm {record.levelname} {self._model}: {message}", *lines])


@cache
def set_up_process(model: str) -> None:
    """Gives the worker a process group of its own, and sends its output through the monitor."""
    prepare_title()
    os.setpgid(0, 0)
    # An engine may compile a kernel with the `ninja` of this environment.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    sys.stdout.flush()
    sys.stderr.flush()
    log_fd = os.dup(1)
    output, to_monitor = os.pipe()
    os.dup2(to_monitor, 1)
    os.dup2(to_monitor, 2)
    os.close(to_monitor)
    # TorchServe fails the next worker if this pipe closes late, so no forked child may hold it.
    os.register_at_fork(after_in_child=lambda: os.dup2(1, log_fd, inheritable=False))
    handler = logging.StreamHandler(os.fdopen(log_fd, "w", encoding="utf-8", errors="replace"))
    handler.setFormatter(_Lines(model))
    for logger in (log, logging.getLogger("ts.metrics")):
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.INFO)
    logging.getLogger("httpx").setLevel(logging.WARNING)
    # A forked worker's parent is not the JVM, so the monitor is not given one to watch. Such a
    # worker ends with the JVM by itself.
    arguments = (0 if forked_for else os.getppid(), output, log_fd)
    threading.Thread(target=_keep_a_monitor, args=arguments, daemon=True, name="monitor").start()


def _keep_a_monitor(front_end: int, output: int, log_fd: int) -> None:
    while True:
        subprocess.run(
            [sys.executable, "-I", "-S", monitor.__file__, str(os.getpid()), str(front_end)],
            stdin=output,
            stdout=log_fd,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            check=False,
        )
        time.sleep(0.1)
