"""Shows a person at the terminal what the server does: its events, and some lines of its log."""

import logging
import os
import re
import shutil
import signal
import sys
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import TextIO

from tsvllm.errors import TsvllmError

_QUIET_S = 15
_LINE = re.compile(r"\S+ (?P<level>[A-Z]+) (?P<text>.*)")
_OF_A_WORKER = re.compile(r"tsvllm (?P<level>[A-Z]+) (?P<text>.*)")
_VLLM_PREFIX = re.compile(r"\| (\(\w+ pid=\d+\) )*(\w+ [\d-]+ [\d:]+ \[\S+\] )?")
_MILESTONES = re.compile(
    r"Resolved architecture|Starting to load model|downloading weights|Loading weights took"
    r"|torch.compile t|KV cache size|Graph capturing finished|init engine"
)
_LEVELS = {"INFO": "", "WARN": "warning: ", "WARNING": "warning: "}
_OURS = "serve: "


def say(text: str, to: TextIO | None = None) -> None:
    """A terminal or a pipe that has closed must not end the server, nor cut a drain short."""
    to = to or sys.stderr
    try:
        print(text, file=to, flush=True)
    except OSError:
        # Python would try the text again as it exits, and fail the command for that.
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), to.fileno())


def stop_signals() -> list[signal.Signals]:
    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGTERM, signal.SIGINT, *([] if is_under_nohup else [signal.SIGHUP])]


class Progress(logging.Handler):
    def __init__(self, log: Path, verbose: bool) -> None:
        super().__init__()
        self._log = log
        self._verbose = verbose
        self._is_loading = True
        self._has_warned = False
        self._offset = log.stat().st_size if log.exists() else 0
        self._began = self._last_said = time.monotonic()

    def show_own_log(self) -> None:
        """From now on, this process's own log records are shown and written to the log too."""
        for name in ("tsvllm", "uvicorn", "asyncio"):
            logging.getLogger(name).addHandler(self)
        logging.getLogger("tsvllm").setLevel(logging.INFO)

    def emit(self, record: logging.LogRecord) -> None:
        self.record(self.format(record), record.levelname)
        self._show(record.levelname, record.getMessage())

    def step(self, text: str) -> None:
        self._last_said = time.monotonic()
        seconds = f"[{self._last_said - self._began:4.0f} s]"
        plain = "".join(each if each.isprintable() else " " for each in text[:600])
        say(f"{seconds if self._is_loading else time.strftime('%H:%M:%S')} {plain}")

    def finish_loading(self) -> None:
        self.follow()
        self._is_loading = False

    def record(self, text: str, level: str = "INFO") -> None:
        """Writes a line of our own to the log, as the server would."""
        stamp = datetime.now().isoformat(timespec="milliseconds").replace(".", ",")
        try:
            self._log.parent.mkdir(exist_ok=True)
            with self._log.open("a", encoding="utf-8", errors="replace") as file:
                file.write(f"{stamp} {level} {_OURS}{' '.join(text.splitlines())}\n")
        except OSError as error:
            self._warn_of_log(error.strerror)

    def check_log(self) -> None:
        """Java says nothing when it cannot write."""
        with suppress(OSError):
            if not shutil.disk_usage(self._log).free:
                self._warn_of_log("the disk is full")

    def _warn_of_log(self, why: str | None) -> None:
        if not self._has_warned:
            self._has_warned = True
            say(f"warning: the log {self._log} cannot be written ({why}), so its lines are lost")

    def error(self, cause: str) -> TsvllmError:
        return TsvllmError(f"{cause}\nThe log is {self._log}" if self._log.exists() else cause)

    def follow(self) -> None:
        for line in self._new_lines():
            if not (match := _LINE.match(line)) or match["text"].startswith(_OURS):
                continue
            level, text = (_OF_A_WORKER.match(match["text"]) or match).group("level", "text")
            if self._verbose:
                say(line)
            elif not text.startswith("| "):
                is_ours = match["text"].startswith(("tsvllm ", "access ", "change "))
                # While a model loads, TorchServe's warnings only repeat what a worker has said.
                if is_ours or (level != "INFO" and not self._is_loading):
                    self._show(level, text)
            elif self._is_loading and _MILESTONES.search(text):
                self.step(_VLLM_PREFIX.sub("", text, count=1)[:160])
        if self._is_loading and time.monotonic() - self._last_said > _QUIET_S:
            self.step("still loading (a first run also downloads and compiles)")

    def _show(self, level: str, text: str) -> None:
        if not (self._is_loading and "access id=" in text):
            self.step(_LEVELS.get(level, "error: ") + text)

    def _new_lines(self) -> list[str]:
        try:
            with self._log.open("rb") as file:
                if (size := file.seek(0, 2)) < self._offset:  # it was rotated
                    self._offset = 0
                file.seek(self._offset)
                data = file.read(size - self._offset)
        except OSError:
            return []
        whole = data[: data.rfind(b"\n") + 1]
        self._offset += len(whole)
        return whole.decode(errors="replace").splitlines()
