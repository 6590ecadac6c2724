"""Finds the other replicas of this model, to lend them our engine and to borrow one of theirs."""

import asyncio
import hashlib
import os
import random
import socket
import struct
from pathlib import Path

import psutil

from tsvllm.engine.lifecycle.states import Lifecycle
from tsvllm.engine.requests.loans import BorrowedEngine, Loan
from tsvllm.engine.service import Service
from tsvllm.protocol import State
from tsvllm.worker.process.setup import log
from tsvllm.worker.replica import Replica
from tsvllm.worker.torchserve import host

_ASK_EVERY_S = 0.1


class Siblings:
    def __init__(
        self, replica: Replica, service: Service, lifecycle: Lifecycle, front_end: socket.socket
    ) -> None:
        self._service = service
        self._lifecycle = lifecycle
        self._keeper = service.requests
        # The folder is shared by the workers of this server, and perhaps by other servers'. A
        # socket's path may have only 107 bytes, so it is reached through a file descriptor.
        self._folder = Path(f"/proc/self/fd/{os.open(host.lock_folder(), os.O_RDONLY)}")
        credentials = front_end.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        # Another version may have other weights, and another server has other clients.
        model = (struct.unpack("3i", credentials)[0], replica.name, replica.version)
        self._group = f"engine-{hashlib.sha256(ascii(model).encode()).hexdigest()[:16]}"
        self._own = self._folder / f"{self._group}.{os.getpid()}"
        self._state_changed = asyncio.Event()
        lifecycle.listeners.append(self._state_changed.set)

    async def run(self) -> None:
        if self._folder.stat().st_uid != os.getuid():
            log.warning("the workers' folder is another user's, so replicas lend no engines")
            return
        for path in self._folder.glob("engine-*.*"):
            if not psutil.pid_exists(int(path.suffix[1:])):
                path.unlink(missing_ok=True)  # a worker is killed, and cannot remove its own
        # uvloop closes a server that nothing refers to.
        self._listener = await asyncio.start_unix_server(self._lend, self._own)
        while True:
            await self._state_changed.wait()
            self._state_changed.clear()
            while self._keeper.has_lost_engine:
                if self._keeper.could_borrow and (engine := await self._borrow()):
                    await self._keeper.run_on(engine)
                await asyncio.sleep(_ASK_EVERY_S)

    async def _borrow(self) -> BorrowedEngine | None:
        paths = [path for path in self._folder.glob(f"{self._group}.*") if path != self._own]
        for path in random.sample(paths, len(paths)):
            if engine := await BorrowedEngine.at(path):
                return engine
        return None

    async def _lend(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        service = self._service
        is_ready = self._lifecycle.state is State.READY
        if is_ready and service.app and service.features.is_on("resume"):
            await Loan(
                reader, writer, self._keeper.client, service.app.models.lora_requests
            ).serve()
        writer.close()
