"""Progress on stderr: one line that is rewritten on a terminal, and a rare line in a log."""

import shutil
import sys
import time

_LOG_INTERVAL_S = 30
_CLEAR = "\r\x1b[K"


class _Clock:
    last_line = time.monotonic()


def say(text: str) -> None:
    _Clock.last_line = time.monotonic()
    print(_CLEAR * sys.stderr.isatty() + text, file=sys.stderr, flush=True)


def status(text: str) -> None:
    if sys.stderr.isatty():
        width = shutil.get_terminal_size().columns - 1
        print(_CLEAR + text[:width], end="", file=sys.stderr, flush=True)
    elif time.monotonic() - _Clock.last_line > _LOG_INTERVAL_S:
        say(text)
