"""Sets up the worker's process: its group, its keeper, and the one way for our log lines out."""

import logging
import os
import subprocess
import sys
import tempfile
import threading
import time

from tsvllm.worker.process import guardian as keeper

log = logging.getLogger("tsvllm")


class _Lines(logging.Formatter):
    """One record, one line, whatever a client put in it. A traceback follows behind a prefix."""

    def format(self, record: logging.LogRecord) -> str:
        message = keeper.one_line(record.getMessage()[:3000])
        if record.name.startswith("ts.metrics"):
            return message
        trace = self.formatException(record.exc_info).split("\n") if record.exc_info else []
        lines = [keeper.PREFIX + keeper.one_line(line[:1000]) for line in trace]
        return "\n".join([f"tsvllm {record.levelname} {message}", *lines])


class Leash:
    def __init__(self) -> None:
        self._front_end = os.getppid()
        self._cause = tempfile.TemporaryFile()  # noqa: SIM115 - open for the process's life
        os.setpgid(0, 0)
        sys.stdout.flush()
        sys.stderr.flush()
        self._log_fd = os.dup(1)
        self._output, to_keeper = os.pipe()
        os.dup2(to_keeper, 1)
        os.dup2(to_keeper, 2)
        os.close(to_keeper)
        handler = logging.StreamHandler(
            os.fdopen(self._log_fd, "w", encoding="utf-8", errors="replace")
        )
        handler.setFormatter(_Lines())
        for logger in (log, logging.getLogger("ts.metrics")):
            logger.handlers, logger.propagate = [handler], False
            logger.setLevel(logging.INFO)
        threading.Thread(target=self._keep_a_keeper, daemon=True, name="keeper").start()

    def _keep_a_keeper(self) -> None:
        fd = self._cause.fileno()
        while True:
            subprocess.run(
                [
                    sys.executable,
                    "-I",
                    "-S",
                    keeper.__file__,
                    *map(str, (os.getpid(), self._front_end, fd)),
                ],
                stdin=self._output,
                stdout=self._log_fd,
                stderr=subprocess.DEVNULL,
                pass_fds=[fd],
                start_new_session=True,
                check=False,
            )
            time.sleep(0.1)

    def take_cause(self) -> str:
        """The last exception that the engine's processes logged. vLLM does not pass it on."""
        cause = os.pread(self._cause.fileno(), keeper.CAUSE_BYTES, 0)
        self._cause.truncate(0)
        return cause.decode(errors="ignore").strip()
