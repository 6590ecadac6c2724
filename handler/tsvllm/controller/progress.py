"""Follows the server's log, and shows the lines that a person at the terminal wants."""

import os
import re
import shutil
import sys
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import TextIO

from tsvllm.errors import TsvllmError

_QUIET_S = 15
_LINE = re.compile(r"\S+ (?P<level>[A-Z]+) (?P<text>.*)")
_VLLM_PREFIX = re.compile(r"\| (\(\w+ pid=\d+\) )*(\w+ [\d-]+ [\d:]+ \[\S+\] )?")
_MILESTONES = re.compile(
    r"Resolved architecture|Starting to load model|downloading weights|Loading weights took"
    r"|torch.compile t|KV cache size|Graph capturing finished|init engine"
)


def say(text: str, to: TextIO | None = None) -> None:
    """A terminal or a pipe that has closed must not end the server, nor cut a drain short."""
    to = to or sys.stderr
    try:
        print(text, file=to, flush=True)
    except OSError:
        # Python would try the text again as it exits, and fail the command for that.
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), to.fileno())


class Progress:
    def __init__(self, log: Path, verbose: bool) -> None:
        self._log = log
        self._verbose = verbose
        self._has_warned = False
        self._offset = log.stat().st_size if log.exists() else 0
        self._began = self._last_said = time.monotonic()

    def step(self, text: str) -> None:
        self._last_said = time.monotonic()
        say(f"[{self._last_said - self._began:4.0f} s] {text}")

    def record(self, text: str) -> None:
        """Writes a line of our own to the log, as the server would."""
        stamp = datetime.now().isoformat(timespec="milliseconds").replace(".", ",")
        try:
            self._log.parent.mkdir(exist_ok=True)
            with self._log.open("a", encoding="utf-8", errors="replace") as file:
                file.write(f"{stamp} INFO serve: {' '.join(text.splitlines())}\n")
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
        self.follow(loading=True)
        return TsvllmError(f"{cause}\nThe log is {self._log}" if self._log.exists() else cause)

    def follow(self, loading: bool) -> None:
        for line in self._new_lines():
            match = _LINE.match(line)
            text = match["text"] if match else line
            plain = _VLLM_PREFIX.sub("", text, count=1)
            if self._verbose:
                say(line)
            elif not loading:
                is_warning = match and match["level"] != "INFO" and not text.startswith("| ")
                if is_warning or text.startswith(("tsvllm ", "access ", "change ")):
                    say(line[:500])
            elif text.startswith("tsvllm INFO access "):
                continue
            elif text.startswith("tsvllm INFO ") or _MILESTONES.search(plain):
                self.step(plain.removeprefix("tsvllm INFO ")[:160])
        if loading and time.monotonic() - self._last_said > _QUIET_S:
            self.step("still loading (a first run also downloads and compiles)")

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
