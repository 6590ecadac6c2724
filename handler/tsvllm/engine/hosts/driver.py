"""The process on the head that stands for one remote engine, and ends when that engine is lost.

Ray takes a minute to give up on a machine that is frozen or cut off, so we ask the engine's agent
for heartbeats. The agent is a process of its own, so it answers during a long prefill too.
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
_REFRESH_POOL_EVERY_S = 2
# Ray lowers the CPU priority of its workers, and the engine would inherit that from its agent.
_AT_NORMAL_PRIORITY = {"env_vars": {"RAY_worker_niceness": "0"}}


class Driver:
    def __init__(self, worker: Connection) -> None:
        self._worker = worker
        self._sending = threading.Lock()

    def run(self) -> NoReturn:
        request: messages.PlacementRequest = self._worker.recv()
        try:
            self._ray = ray = check.connect(request.address)
            from tsvllm.engine.hosts.on_node.agent import Agent
            from tsvllm.engine.hosts.reservation import Reservation

            threading.Thread(target=self._keep_pool_fresh, args=[request.pool], daemon=True).start()
            threading.Thread(target=self._read_from_worker, daemon=True).start()
            self._reservation = held = Reservation(request)
        except TsvllmError as error:
            self._end(Cause(str(error)))
        devices = {request.devices_variable: ",".join(held.device_ids)} if held.device_ids else {}
        options = check.on_machine(held.node) | {"runtime_env": _AT_NORMAL_PRIORITY}
        self._agent = ray.remote(Agent).options(**options).remote(devices)
        cause = self._relay_heartbeat(check.MACHINE_TIMEOUT_S)
        if not cause:
            names = [f"{held.node}-{each}" for each in held.device_ids or ["cpu"]]
            self._send(messages.Placed(held.host_name, ray.util.get_node_ip_address(), names))
        while not cause:
            cause = self._relay_heartbeat(_SILENCE_S)
        if cause.is_loss:
            request.pool.note_loss(held.node)
        self._end(cause)

    def _relay_heartbeat(self, timeout_s: float) -> Cause | None:
        """Passes the agent's next heartbeat to the worker. If the engine has ended, returns why."""
        ray, name, asked = self._ray, self._reservation.host_name, self._agent.heartbeat.remote()
        # Short waits are counted in place of the clock, so that a pause of the head itself does
        # not look like silence from the other machine.
        if not any(ray.wait([asked], timeout=_TICK_S)[0] for _ in range(int(timeout_s / _TICK_S))):
            return Cause(f"its machine, {name}, was silent for {timeout_s} s", is_loss=True)
        try:
            heartbeat: messages.Heartbeat = ray.get(asked)
        except ray.exceptions.RayError as error:
            print(error, file=sys.stderr, flush=True)
            return Cause(f"Ray lost its machine, {name}, or our agent there", is_loss=True)
        sys.stdout.buffer.write(heartbeat.output)
        sys.stdout.flush()
        self._send(heartbeat._replace(output=b""))
        return Cause(heartbeat.exception) if heartbeat.has_ended else None

    def _read_from_worker(self) -> None:
        with suppress(EOFError, OSError):
            while message := self._worker.recv():
                if message == messages.RELEASE:
                    self._reservation.release()
                elif message == messages.REACQUIRE:
                    self._send(self._reservation.reacquire())
                else:
                    self._agent.start.remote(message)
        os._exit(1)

    def _keep_pool_fresh(self, pool: Pool) -> None:
        while True:
            pool.refresh()
            time.sleep(_REFRESH_POOL_EVERY_S)

    def _send(self, message: Any) -> None:
        with self._sending:
            self._worker.send(message)

    def _end(self, cause: Cause) -> NoReturn:
        with suppress(OSError):
            self._send(cause)
        os._exit(1)


if __name__ == "__main__":
    Driver(Connection(int(sys.argv[1]))).run()
