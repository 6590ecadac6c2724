"""One engine: its processes, and vLLM's client for them."""

import asyncio
import multiprocessing
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import psutil

from tsvllm.engine.features import EngineLost as EngineLost
from tsvllm.engine.hosts.base import Placement
from tsvllm.engine.inside.figures import Figures
from tsvllm.engine.lifecycle import connector
from tsvllm.system.processes import kill_all, wait_until_gone

T = TypeVar("T")
_STOP_TIMEOUT_S = 30
_CALL_TIMEOUT_S = 300
_POLL_S = 0.25
# The queues between an engine and its ranks, which a killed engine leaves in shared memory.
_QUEUE_FILES = "/dev/shm/psm_*"
_PROCESS_NAMES = ("EngineCore", "VLLM_DP_Coordinator")
# Threads of our own, since stuck hooks can fill the default pool. The builder's thread never
# ends, because the kernel can tie a child's life to the thread that started it.
_BUILDER = ThreadPoolExecutor(1, "engine-builder")
_CHORES = ThreadPoolExecutor(4, "engine-chores")


class EngineProcess:
    def __init__(self, placement: Placement, engine_id: str) -> None:
        self.placement = placement
        self._id = engine_id
        self.client: Any = None
        self.processes: set[psutil.Process] = set()
        self.has_slept = self.has_figures = False
        self.figures = Figures()
        self.adapter_ids: set[int] = set()
        self._earlier_shared_files = set(Path("/").glob(_QUEUE_FILES[1:]))
        self._shared_files: set[Path] = set()
        self._probe: asyncio.Future[Any] | None = None
        self._silent_s = 0.0
        self._last_check = self._last_probe = time.monotonic()

    async def start(self, make_client: Callable[[], Any], timeout_s: float) -> None:
        """Runs `make_client` on a thread. If that fails, `stop` leaves no process."""
        earlier = set(multiprocessing.active_children())

        def build() -> Any:
            with self.placement.starting():
                return make_client()

        building = asyncio.get_running_loop().run_in_executor(_BUILDER, build)
        try:
            await asyncio.wait_for(self._follow(building, earlier), timeout_s)
            self.client = building.result()
        except BaseException:
            # The thread cannot be stopped, and may yet start a process.
            self._abandoned = asyncio.ensure_future(self._follow(building, earlier, kill=True))
            raise

    async def _follow(
        self, building: "asyncio.Future[Any]", earlier: set[Any], kill: bool = False
    ) -> None:
        """Notes the engine's processes, and no others: a hook may have started some too."""
        while True:
            ended = building.done()
            if not (ended and building.exception()):
                for child in set(multiprocessing.active_children()) - earlier:
                    if child.name.startswith(_PROCESS_NAMES):
                        with suppress(psutil.Error):
                            self.processes.add(psutil.Process(child.pid))
            self._note_descendants()
            if kill:
                kill_all(self.processes)
            if ended:
                return
            await asyncio.wait([building], timeout=_POLL_S)

    def _note_descendants(self) -> None:
        """Once a process is dead, its children and its files can no longer be found from it."""
        for process in list(self.processes):
            with suppress(psutil.Error):
                self.processes.update(process.children(recursive=True))
                opened = (Path(file.path) for file in process.open_files())
                self._shared_files.update(each for each in opened if each.match(_QUEUE_FILES))

    @property
    def is_silent(self) -> bool:
        return self._silent_s > 1

    def fault(self, stall_s: float) -> str | None:
        """Why the engine counts as dead, if it does. Call this often.

        The engine answers a probe between any two steps, whether or not it has work or output.
        """
        if self.client.resources.engine_dead:
            return "the engine's process exited"
        now = time.monotonic()
        # A long gap between calls means that our own event loop was blocked, which is not the
        # engine's fault.
        elapsed, self._last_check = min(now - self._last_check, 1), now
        if self._probe and not self._probe.done():
            self._silent_s += elapsed
        elif now - self._last_probe > min(1, stall_s / 4):
            self._silent_s, self._last_probe = 0, now
            self._probe = asyncio.ensure_future(self._ask())
            self._probe.add_done_callback(lambda probe: probe.cancelled() or probe.exception())
        if self._silent_s > stall_s:
            return f"the engine made no progress for {stall_s:g} s (limits.engine_stall_s)"
        return None

    async def _ask(self) -> None:
        if self.has_figures:  # of several data-parallel ranks, these are the first one's
            self.figures = Figures(**await self.client.call_utility_async("tsvllm_figures"))
        else:
            await self.client.call_utility_async("is_sleeping")

    async def unless_lost(self, work: Awaitable[T], timeout_s: float = _CALL_TIMEOUT_S) -> T:
        """Awaits work that calls vLLM's client. Raises EngineLost if the engine dies or freezes.

        The client by itself would wait for ever, or raise an error that hides the death.
        """
        answer = asyncio.ensure_future(work)
        deadline = time.monotonic() + timeout_s
        try:
            while not (await asyncio.wait([answer], timeout=0.1))[0]:
                if self.client.resources.engine_dead or time.monotonic() > deadline:
                    raise EngineLost("the engine stopped answering")
            if self.client.resources.engine_dead and answer.exception():
                raise EngineLost("the engine died") from answer.exception()
            return answer.result()
        finally:
            answer.cancel()

    async def call(self, method: str, *args: Any) -> Any:
        """Calls one of the methods that `inside/report.py` adds to the engine."""
        return await self.unless_lost(self.client.call_utility_async(method, *args))

    def memory_bytes(self, is_asleep: bool) -> int:
        return self.placement.memory_bytes(self.processes, is_asleep)

    async def last_exception(self) -> str:
        return (await self.placement.cause_of_end()).text

    async def stop(self) -> None:
        """Frees the device. It kills the engine outright, since a hung one would ignore SIGTERM."""
        self._note_descendants()
        kill_all(self.processes)
        self.placement.close()
        if self._probe:
            self._probe.cancel()
        if self.client is not None:
            _CHORES.submit(self.client.shutdown)
        await off_the_loop(wait_until_gone, set(self.processes), _STOP_TIMEOUT_S)
        connector.remove_files(self._id)
        for file in self._shared_files - self._earlier_shared_files:
            file.unlink(missing_ok=True)


async def off_the_loop(function: Callable[..., T], *args: Any) -> T:
    return await asyncio.get_running_loop().run_in_executor(_CHORES, function, *args)


def summary(error: Exception) -> str:
    if callable(errors := getattr(error, "errors", None)):  # pydantic wraps vLLM's own checks
        return "; ".join(
            ": ".join([*map(str, each["loc"]), each["msg"].removeprefix("Value error, ")])
            for each in errors()
        )
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
