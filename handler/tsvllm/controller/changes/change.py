"""One change to a server.

It runs in the controller, so a killed command cannot leave it half done.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Literal

from msgspec import Struct

from tsvllm.errors import ModelError, TsvllmError

log = logging.getLogger("tsvllm")


class ChangeRequest(Struct):
    """What a command asks for."""

    action: Literal["add", "upgrade", "remove", "load", "unload"]
    name: str = ""
    save: bool = False
    config_file: str = ""  # in the server's private folder
    version: str | None = None
    adapter: str = ""
    adapter_path: str | None = None


class ChangeStatus(Struct):
    """What a command is shown of its change."""

    steps: list[str] = []
    is_done: bool = False
    # What came of it, which is an error if the exit code is not 0.
    outcome: str = ""
    exit_code: int = 0


class Change:
    def __init__(self, work: Callable[["Change"], Awaitable[str]]) -> None:
        self.status = ChangeStatus()
        self._can_undo = True
        self._interruptions = 0
        self.task = asyncio.ensure_future(self._run(work))

    def step(self, text: str) -> None:
        self.status.steps.append(text)

    def commit(self) -> None:
        """Marks the point after which an interruption no longer undoes the change."""
        self._can_undo = False

    @property
    def is_hurried(self) -> bool:
        """Whether it is to stop waiting for open requests."""
        return self._interruptions > 1

    def interrupt(self) -> None:
        self._interruptions += 1
        if self._can_undo:
            self._can_undo = False  # or the undoing would be interrupted too
            self.task.cancel()

    async def _run(self, work: Callable[["Change"], Awaitable[str]]) -> None:
        status = self.status
        try:
            status.outcome = await work(self)
        except asyncio.CancelledError:
            status.outcome, status.exit_code = "interrupted", 1
        except (TsvllmError, OSError) as error:
            status.outcome = error.message if isinstance(error, ModelError) else str(error)
            status.exit_code = getattr(error, "exit_code", 1)
        except Exception as error:
            log.exception("a change failed")
            status.outcome, status.exit_code = f"the controller failed: {error!r}", 1
        status.is_done = True
