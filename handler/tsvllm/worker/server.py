"""The worker's main loop: its socket to the front end, the plugin's orders and the heartbeat."""

import asyncio
import faulthandler
import json
import socket
from typing import Any

from tsvllm.engine.exchange import JSON
from tsvllm.engine.lifecycle.host_cache import Sharers
from tsvllm.protocol import Control, Header, Message
from tsvllm.worker import status
from tsvllm.worker.pipeline.accounts import Accounts
from tsvllm.worker.pipeline.backend import Backend
from tsvllm.worker.pipeline.call import Call, Handle
from tsvllm.worker.pipeline.dispatcher import Dispatcher
from tsvllm.worker.pipeline.reply import dumps
from tsvllm.worker.process.setup import log
from tsvllm.worker.replica import Replica
from tsvllm.worker.siblings import Siblings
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
        self._accounts = Accounts(replica, self.backend.meter)
        self._dispatcher = Dispatcher(
            replica,
            self.backend,
            handle,
            timer,
            tell_plugin=self._tell,
            send_status=self._send_status,
        )
        self._has_plugin = False
        replica.supervisor.lifecycle.listeners.append(self._send_status)
        # If we die, the plugin suspects no request once it has heard that they all just waited.
        replica.supervisor.gate.on_waiter.append(self._send_status)

    async def run(self, front_end: socket.socket) -> None:
        """Serves until the front end closes the socket."""
        loop = asyncio.get_running_loop()
        siblings = Siblings(self._replica, host.lock_folder(), front_end)
        self._connection = Connection(self._on_job, goes_first=self._usage)
        await loop.connect_accepted_socket(lambda: self._connection, front_end)
        self.backend.meter.report_soon = lambda: loop.call_soon(self._connection.flush)
        # A forked worker can load before the plugin has found its socket. Under `serve` there is a
        # plugin for sure, so the heartbeat begins unasked and makes up for a missed load reply.
        self._has_plugin = self._replica.supervisor.asks_for_room
        loop.call_later(2, lambda: None if self._has_plugin else log.warning(_NO_PLUGIN))
        supervisor, dispatcher = self._replica.supervisor, self._dispatcher
        chores = asyncio.gather(
            supervisor.run(), dispatcher.watch_clocks(), siblings.run(), self._beat()
        )
        # A chore ends only by a fault, and then a new worker is the best remedy.
        waits: list[asyncio.Future[Any]] = [self._connection.closed, chores]
        done, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        if error := done.pop().result():
            log.warning("the front end's socket failed: %s", error)

    def _on_job(self, job: wire.Job) -> None:
        control, dispatcher = job.headers.get(Header.CONTROL), self._dispatcher
        if control is None:
            send = self._connection.send
            self._on_call(Call(job, send, dispatcher.explain, self._accounts.reply_ended))
        elif control in (Control.CANCEL, Control.WITHDRAW):
            dispatcher.cancel(job.id, client_left=control == Control.CANCEL)
            # No reply follows that would make the connection ask for what the request has cost.
            asyncio.get_running_loop().call_later(0.01, self._connection.flush)
        elif control == Control.REVOKED:
            dispatcher.revoke(job.id)
        elif control == Control.REFUSE:
            dispatcher.refuse(job.headers[Header.DIGEST])
        elif control in (Control.LOAD, Control.STEP_ASIDE):
            self._replica.host_cache.sharers = Sharers(*json.loads(job.headers[Header.SHARERS]))
            self._replica.supervisor.obey(int(job.headers.get(Header.ORDER, 0)), control)
            self._send_status()
        elif control == Control.HELLO:
            self._has_plugin = self._replica.supervisor.asks_for_room = True
            self._timer.keeps_only_latest = job.headers[Header.METRICS_MODE] == "prometheus"
            dispatcher.checks_keys = False

    def _on_call(self, call: Call) -> None:
        if not call.is_describe:
            self._dispatcher.admit(call)
            return
        facts = {"in_flight": len(self._dispatcher.in_flight), "plugin": self._has_plugin}
        call.reply.whole(200, JSON, dumps(status.describe(self._replica, self.backend) | facts))
        call.forget()

    def _tell(self, message: Message) -> None:
        if self._has_plugin:
            self._connection.tell(message)

    def _send_status(self) -> None:
        if self._has_plugin:
            self._connection.tell(status.status(self._replica, self.backend))

    def _usage(self) -> Message | None:
        usage = self._accounts.settle()
        return usage if self._has_plugin else None

    async def _beat(self) -> None:
        stall_s = self._replica.config.limits.worker_stall_s
        while True:
            # A thread outside the interpreter logs the stack, shortly before the plugin kills us.
            faulthandler.dump_traceback_later(0.75 * stall_s, file=2)
            await asyncio.sleep(min(1, stall_s / 8))
            self._replica.service.requests.keep_reading()
            self._accounts.charge_open(self._dispatcher.in_flight.values())
            self._send_status()
            if finished := self._accounts.take_finished():
                self._tell(finished)
