"""The worker's main loop: its socket to the front end, the plugin's orders and the heartbeat."""

import asyncio
import faulthandler
import socket
from dataclasses import asdict
from typing import Any

import msgspec

from tsvllm import __version__
from tsvllm.engine.exchange import JSON
from tsvllm.protocol import Cancel, Control, Header, Hello, Message, Order, Revoked
from tsvllm.worker.pipeline.accounts import Accounts
from tsvllm.worker.pipeline.call import Call, Handle
from tsvllm.worker.pipeline.dispatcher import Dispatcher
from tsvllm.worker.pipeline.reply import dumps
from tsvllm.worker.process.setup import log
from tsvllm.worker.replica import Replica
from tsvllm.worker.torchserve import host, wire
from tsvllm.worker.torchserve.connection import Connection

_CONTROLS: msgspec.json.Decoder[Control] = msgspec.json.Decoder(Control)
_NO_PLUGIN = (
    "tsvllm's front-end plugin is not loaded. Without it there are no root routes, a client that "
    "leaves is not cancelled, and a dead worker is not restarted. See `tsvllm flags`."
)


class Server:
    def __init__(self, replica: Replica, handle: Handle, timer: host.HandlerTimer) -> None:
        self._replica = replica
        self._timer = timer
        self._accounts = Accounts(replica, replica.meter)
        self._dispatcher = Dispatcher(replica, handle, timer, self._tell)
        self._orders: asyncio.Queue[Order] = asyncio.Queue()

    async def run(self, front_end: socket.socket) -> None:
        """Serves until the front end closes the socket."""
        loop = asyncio.get_running_loop()
        self._connection = Connection(self._on_job, goes_first=self._usage)
        await loop.connect_accepted_socket(lambda: self._connection, front_end)
        self._replica.meter.report_soon = lambda: loop.call_soon(self._connection.flush)
        loop.call_later(2, lambda: None if self._replica.has_plugin else log.warning(_NO_PLUGIN))
        chores = asyncio.gather(
            self._replica.run(front_end, self._dispatcher.in_flight, self._send_status),
            self._dispatcher.watch_clocks(),
            self._obey_orders(),
            self._beat(),
        )
        # A background task ends only by a fault, and then a new worker is the best remedy.
        waits: list[asyncio.Future[Any]] = [self._connection.closed, chores]
        done, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        if error := done.pop().result():
            log.warning("the front end's socket failed: %s", error)

    def _on_job(self, job: wire.Job) -> None:
        dispatcher = self._dispatcher
        if Header.CONTROL not in job.headers:
            send = self._connection.send
            return self._on_call(Call(job, send, dispatcher.explain, self._accounts.reply_ended))
        match _CONTROLS.decode(job.headers[Header.CONTROL]):
            case Cancel():
                dispatcher.cancel(job.id)
                # Usage goes out ahead of each write, and a cancelled request writes nothing more.
                # So we flush, to report the tokens that it used.
                asyncio.get_running_loop().call_later(0.01, self._connection.flush)
            case Revoked():
                dispatcher.revoke(job.id)
            case Order() as order:
                self._orders.put_nowait(order)
            case Hello(metrics_mode):
                self._replica.leave_to_plugin()
                self._timer.keeps_only_latest = metrics_mode == "prometheus"
                dispatcher.checks_keys = False

    async def _obey_orders(self) -> None:
        while True:
            await self._replica.obey(await self._orders.get())
            self._send_status()

    def _on_call(self, call: Call) -> None:
        if not call.is_describe:
            self._dispatcher.admit(call)
            return
        config, now = self._replica.config, asdict(self._replica.status())
        facts = {
            **{key: now[key] for key in ("state", "cause", "routes", "standby", "features")},
            "names": [*config.served_names, *config.presets, *now["adapters"]],
            "tsvllm_version": __version__,
            "limits": asdict(config.limits),
            "in_flight": len(self._dispatcher.in_flight),
            "plugin": self._replica.has_plugin,
        }
        call.reply.whole(200, JSON, dumps(facts | self._replica.describe()))
        call.forget()

    def _tell(self, message: Message) -> None:
        if self._replica.has_plugin:
            self._connection.tell(message)

    def _send_status(self) -> None:
        self._tell(self._replica.status())

    def _usage(self) -> Message | None:
        usage, rows = self._accounts.settle()
        for row in rows if self._replica.has_plugin else ():
            head = wire.prediction_head(row.job, {Header.ROW: row.key}, row.status)
            self._connection.send(head + wire.blob(msgspec.json.encode(row)))
        return usage if self._replica.has_plugin else None

    async def _beat(self) -> None:
        stall_s = self._replica.config.limits.worker_stall_s
        while True:
            # A thread outside the interpreter logs the stack, shortly before the plugin kills us.
            faulthandler.dump_traceback_later(0.75 * stall_s, file=2)
            await asyncio.sleep(min(1, stall_s / 8))
            self._accounts.charge_open(self._dispatcher.in_flight.values())
            self._send_status()
