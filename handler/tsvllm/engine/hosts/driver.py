"""One remote engine's process on the head. It ends when the engine does, or its machine is silent.

Ray takes a minute to give up on a machine that is frozen or cut off, so we ask the engine's agent
for news all the time. The agent is a process of its own, and answers during a long prefill too.
"""

import os
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from tsvllm.engine.hosts import check, messages
from tsvllm.engine.hosts.base import Cause
from tsvllm.engine.hosts.pool import Pool
from tsvllm.errors import TsvllmError

_SILENCE_S = 4
_TICK_S = 0.25
_LOOK_AT_POOL_EVERY_S = 2
# Ray lowers the CPU priority of its workers, and the engine would inherit that from its agent.
_AT_NORMAL_PRIORITY = {"env_vars": {"RAY_worker_niceness": "0"}}


class Driver:
    def __init__(self, worker: Connection) -> None:
        self._worker = worker
        self._sending = threading.Lock()

    def run(self) -> NoReturn:
        order: messages.Order = self._worker.recv()
        try:
            self._ray = ray = check.connect(order.address)
            from tsvllm.engine.hosts.agent import Agent
            from tsvllm.engine.hosts.reservation import Reservation

            threading.Thread(target=self._describe_pool, args=[order.pool], daemon=True).start()
            threading.Thread(target=self._obey, daemon=True).start()
            self._reservation = held = Reservation(order)
        except TsvllmError as error:
            self._end(Cause(str(error)))
        devices = {order.devices_variable: ",".join(held.device_ids)} if held.device_ids else {}
        options = check.on_machine(held.node) | {"runtime_env": _AT_NORMAL_PRIORITY}
        self._agent = ray.remote(Agent).options(**options).remote(devices)
        cause = self._follow(check.MACHINE_TIMEOUT_S)
        if not cause:
            names = [f"{held.node}-{each}" for each in held.device_ids or ["cpu"]]
            self._send(messages.Found(held.host_name, ray.util.get_node_ip_address(), names))
        while not cause:
            cause = self._follow(_SILENCE_S)
        if cause.is_loss:
            order.pool.note_loss(held.node)
        self._end(cause)

    def _follow(self, patience_s: float) -> Cause | None:
        """Passes on the agent's next news. Gives the cause if the engine is no more."""
        ray, name, asked = self._ray, self._reservation.host_name, self._agent.news.remote()
        # Ticks are counted, and not seconds, since it may be this machine that stood still.
        if not any(ray.wait([asked], timeout=_TICK_S)[0] for _ in range(int(patience_s / _TICK_S))):
            return Cause(f"its machine, {name}, was silent for {patience_s} s", is_loss=True)
        try:
            news: messages.News = ray.get(asked)
        except ray.exceptions.RayError as error:
            print(error, file=sys.stderr, flush=True)
            return Cause(f"Ray lost its machine, {name}, or our agent there", is_loss=True)
        sys.stdout.buffer.write(news.output)
        sys.stdout.flush()
        self._send(news._replace(output=b""))
        return Cause(news.exception) if news.has_ended else None

    def _obey(self) -> None:
        with suppress(EOFError, OSError):
            while message := self._worker.recv():
                if message == messages.LEND:
                    self._reservation.lend()
                elif message == messages.TAKE_BACK:
                    self._send(self._reservation.take_back())
                else:
                    self._agent.start.remote(message)
        os._exit(1)

    def _describe_pool(self, pool: Pool) -> None:
        while True:
            pool.look()
            time.sleep(_LOOK_AT_POOL_EVERY_S)

    def _send(self, message: Any) -> None:
        with self._sending:
            self._worker.send(message)

    def _end(self, cause: Cause) -> NoReturn:
        with suppress(OSError):
            self._send(cause)
        os._exit(1)


if __name__ == "__main__":
    Driver(Connection(int(sys.argv[1]))).run()
