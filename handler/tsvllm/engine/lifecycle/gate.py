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
        self.last_left = time.monotonic()
        # Stays true when a request has given up waiting, so that its retry finds the model loaded.
        self.is_wanted = False
        self._lifecycle = lifecycle
        self._model_name = model_name
        self.on_waiter: list[Callable[[], None]] = []
        self._waiters: dict[asyncio.Future[None], None] = {}

    @property
    def waiting(self) -> int:
        return len(self._waiters)

    async def enter(self, patience_s: float) -> None:
        """Returns once the gate is open. The caller must then `leave`."""
        if self.is_open:
            self.running += 1
            return
        if self._lifecycle.state is State.FAILED:
            raise self.refusal()
        loop = asyncio.get_running_loop()
        waiter: asyncio.Future[None] = loop.create_future()
        self._waiters[waiter] = None
        timer = loop.call_later(max(patience_s, 0), self._give_up, waiter)
        for listener in self.on_waiter:
            listener()
        try:
            await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled() and not waiter.exception():
                self.leave()  # it was let in as its client left
            raise
        finally:
            timer.cancel()
            self._waiters.pop(waiter, None)

    def leave(self) -> None:
        self.running -= 1
        self.last_left = time.monotonic()

    def refusal(self) -> Refusal:
        state, cause = self._lifecycle.state, self._lifecycle.cause
        problem = f"The engine of {self._model_name} {_PHRASES.get(state, 'is loading')}"
        problem += f": {cause}" if state is State.FAILED else "."
        return Refusal("not_ready", problem, 503, retry_s=5)

    def _give_up(self, waiter: "asyncio.Future[None]") -> None:
        if not waiter.done():
            self.is_wanted = True
            waiter.set_exception(self.refusal())

    def release(self, is_open: bool) -> None:
        """Ends every wait: the requests pass if the gate is now open, and are refused if not."""
        self.is_open, self.is_wanted, self.last_left = is_open, False, time.monotonic()
        waiters, self._waiters = self._waiters, {}
        for waiter in (each for each in waiters if not each.done()):
            if is_open:
                # Counted here, so that the engine cannot be unloaded before the request has run.
                self.running += 1
                waiter.set_result(None)
            else:
                waiter.set_exception(self.refusal())
