"""The worker's socket: one reader, and one writer that merges what is ready into one write."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import cast

from tsvllm.protocol import Message
from tsvllm.worker.torchserve import wire

# A burst is admitted in groups, so that the engine starts on the first while we admit the next.
JOBS_AT_ONCE = 8


class Connection(asyncio.Protocol):
    def __init__(
        self, on_job: Callable[[wire.Job], None], goes_first: Callable[[], Message | None]
    ) -> None:
        """`goes_first` is asked before each write, for a message to send ahead of the replies."""
        self._loop = asyncio.get_running_loop()
        self._on_job = on_job
        self._decoder = wire.Decoder()
        self._jobs: deque[wire.Job] = deque()
        self._ready: list[bytes] = []
        self._goes_first = goes_first
        self.closed: asyncio.Future[Exception | None] = self._loop.create_future()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._jobs += self._decoder.feed(data)
        self._hand_on()

    def _hand_on(self) -> None:
        for _ in range(min(len(self._jobs), JOBS_AT_ONCE)):
            self._on_job(self._jobs.popleft())
        if self._jobs:
            self._transport.pause_reading()  # the plugin bounds what we have not read
            self._loop.call_soon(self._hand_on)
        else:
            self._transport.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set_result(exc)

    def send(self, prediction: bytes) -> None:
        if not self._ready:
            self._loop.call_soon(self.flush)
        self._ready.append(prediction)

    def tell(self, message: Message) -> None:
        """A frame with no predictions, which only our plugin understands."""
        self.flush()
        self._write(wire.frame((), message.encode()))

    def flush(self) -> None:
        first = self._goes_first()  # it may add to what is ready
        ready, self._ready = self._ready, []
        if first:
            self._write(b"".join((wire.frame((), first.encode()), *wire.frames(ready))))
        elif ready:
            self._write(b"".join(wire.frames(ready)))

    def _write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)
