"""Treats SIGTERM and SIGHUP as Ctrl-C, so that the servers are stopped and the results kept."""

import asyncio
import signal
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import uvloop

Result = TypeVar("Result")
_STOPS = (signal.SIGTERM, signal.SIGHUP)


@contextmanager
def _handling(numbers: tuple[int, ...], handler: Callable[[int, Any], None]) -> Iterator[None]:
    wanted = [n for n in numbers if signal.getsignal(n) != signal.SIG_IGN]  # nohup ignores some
    before = {number: signal.signal(number, handler) for number in wanted}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


@contextmanager
def stops_as_interrupts() -> Iterator[None]:
    """Later signals are ignored: `timeout` sends two, and the second would cut the clean-up."""
    seen = []

    def interrupt(number: int, _: Any) -> None:
        seen.append(number)
        if len(seen) == 1:
            raise KeyboardInterrupt

    with _handling(_STOPS, interrupt):
        yield


def run_interruptibly(work: Coroutine[Any, Any, Result]) -> Result:
    """Runs a coroutine that a signal cancels, and raises that signal again afterwards.

    A KeyboardInterrupt would be lost if it landed in a protocol's callback, as uvloop swallows it.
    """
    received: list[int] = []

    async def run() -> Result:
        task, loop = asyncio.ensure_future(work), asyncio.get_running_loop()

        def cancel(number: int, _: Any) -> None:
            received.append(number)
            loop.call_soon_threadsafe(task.cancel)

        with _handling((signal.SIGINT, *_STOPS), cancel):
            return await task

    try:
        return uvloop.run(run())
    finally:
        if received:
            signal.raise_signal(received[0])
