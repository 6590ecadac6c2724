"""Treats SIGTERM and SIGHUP as Ctrl-C, so that the servers are stopped and the results kept."""

import signal
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from typing import Any

from anyio.from_thread import start_blocking_portal


@contextmanager
def stops_as_interrupts() -> Iterator[None]:
    def interrupt(*_: object) -> None:
        for number in stops:  # `timeout` sends two signals, and the second would cut the clean-up
            signal.signal(number, lambda *_: None)
        raise KeyboardInterrupt

    # Under nohup, SIGHUP is ignored, and must stay so.
    stops = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) != signal.SIG_IGN]
    before = {number: signal.signal(number, interrupt) for number in stops}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


def run_interruptibly(work: Awaitable[Any]) -> Any:
    """Runs `work` on another thread, and cancels it if this one is interrupted.

    On this thread, a KeyboardInterrupt could land in a protocol's callback, and be lost there.
    """
    with start_blocking_portal(backend_options={"use_uvloop": True}) as portal:
        return portal.call(lambda: work)
