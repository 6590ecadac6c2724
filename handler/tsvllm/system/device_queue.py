"""Makes the starts, sleeps and wakes on one device take turns, across a server's workers.

An engine sizes its cache by the memory that is free while it starts.
"""

import asyncio
import fcntl
from collections.abc import AsyncIterator, Iterable
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import IO
from urllib.parse import quote


@asynccontextmanager
async def turn_on(devices: Iterable[str], folder: Path) -> AsyncIterator[None]:
    with ExitStack() as held:
        for device in sorted(devices):  # one order for all, so that no two wait for each other
            lock = held.enter_context((folder / f"{quote(device, safe='')}.lock").open("w"))
            while not _try_lock(lock):
                await asyncio.sleep(0.02)
            held.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # a forked child shares the lock
        yield


def _try_lock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
