"""The Ray actor that runs one engine as its child, on the machine that was found for it."""

import os
import pickle
import select
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil

from tsvllm.engine.hosts import messages
from tsvllm.engine.inside import faults
from tsvllm.engine.lifecycle import preload
from tsvllm.system import machine
from tsvllm.system.processes import resident_bytes

_HEARTBEAT_S = 0.25
_MEASURE_EVERY_S = 2
# If the head asks for no heartbeat for this long, it has given up on the engine, since its own
# timeout is shorter.
_ABANDONED_AFTER_S = 8


class Agent:
    def __init__(self, devices: dict[str, str]) -> None:
        self._devices = devices
        self._faults = faults.Mailbox()
        self._engine: psutil.Popen | None = None
        self._output, self._engines_output = os.pipe()
        cards = machine.nvidia_devices(",".join(devices.values())).values() if devices else []
        self._sizes = messages.Heartbeat(device_bytes=sum(card.total_bytes for card in cards))
        self._measured_at = 0.0
        self._silent_s = 0
        threading.Thread(target=self._end_when_abandoned, daemon=True).start()

    def start(self, start: messages.Start) -> None:
        watched, _ = os.pipe()  # the engine ends itself when our end closes, so it dies with us
        own = dict(os.environ)
        # Ray gives its workers one thread, unless the machine's own environment says otherwise.
        if not _set_on_machine("OMP_NUM_THREADS"):
            own.pop("OMP_NUM_THREADS", None)
        self._engine = psutil.Popen(
            [sys.executable, "-u", "-m", "tsvllm.engine.hosts.on_node.remote_engine", str(watched)],
            env=start.environment | own | self._devices | preload.libraries(),
            stdin=subprocess.PIPE,
            stdout=self._engines_output,
            stderr=self._engines_output,
            pass_fds=[watched],
        )
        with suppress(BrokenPipeError), self._engine.stdin as order:
            pickle.dump(start.pickles, order)

    def heartbeat(self) -> messages.Heartbeat:
        self._silent_s = 0
        has_ended = self._engine is not None and self._engine.poll() is not None
        has_output = select.select([self._output], [], [], 0 if has_ended else _HEARTBEAT_S)[0]
        output = os.read(self._output, 1 << 16) if has_output else b""
        self._measure()
        return self._sizes._replace(
            output=output, has_ended=has_ended, exception=self._faults.read()
        )

    def _measure(self) -> None:
        if self._engine and time.monotonic() > self._measured_at + _MEASURE_EVERY_S:
            self._measured_at, free = time.monotonic(), machine.cpu().free_bytes
            with suppress(psutil.Error):
                resident = resident_bytes([self._engine, *self._engine.children(recursive=True)])
                self._sizes = self._sizes._replace(resident_bytes=resident, free_ram_bytes=free)

    def _end_when_abandoned(self) -> None:
        while self._silent_s < _ABANDONED_AFTER_S:
            time.sleep(1)
            self._silent_s += 1
        os._exit(1)


def _set_on_machine(variable: str) -> bool:
    """Our parent is Ray's own process, which has the environment of `ray start`."""
    with suppress(psutil.Error):
        return variable in psutil.Process(os.getppid()).environ()
    return False
