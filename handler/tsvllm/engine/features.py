"""Which of our additions to vLLM are on, and why each of the others is off.

No version number decides that. Each feature passes a check of its own on the installed vLLM, in
`engine/checks/`, and a failed check turns off only that feature.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from tsvllm.errors import TsvllmError

log = logging.getLogger("tsvllm")


class Broken(Exception):
    """A check has failed. The message says how, to follow the words "X is off:"."""


class EngineLost(TsvllmError):
    """The engine was killed or froze, and gave no reason of its own. Another may do better."""


def reason_of(error: Exception) -> str:
    text = " ".join(str(error).split())[:400]
    return text if isinstance(error, Broken) else f"its check met {type(error).__name__}: {text}"


class Features:
    """The features of one worker. One that is off stays off, and keeps the first reason given."""

    def __init__(self) -> None:
        self.verdicts: dict[str, bool | str] = {}
        # Whether the engine strips our metadata (`inside/notes.py`) from each request. If it does
        # not, none may be sent.
        self.engine_reads_notes = False

    def is_on(self, name: str) -> bool:
        """False until its check has passed."""
        return self.verdicts.get(name) is True

    @property
    def off(self) -> dict[str, str]:
        return {name: why for name, why in self.verdicts.items() if isinstance(why, str)}

    def turn_on(self, name: str) -> None:
        self.verdicts.setdefault(name, True)

    def turn_off(self, name: str, reason: str) -> None:
        """Turns a feature off with a warning, since the user would expect it to work."""
        if name not in self.off:
            log.warning("%s is off: %s", name, reason)
        self.leave_off(name, reason)

    def leave_off(self, name: str, reason: str) -> None:
        """Turns a feature off with no warning, since the user or the model has no use for it."""
        if name not in self.off:
            self.verdicts[name] = reason

    @contextmanager
    def checking(self, name: str) -> Iterator[None]:
        """Any exception in the block turns the feature off. With none, it is on."""
        with self.trying(name):
            yield
            self.turn_on(name)

    @contextmanager
    def trying(self, name: str) -> Iterator[None]:
        """Any exception in the block turns the feature off."""
        try:
            yield
        except EngineLost:
            raise
        except Exception as error:
            log.debug("the check of %s failed", name, exc_info=True)
            self.turn_off(name, reason_of(error))
