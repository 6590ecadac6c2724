"""Keeps the event loop off the cores to which vLLM has bound a model that runs on the CPU.

The engine's scheduler spins on the others, so the kernel sees no idle core and picks any. Each time
that it runs our loop on one of the model's cores, the whole step waits.
"""

import asyncio
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil

_ALLOWED = os.sched_getaffinity(0)
# A new thread inherits its creator's CPU affinity, but a hook's slow work should have every core.
_POOL = ThreadPoolExecutor(initializer=os.sched_setaffinity, initargs=(0, _ALLOWED))


def avoid_those_of(engine: Iterable[psutil.Process]) -> None:
    """Call this on the loop. Only its thread moves, so the next engine still gets every core."""
    free = set(_ALLOWED)
    for process in engine:
        with suppress(psutil.Error, OSError):
            for thread in process.threads():
                if (bound := os.sched_getaffinity(thread.id)) != _ALLOWED:
                    free -= bound
    os.sched_setaffinity(0, free or _ALLOWED)
    asyncio.get_running_loop().set_default_executor(_POOL)
