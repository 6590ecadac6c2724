"""Holds the requests that find no engine in a worker.

With the plugin there are hardly any, since it sends requests only to a worker that is ready.
"""

import asyncio
import time
from collections.abc import Callable

from tsvllm.engine.lifecycle.states import Lifecycle
from tsvllm.guards import Refusal
from tsvllm.protocol import State

_PHRASES = {
    State.REBUILDING: "is being rebuilt",
    State.DRAINING: "is finishing its requests before it unloads",
    State.FAILED: "gave up",
}


class Gate:
    def __init__(self, lifecycle: Lifecycle, model_name: str) -> None:
        self.is_open = False
        # Requests that have passed and not yet left.
        self.running = 0
        self.waiting = 0
        self.last_left = time.monotonic()
        # Stays true when a request has given up waiting, so that its retry finds the model loaded.
        self.is_wanted = False
        self._lifecycle = lifecycle
        self._model_name = model_name
        self.on_waiter: list[Callable[[], None]] = []
        # All that wait share this. Its result says whether they may pass.
        self._released: asyncio.Future[bool] | None = None

    async def enter(self, patience_s: float) -> None:
        """Returns once the gate is open. The caller must then `leave`."""
        has_failed = self._lifecycle.state is State.FAILED
        if not self.is_open and (has_failed or not await self._wait(patience_s)):
            raise self.refusal()
        self.running += 1

    async def _wait(self, patience_s: float) -> bool:
        released = self._released = self._released or asyncio.Future()
        self.waiting += 1
        try:
            for listener in self.on_waiter:
                listener()
            await asyncio.wait([released], timeout=patience_s)
        finally:
            self.waiting -= 1
        self.is_wanted |= not released.done()
        return released.done() and released.result()

    def leave(self) -> None:
        self.running -= 1
        self.last_left = time.monotonic()

    def refusal(self) -> Refusal:
        state, cause = self._lifecycle.state, self._lifecycle.cause
        problem = f"The engine of {self._model_name} {_PHRASES.get(state, 'is loading')}"
        problem += f": {cause}" if state is State.FAILED else "."
        return Refusal("not_ready", problem, 503, retry_s=5)

    def release(self, is_open: bool) -> None:
        """Ends every wait: the requests pass if the gate is now open, and are refused if not."""
        self.is_open, self.is_wanted, self.last_left = is_open, False, time.monotonic()
        if self._released:
            self._released.set_result(is_open)
            self._released = None
