"""Tells the worker which exception ended its engine, since vLLM does not pass that on."""

import logging
import os
import re
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

VARIABLE = "TSVLLM_ENGINE_FAULTS"
IN_HOST_CACHE = "in the host cache, "
_MAX_BYTES = 1024
# vLLM raises these in one process after the true cause in another.
_ONLY_A_CONSEQUENCE = re.compile(r"[Ss]ee (the )?(root cause|stack trace)|: cancelled$")
_HOST_CACHE_CODE = re.compile(r"/tsvllm/.*/(host_cache|block_copies)\.py$")
# vLLM logs this when a call, such as the load of an adapter, fails and the engine lives on.
_SURVIVED = "Invocation of "


class Mailbox:
    """The worker's end: a nameless file, which its descendants reach through /proc."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - open for the process's life
        os.environ[VARIABLE] = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"

    def read(self) -> str:
        """The latest exception since it was emptied, or nothing."""
        return os.pread(self._file.fileno(), _MAX_BYTES, 0).decode(errors="ignore")

    def take(self) -> str:
        cause = self.read()
        self._file.truncate(0)
        return cause


def report_logged_exceptions() -> None:
    """In the engine, writes each logged exception to the worker's mailbox.

    It wraps the record factory, since a logging handler would be lost when vLLM sets its logging up
    again.
    """
    mailbox = Path(os.environ[VARIABLE])
    make_record = logging.getLogRecordFactory()

    def make_and_report(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        is_worker = str(os.getpid()) in mailbox.parts[2:3]
        if record.levelno >= logging.ERROR and record.exc_info and not is_worker:
            error = record.exc_info[1]
            cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
            frames = traceback.walk_tb(record.exc_info[2])
            if any(_HOST_CACHE_CODE.search(frame.f_code.co_filename) for frame, _ in frames):
                cause = IN_HOST_CACHE + cause
            if str(record.msg).startswith(_SURVIVED):
                cause = ""
            if error and not _ONLY_A_CONSEQUENCE.search(cause):
                with suppress(OSError):  # on another machine there is no such file
                    mailbox.write_bytes(cause.encode(errors="replace")[:_MAX_BYTES])
        return record

    logging.setLogRecordFactory(make_and_report)
