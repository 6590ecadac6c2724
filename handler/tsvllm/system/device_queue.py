"""Makes the starts, sleeps and wakes on one device take turns, across a server's workers.

An engine sizes its cache by the memory that is free while it starts.
"""

from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from urllib.parse import quote

from filelock import AsyncFileLock


class DeviceQueue:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @asynccontextmanager
    async def lock(self, devices: Iterable[str]) -> AsyncIterator[None]:
        async with AsyncExitStack() as held:
            for device in sorted(devices):  # one order for all, so that no two wait for each other
                file = self._folder / f"{quote(device, safe='')}.lock"
                await held.enter_async_context(AsyncFileLock(file, run_in_executor=False))
            yield
