"""Follows the server's log, and shows the lines that a person at the terminal wants."""

import re
import sys
import time
from pathlib import Path

from tsvllm.deploy.serve.admin import LoadFailed, WorkerCrashed
from tsvllm.errors import TsvllmError

_QUIET_S = 15
_LOG_DELAY_S = 3  # on a busy machine, the JVM logs a worker's last words after its death
_LINE = re.compile(r"\S+ (?P<level>[A-Z]+) (?P<text>.*)")
_VLLM_PREFIX = re.compile(r"\| (\(\w+ pid=\d+\) )*(\w+ [\d-]+ [\d:]+ \[\S+\] )?")
_MILESTONES = re.compile(
    r"Resolved architecture|Starting to load model|downloading weights|Loading weights took"
    r"|torch.compile t|KV cache size|Graph capturing finished|init engine"
)
_EXCEPTION = re.compile(r"[\w.]*(Error|Exception)\b: .*")


def say(text: str) -> None:
    try:
        print(text, file=sys.stderr, flush=True)
    except OSError:
        return  # a closed terminal must not cut a drain short


class Progress:
    def __init__(self, log: Path, verbose: bool) -> None:
        self._last_exception = ""
        self._log = log
        self._verbose = verbose
        self._offset = log.stat().st_size if log.exists() else 0
        self._began = self._last_said = time.monotonic()

    def step(self, text: str) -> None:
        self._last_said = time.monotonic()
        say(f"[{self._last_said - self._began:4.0f} s] {text}")

    def follow(self, loading: bool) -> None:
        for line in self._new_lines():
            match = _LINE.match(line)
            text = match["text"] if match else line
            plain = _VLLM_PREFIX.sub("", text, count=1)
            # After a failed import, TorchServe fails again on a built-in handler of that name.
            if _EXCEPTION.fullmatch(plain) and "ts.torch_handler" not in plain:
                self._last_exception = plain
            if self._verbose:
                say(line)
            elif not loading:
                is_warning = match and match["level"] != "INFO" and not text.startswith("| ")
                if is_warning or text.startswith(("tsvllm ", "access ")):
                    say(line[:500])
            elif text.startswith("tsvllm INFO ") or _MILESTONES.search(plain):
                self.step(plain.removeprefix("tsvllm INFO ")[:160])
        if loading and time.monotonic() - self._last_said > _QUIET_S:
            self.step("still loading (a first run also downloads and compiles)")

    def explain(self, name: str, failure: LoadFailed) -> TsvllmError:
        """A worker that crashed gave no cause, but the log may have its exception."""
        cause, deadline = str(failure), time.monotonic() + _LOG_DELAY_S
        while time.monotonic() < deadline:
            time.sleep(0.2)
            self.follow(loading=True)
            if not isinstance(failure, WorkerCrashed):
                break
            if self._last_exception:
                cause = f"{name} did not load: {self._last_exception}"
                break
        return TsvllmError(f"{cause}\nThe log is {self._log}" if self._log.exists() else cause)

    def _new_lines(self) -> list[str]:
        try:
            with self._log.open("rb") as file:
                if file.seek(0, 2) < self._offset:  # it was rotated
                    self._offset = 0
                file.seek(self._offset)
                data = file.read()
        except FileNotFoundError:
            return []
        whole = data[: data.rfind(b"\n") + 1]
        self._offset += len(whole)
        return whole.decode(errors="replace").splitlines()
