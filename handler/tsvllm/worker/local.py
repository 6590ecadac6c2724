"""A replica with engines of its own: vLLM's service, and what starts and watches each engine."""

import asyncio
import socket
import sys
from collections.abc import Callable, Sized
from dataclasses import asdict
from typing import Any

from tsvllm.config import Config
from tsvllm.engine.exchange import Outgoing
from tsvllm.engine.inside import faults, plugin
from tsvllm.engine.inside.figures import Figures
from tsvllm.engine.lifecycle import forking
from tsvllm.engine.lifecycle.launcher import Launcher
from tsvllm.engine.lifecycle.process import off_the_loop
from tsvllm.engine.lifecycle.supervisor import Supervisor
from tsvllm.engine.options import build
from tsvllm.engine.options.releases import installed_vllm
from tsvllm.engine.service import Service
from tsvllm.protocol import Order, State, Status
from tsvllm.redaction import without_secrets
from tsvllm.worker.download import Download
from tsvllm.worker.pipeline import routes
from tsvllm.worker.pipeline.backend import Backend
from tsvllm.worker.pipeline.call import Call
from tsvllm.worker.process.setup import log
from tsvllm.worker.replica import Replica
from tsvllm.worker.siblings import Siblings
from tsvllm.worker.torchserve import devices, host


class LocalReplica(Replica):
    def __init__(self, name: str, version: str, config: Config, gpu_id: int | None) -> None:
        """Imports vLLM and checks its options, but starts no engine."""
        devices.assign(config, gpu_id)
        if "vllm" not in sys.modules:
            log.info("importing vLLM")
        forking.enable(idle_threads=1)  # the thread that waits for the monitor
        super().__init__(name, version, config)
        mailbox = faults.Mailbox()
        plugin.enable()
        plugin.register()  # vLLM loaded its plugins before the mailbox was there
        args = build.engine_arguments(config)
        self._service = service = Service(config, args)
        self._launcher = Launcher(config, args, service, mailbox, host.lock_folder())
        self._supervisor = Supervisor(config, self._launcher, self._launcher.sleep, service)
        self.metrics.follow(self._figures)
        self._rebuilds = 0
        self._previous = self._supervisor.state
        self._supervisor.lifecycle.listeners.append(self._state_changed)
        self._backend = Backend(self, service, self._supervisor)
        self._download = Download(config)

    async def answer(self, call: Call, reply: Outgoing) -> None:
        await self._backend.run(call, reply)

    async def run(
        self, front_end: socket.socket, admitted: Sized, tell: Callable[[], None]
    ) -> None:
        supervisor = self._supervisor
        supervisor.admitted = admitted
        supervisor.lifecycle.listeners.append(tell)
        supervisor.gate.on_waiter.append(tell)
        siblings = Siblings(self, self._service, supervisor.lifecycle, front_end)
        await asyncio.gather(supervisor.run(), siblings.run(), self._each_second())

    async def _each_second(self) -> None:
        while True:
            await asyncio.sleep(1)
            self._service.requests.keep_reading()
            if self._supervisor.state is State.LOADING:
                await off_the_loop(self._download.update)

    async def obey(self, order: Order) -> None:
        await self._service.adapters.follow(order.adapters)
        self._supervisor.obey(order.number, order.load)

    def status(self) -> Status:
        supervisor, service, download = self._supervisor, self._service, self._download.progress
        state, engine = supervisor.state, supervisor.engine
        is_starting = state in (State.LOADING, State.REBUILDING)
        return Status(
            state=state,
            order=supervisor.last_obeyed,
            cause=supervisor.lifecycle.cause[:2000],
            key=list(supervisor.key_at_fault) if state is State.FAILED else [],
            step=(download or self._launcher.step) if is_starting else "",
            is_downloading=is_starting and bool(download),
            last_fault=supervisor.last_fault[:2000],
            adapters=service.adapters.names,
            routes=self.served,
            admin_routes=self.app.admin_routes if self.app else "",
            features=service.features.verdicts,
            ranks=service.ranks,
            running=supervisor.gate.running,
            waiting=supervisor.gate.waiting,
            **asdict(self._figures()),
            idle_s=round(supervisor.idle_s, 2),
            shares=self._launcher.host.shares(),
            host=engine.placement.host_name if engine else "",
            memory_bytes=engine.memory_bytes(state is State.ASLEEP) if engine else 0,
            standby=supervisor.standby.status if supervisor.standby else "",
        )

    def describe(self) -> dict[str, Any]:
        return {
            "engine_rebuilds": self._rebuilds,
            "fast_path": self._service.fast is not None,
            "vllm_version": installed_vllm(),
            "vllm_engine_config": without_secrets(self.config.engine),
            "engine": self._service.settings(),
        }

    async def load(self) -> None:
        await self._supervisor.load()

    def leave_to_plugin(self) -> None:
        self.has_plugin = self._supervisor.has_plugin = True

    def require_health(self) -> None:
        state = self._supervisor.state
        is_down = state in (State.REBUILDING, State.FAILED)
        if state is not State.READY and (is_down or not self.config.on_demand):
            raise self._supervisor.gate.refusal()

    def is_anyone_waiting(self) -> bool:
        engine, is_held = self._supervisor.engine, self._service.records.holds_any
        is_silent = engine is not None and engine.is_silent
        return self._supervisor.state is not State.READY or is_silent or is_held

    async def change_adapters(self, call: Call) -> str:
        if call.path == routes.LOAD_ADAPTER:
            return await self._service.adapters.add(call.payload)
        return self._service.adapters.remove(call.payload)

    def _figures(self) -> Figures:
        engine = self._supervisor.engine
        return (
            engine.figures if engine and self._supervisor.state is not State.ASLEEP else Figures()
        )

    def _state_changed(self) -> None:
        previous, self._previous = self._previous, self._supervisor.state
        self._service.host_cache.note_death(self._supervisor.lifecycle.cause)
        if previous is State.REBUILDING and self._supervisor.state is not State.FAILED:
            self._rebuilds += 1
            self.metrics.rebuilds.inc()
