"""The worker's main loop: its socket to the front end, the plugin's orders and the heartbeat."""

import asyncio
import faulthandler
import socket
from typing import Any

from tsvllm.engine.exchange import JSON
from tsvllm.protocol import Control, Header, Usage
from tsvllm.worker import status
from tsvllm.worker.pipeline.admission import Admission, Handle
from tsvllm.worker.pipeline.backend import Backend
from tsvllm.worker.pipeline.call import Call
from tsvllm.worker.pipeline.reply import dumps
from tsvllm.worker.process.setup import log
from tsvllm.worker.replica import Replica
from tsvllm.worker.torchserve import host, wire
from tsvllm.worker.torchserve.connection import Connection

_NO_PLUGIN = (
    "tsvllm's front-end plugin is not loaded. Without it there are no root routes, a client that "
    "leaves is not cancelled, and a dead worker is not restarted. See `tsvllm flags`."
)


class Server:
    def __init__(self, replica: Replica, handle: Handle, timer: host.HandlerTimer) -> None:
        self.backend = Backend(replica)
        self._replica = replica
        self._timer = timer
        self._admission = Admission(replica, self.backend, handle, timer)
        self._has_plugin = False

    async def run(self, front_end: socket.socket) -> None:
        """Serves until the front end closes the socket."""
        loop = asyncio.get_running_loop()
        self._connection = Connection(self._on_job)
        await loop.connect_accepted_socket(lambda: self._connection, front_end)
        loop.call_later(2, lambda: None if self._has_plugin else log.warning(_NO_PLUGIN))
        supervisor, admission = self._replica.supervisor, self._admission
        chores = asyncio.gather(supervisor.run(), admission.watch_clocks(), self._beat())
        # A chore ends only by a fault, and then a new worker is the best remedy.
        waits: list[asyncio.Future[Any]] = [self._connection.closed, chores]
        done, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        if error := done.pop().result():
            log.warning("the front end's socket failed: %s", error)

    def _on_job(self, job: wire.Job) -> None:
        control = job.headers.get(Header.CONTROL)
        if control is None:
            self._on_call(Call(job, self._connection.send))
        elif control in (Control.CANCEL, Control.WITHDRAW):
            self._admission.cancel(job.id, client_left=control == Control.CANCEL)
        elif control in (Control.LOAD, Control.STEP_ASIDE):
            self._replica.supervisor.obey(int(job.headers.get(Header.ORDER, 0)), control)
            self._announce()
        elif control == Control.HELLO:
            self._meet_plugin(job.headers[Header.METRICS_MODE])

    def _on_call(self, call: Call) -> None:
        if not call.is_describe:
            self._admission.admit(call)
            return
        facts = {"in_flight": len(self._admission.in_flight), "plugin": self._has_plugin}
        call.reply.whole(200, JSON, dumps(status.describe(self._replica, self.backend) | facts))

    def _meet_plugin(self, metrics_mode: str) -> None:
        self._has_plugin = self._replica.supervisor.asks_for_room = True
        self._timer.keeps_only_latest = metrics_mode == "prometheus"
        self._admission.key_digests = []
        self._replica.announce = self._announce
        self._connection.news = self._usage

    def _announce(self) -> None:
        self._connection.announce(status.status(self._replica, self.backend))

    def _usage(self) -> Usage | None:
        tokens = self._replica.service.records.take_usage()
        return Usage(tokens) if tokens else None

    async def _beat(self) -> None:
        stall_s = self._replica.config.limits.worker_stall_s
        while True:
            # A thread outside the interpreter logs the stack, shortly before the plugin kills us.
            faulthandler.dump_traceback_later(0.75 * stall_s, file=2)
            await asyncio.sleep(min(1, stall_s / 8))
            self._replica.service.keep_reading()
            self._replica.service.records.charge_open()
            self._replica.announce()
