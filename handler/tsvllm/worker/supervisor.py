"""Keeps an engine alive: builds the first, notices a death or a hang, and builds the next."""

import asyncio
import copy
import gc
from collections.abc import Callable

from tsvllm.config import Config
from tsvllm.engine.build import Service, engine_arguments
from tsvllm.errors import TsvllmError
from tsvllm.worker.process.setup import log

_LOOK_EVERY_S = 0.1
_MAX_BACKOFF_S = 30
# Frequent young collections cost more than they free: a request's objects die by their counts.
_GC_THRESHOLDS = (50_000, 20, 20)


class Supervisor:
    def __init__(self, config: Config, take_cause: Callable[[], str]) -> None:
        self.state = "loading"
        self.cause = ""
        self.rebuilds = 0
        self.service: Service | None = None
        self._config = config
        self._take_cause = take_cause
        gc.set_threshold(*_GC_THRESHOLDS)  # first, since it also speeds up importing vLLM
        self._args = engine_arguments(config)

    async def build(self) -> None:
        """Raises TsvllmError with the real cause, and leaves no process behind if it does."""
        service = Service()
        self._take_cause()
        timeout_s = self._config.torchserve.get("startupTimeout", 1200)
        try:
            await asyncio.wait_for(service.start(copy.deepcopy(self._args)), timeout_s)
        except Exception as error:
            log.debug("the engine did not start", exc_info=True)
            await asyncio.sleep(2 * _LOOK_EVERY_S)  # lets the keeper read the engine's last words
            cause = self._take_cause() or _summary(error, timeout_s)
            await service.stop()
            raise TsvllmError(cause) from error
        self.service, self.state, self.cause = service, "ready", ""

    async def watch(self, changed: Callable[[], None]) -> None:
        """Returns only when the tries have run out."""
        while self.service is not None:
            await asyncio.sleep(_LOOK_EVERY_S)
            if fault := self.service.fault(self._config.limits.engine_stall_s):
                dead, self.service, self.state = self.service, None, "rebuilding"
                changed()
                await dead.stop()
                detail = self._take_cause()
                self.cause = f"{fault}: {detail}" if detail else fault
                log.error("the engine died: %s", self.cause)
                await self._rebuild()
                changed()

    async def _rebuild(self) -> None:
        tries = self._config.limits.engine_retries
        for attempt in range(tries):
            await asyncio.sleep(min(2**attempt - 1, _MAX_BACKOFF_S))
            try:
                await self.build()
            except TsvllmError as error:
                self.cause = str(error)
                log.error("rebuild %d of %d failed: %s", attempt + 1, tries, error)
            else:
                self.rebuilds += 1
                log.info("the engine is rebuilt")
                return
        self.state = "gave_up"
        log.error("gave up after %d tries to rebuild the engine (limits.engine_retries)", tries)


def _summary(error: Exception, timeout_s: float) -> str:
    if isinstance(error, asyncio.TimeoutError):
        return f"the engine did not start within {timeout_s} s (startupTimeout)"
    if callable(errors := getattr(error, "errors", None)):  # pydantic wraps vLLM's own checks
        return "; ".join(
            ": ".join([*map(str, each["loc"]), each["msg"].removeprefix("Value error, ")])
            for each in errors()
        )
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
