"""Drives one replica through its states. Recovery, standby and loading on demand are moves here."""

import asyncio
import logging
import time
from collections.abc import Sized
from contextlib import suppress
from typing import Protocol

from tsvllm.config import Config
from tsvllm.engine.lifecycle.gate import Gate
from tsvllm.engine.lifecycle.process import EngineLost, EngineProcess
from tsvllm.engine.lifecycle.standby import Engines, Sleeper, Standby
from tsvllm.engine.lifecycle.states import Lifecycle
from tsvllm.errors import ConfigError, KeyPath, RequestError, TsvllmError
from tsvllm.guards import Refusal
from tsvllm.protocol import State

log = logging.getLogger("tsvllm")

POLL_S = 0.1
MAX_BACKOFF_S = 30
# How long a replica stays `failed`, at first and at most. It doubles with each failure.
REST_S, MAX_REST_S = 15, 600


class Requests(Protocol):
    """The requests that an engine has been given. `engine.service.Service` is the real one."""

    @property
    def open(self) -> int: ...

    async def attach(self, engine: EngineProcess) -> None: ...

    def detach(self) -> None: ...

    async def engine_died(self) -> None: ...

    async def fail_all(self, error: RequestError) -> None: ...


class Supervisor:
    def __init__(
        self, config: Config, engines: Engines, sleeper: Sleeper, requests: Requests
    ) -> None:
        self.lifecycle = Lifecycle()
        self.gate = Gate(self.lifecycle, config.served_names[0])
        self.standby = Standby(engines, sleeper) if config.standby else None
        self.engine: EngineProcess | None = None
        self.last_fault = ""
        self.key_at_fault: KeyPath = ()
        # With the plugin we load and unload only when ordered to. Without it we decide alone.
        self.has_plugin = False
        # The worker's open requests. Those that are still in a hook have yet to reach the gate.
        self.admitted: Sized = ()
        self._config = config
        self._engines = engines
        self._sleeper = sleeper
        self._requests = requests
        self._order = 0
        self._must_load = self._must_unload = False
        self._rest_s = REST_S
        self._woken = asyncio.Event()
        self.gate.on_waiter.append(self._woken.set)

    @property
    def state(self) -> State:
        return self.lifecycle.state

    @property
    def idle_s(self) -> float:
        return 0 if self._is_busy() else time.monotonic() - self.gate.last_left

    def _is_busy(self) -> bool:
        return bool(self.gate.running or self.gate.waiting or self._requests.open)

    @property
    def last_obeyed(self) -> int:
        """The number of the latest order whose effect shows in the state."""
        is_pending = self._must_load or (self._must_unload and self.state is State.READY)
        return self._order - is_pending

    def obey(self, number: int, load: bool) -> None:
        if number != self._order:
            self._order = number
            is_away = self.state in (State.UNLOADED, State.ASLEEP)
            self._must_load = load and (is_away or self.state is State.DRAINING)
            self._must_unload = not (load or is_away)
            self._woken.set()

    async def load(self) -> None:
        """Goes from `unloaded` or `asleep` to `ready` or `failed`. Raises the cause if it fails."""
        self._must_load = self._must_unload = False
        self.lifecycle.move(State.LOADING)
        began, self.key_at_fault = time.monotonic(), ()
        # A load that was killed is retried only for an on-demand model. For any other, the command
        # that waits for the load reports the kill, since memory has most likely run out and would
        # again.
        tries = 1 + self._config.limits.engine_retries * self._config.on_demand
        try:
            if not await self._wake():
                await self._load_afresh(tries)
            await self._become_ready()
        except TsvllmError as error:
            self.key_at_fault = error.key if isinstance(error, ConfigError) else ()
            await self._fail(str(error))
            raise
        log.info("the engine has loaded in %.1f s", time.monotonic() - began)

    async def run(self) -> None:
        while True:
            state = self.state
            if state is State.FAILED:
                await self._rest_and_retry()
            elif state in (State.READY, State.DRAINING):
                await self._watch_engine()
            else:
                await self._watch_demand()
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._woken.wait(), POLL_S)
            self._woken.clear()

    async def _watch_engine(self) -> None:
        assert self.engine is not None
        stall_s = self._config.limits.engine_stall_s
        if fault := self.engine.fault(stall_s):
            await self._recover(fault)
        elif self.state is State.DRAINING:
            if self._must_load:
                self._must_load = False
                self.lifecycle.move(State.READY)
            elif not (self._is_busy() or self.admitted):
                await self._unload()
        elif self._must_unload or self._has_expired():
            self.lifecycle.move(State.DRAINING)
            self._woken.set()
        elif self.standby:
            await self.standby.keep_ready(stall_s)

    def _has_expired(self) -> bool:
        decides_alone = self._config.on_demand and not self.has_plugin
        return decides_alone and not self.admitted and self.idle_s > self._config.keep_alive_s

    async def _watch_demand(self) -> None:
        if self.engine and (fault := self.engine.fault(self._config.limits.engine_stall_s)):
            self.last_fault = f"while asleep, {fault}"
            await self._stop_engine()
            self.lifecycle.move(State.UNLOADED)
        is_wanted = self.gate.waiting or self.gate.is_wanted or self._requests.open
        if self._must_load or (is_wanted and not self.has_plugin):
            with suppress(TsvllmError):  # the state has the cause
                await self.load()

    async def _wake(self) -> bool:
        if self.engine and not await self._sleeper.wake(self.engine):
            await self._stop_engine()
        return self.engine is not None

    async def _load_afresh(self, tries: int) -> None:
        for attempt in range(1, tries + 1):
            try:
                self.engine = await (self.standby or self._engines).start()
                return
            except EngineLost as error:
                if attempt == tries:
                    raise
                log.error("load %d of %d failed: %s", attempt, tries, error)

    async def _become_ready(self) -> None:
        assert self.engine is not None
        await self._requests.attach(self.engine)
        self._rest_s = REST_S
        interrupted_drain = self._must_unload and self.state is State.REBUILDING
        self._must_load = False
        self.gate.release(is_open=True)
        self.lifecycle.move(State.DRAINING if interrupted_drain else State.READY)

    async def _unload(self) -> None:
        assert self.engine is not None
        self.gate.is_open = False
        self._requests.detach()
        if self.standby:
            await self.standby.discard()
        if not await self._sleeper.sleep(self.engine):
            await self._stop_engine()
        self._must_unload = False
        log.info("the engine sleeps" if self.engine else "the engine is stopped")
        self.lifecycle.move(State.ASLEEP if self.engine else State.UNLOADED)

    async def _recover(self, fault: str) -> None:
        # The plugin holds new requests from now on. Those that it has sent already pass the gate
        # and are put on record, and so can carry on at another replica's engine.
        self.gate.is_open = self.has_plugin
        await self._requests.engine_died()
        if not self._config.limits.hold_s:
            await self._requests.fail_all(engine_stopped())
        assert self.engine is not None
        detail = await self.engine.last_exception()
        self.last_fault = f"{fault}: {detail}" if detail else fault
        self.lifecycle.move(State.REBUILDING, self.last_fault)
        log.error("the engine died: %s", self.last_fault)
        await self._rebuild(self._config.limits.engine_retries)

    async def _rebuild(self, tries: int) -> None:
        give_up = asyncio.ensure_future(self._give_up_on_open_requests())
        try:
            await self._stop_engine()
            self.engine = await self.standby.take() if self.standby else None
            cause = self.last_fault
            for attempt in range(0 if self.engine else tries):
                await asyncio.sleep(min(2**attempt - 1, MAX_BACKOFF_S))
                try:
                    self.engine = await self._engines.start()
                    break
                except TsvllmError as error:
                    cause = str(error)
                    log.error("rebuild %d of %d failed: %s", attempt + 1, tries, error)
        finally:
            give_up.cancel()
        if self.engine:
            await self._become_ready()
            log.info("the engine is rebuilt")
        else:
            log.error("gave up after %d tries to rebuild the engine (limits.engine_retries)", tries)
            await self._fail(cause)

    async def _give_up_on_open_requests(self) -> None:
        await asyncio.sleep(self._config.limits.hold_s)
        while True:  # one that had passed the gate may reach the engine's client later
            await self._requests.fail_all(engine_stopped())
            await asyncio.sleep(POLL_S)

    async def _fail(self, cause: str) -> None:
        self.last_fault, self._must_unload, self._must_load = cause, False, False
        self.lifecycle.move(State.FAILED, cause)
        self.gate.release(is_open=False)
        await self._requests.fail_all(self.gate.refusal())

    async def _rest_and_retry(self) -> None:
        until = time.monotonic() + self._rest_s
        self._rest_s = min(2 * self._rest_s, MAX_REST_S)
        while time.monotonic() < until:
            await self._requests.fail_all(self.gate.refusal())
            await asyncio.sleep(POLL_S)
        if self._config.on_demand:
            self.lifecycle.move(State.UNLOADED)
        else:
            self.lifecycle.move(State.REBUILDING, self.last_fault)
            await self._rebuild(tries=1)

    async def _stop_engine(self) -> None:
        engine, self.engine = self.engine, None
        if engine:
            await engine.stop()


def engine_stopped() -> RequestError:
    problem = "The engine stopped during this request. It is being rebuilt; try again."
    return Refusal("not_ready", problem, 503, retry_s=5)
