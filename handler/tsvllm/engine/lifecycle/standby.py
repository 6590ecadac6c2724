"""Keeps a second engine ready to take over: asleep on a GPU, idle on a CPU."""

import asyncio
import logging
import time
from typing import Protocol

from tsvllm.engine.lifecycle.process import EngineProcess
from tsvllm.errors import TsvllmError

log = logging.getLogger("tsvllm")

RETRY_AFTER_S = 60
NO_MEMORY = "none: there is not enough free memory to start one beside the engine that serves"


class Engines(Protocol):
    """Makes engines. `engine.lifecycle.launcher` has the real one."""

    async def start(self) -> EngineProcess:
        """Raises TsvllmError with the cause, and leaves no process behind if it does."""

    async def has_memory_for_another(self) -> bool: ...


class Sleeper(Protocol):
    """Moves engines off their devices and back. `lifecycle.sleep` has the real one."""

    def is_possible(self) -> bool: ...

    async def sleep(self, engine: EngineProcess) -> bool:
        """False if it cannot sleep here. It must then be stopped to free the device."""

    async def wake(self, engine: EngineProcess) -> bool: ...


class Standby:
    def __init__(self, engines: Engines, sleeper: Sleeper) -> None:
        self.status = "preparing"
        self._engines = engines
        self._sleeper = sleeper
        self._engine: EngineProcess | None = None
        self._is_asleep = False
        self._preparing: asyncio.Task[None] | None = None
        self._next_try = 0.0

    async def start(self) -> EngineProcess:
        """The engine to serve with. If two cannot be awake at once, the standby is made first."""
        first = await self._engines.start()
        if not self._sleeper.is_possible() or await self._engines.has_memory_for_another():
            return first
        if await self._sleeper.sleep(first):
            try:
                second = await self._engines.start()
            except TsvllmError as error:
                log.warning("no engine starts beside a sleeping standby: %s", error)
            else:
                self._engine, self._is_asleep, self.status = first, True, "ready"
                return second
        if await self._sleeper.wake(first):
            return first
        await first.stop()
        return await self._engines.start()

    async def keep_ready(self, stall_s: float) -> None:
        """Call this often while an engine serves."""
        if self._engine and (fault := self._engine.fault(stall_s)):
            log.warning("the standby died: %s", fault)
            await self.discard()
        if self._engine or self._preparing or time.monotonic() < self._next_try:
            return
        if await self._engines.has_memory_for_another():
            self.status = "preparing"
            self._preparing = asyncio.ensure_future(self._prepare())
        else:
            self._do_without(NO_MEMORY)

    async def take(self) -> EngineProcess | None:
        """The standby, awake. If one is still starting, we wait: a new engine would take longer."""
        if self._preparing:
            await self._preparing
        engine, self._engine = self._engine, None
        self.status, self._next_try = "preparing", 0
        if engine and self._is_asleep and not await self._sleeper.wake(engine):
            await engine.stop()
            return None
        return engine

    async def discard(self) -> None:
        if self._preparing:
            await self._preparing
        engine, self._engine, self.status = self._engine, None, "preparing"
        if engine:
            await engine.stop()

    async def _prepare(self) -> None:
        try:
            engine = await self._engines.start()
            self._is_asleep = await self._sleeper.sleep(engine)
            self._engine, self.status = engine, "ready"
            log.info("the standby is ready")
        except TsvllmError as error:
            self._do_without(f"none: it did not start: {error}")
        finally:
            self._preparing = None

    def _do_without(self, status: str) -> None:
        if status != self.status:
            log.warning("standby: %s. A dead engine will be rebuilt instead.", status)
        self.status, self._next_try = status, time.monotonic() + RETRY_AFTER_S
