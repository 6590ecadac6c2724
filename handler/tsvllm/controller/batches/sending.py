"""Sends the lines that a batch has left, and writes each one's result."""

import asyncio
import json
import time
import uuid
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from tsvllm.controller.batches.lines import InputFile, Line, Plan
from tsvllm.controller.batches.places import Place, Places
from tsvllm.controller.batches.records import Batch
from tsvllm.controller.batches.results import Answer, Results
from tsvllm.controller.keys.table import KeyTable
from tsvllm.errors import TsvllmError
from tsvllm.protocol import Header

# Sends one request through the plugin: its model's name, the key's name, its headers and its body.
Ask = Callable[[str, str, dict[str, str], bytes], Awaitable[Answer]]
Result = TypeVar("Result")

PAUSE_S = 1.0
_MOST_BYTES_IN_FLIGHT = 32 * 1024 * 1024
_UNAVAILABLE = (502, 503, 504)
_TRIES = 5


@dataclass(frozen=True)
class Sending:
    """What all batches share."""

    ask: Ask
    places: Places
    keys: KeyTable
    disk: Executor  # one thread, so that results are written one at a time

    async def on_disk(self, work: Callable[[], Result]) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self.disk, work)


@dataclass
class _Queue:
    """A batch's lines for one model."""

    model: str
    lines: deque[Line]
    in_flight: int = 0
    # After a refusal that will pass, one line at a time tries again, from this moment on.
    try_again_at: float = 0
    tries: Counter[Line] = field(default_factory=Counter)

    @property
    def may_send(self) -> bool:
        is_paused = self.try_again_at and (self.in_flight or time.monotonic() < self.try_again_at)
        return bool(self.lines) and not is_paused


class KeyRevoked(Exception):
    pass


class Sender:
    def __init__(
        self, shared: Sending, batch: Batch, source: InputFile, results: Results, is_due: bool
    ) -> None:
        self._shared = shared
        self._batch = batch
        self._source = source
        self._results = results
        self._is_due = is_due
        self._tasks: set[asyncio.Task[None]] = set()
        self._bytes_in_flight = 0
        self._line_ended = asyncio.Event()
        self._fault: BaseException | None = None

    async def send(self, plan: Plan) -> None:
        """If it is cancelled, the lines in flight are too, and stay undone."""
        queues = [_Queue(model, deque(lines)) for model, lines in plan.lines_by_model.items()]
        try:
            while not self._fault and any(queue.lines or queue.in_flight for queue in queues):
                # One model at a time, so that models on demand do not take turns for each line.
                queue = next((queue for queue in queues if queue.may_send), None)
                if queue and self._bytes_in_flight < _MOST_BYTES_IN_FLIGHT:
                    await self._start_line(queue)
                else:
                    self._line_ended.clear()
                    timer = asyncio.get_running_loop().call_later(PAUSE_S, self._line_ended.set)
                    await self._line_ended.wait()
                    timer.cancel()
            if self._fault:
                raise self._fault
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _start_line(self, queue: _Queue) -> None:
        places = self._shared.places
        place = await places.take(self._batch, places.model_of(queue.model), self._is_due)
        line = queue.lines.popleft()
        queue.in_flight += 1
        self._bytes_in_flight += line.size
        task = asyncio.create_task(self._run_line(queue, line, place.model))
        self._tasks.add(task)
        task.add_done_callback(partial(self._end_line, queue, line, place))

    def _end_line(self, queue: _Queue, line: Line, place: Place, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        queue.in_flight -= 1
        self._bytes_in_flight -= line.size
        self._shared.places.give_back(place)
        self._fault = (None if task.cancelled() else task.exception()) or self._fault
        self._line_ended.set()

    async def _run_line(self, queue: _Queue, line: Line, model: str) -> None:
        batch = self._batch
        headers = {
            Header.METHOD: "POST",
            Header.PATH: batch.endpoint,
            Header.ID: (request_id := uuid.uuid4().hex),
            Header.BATCH: "due" if self._is_due else "spare",
            "content-type": "application/json",
        }
        custom_id, body = await self._shared.on_disk(partial(self._source.read, line))
        try:
            answer = await self._shared.ask(queue.model, batch.key, headers, body)
        except (TsvllmError, OSError) as error:
            return self._try_later(queue, line, str(error))
        if answer.status == 401 and self._key_is_gone():
            raise KeyRevoked
        if answer.status in _UNAVAILABLE and self._shared.places.is_ready(model):
            queue.tries[line] += 1  # the model serves, so this line may be the cause
        if answer.status in (429, *_UNAVAILABLE) and queue.tries[line] < _TRIES:
            return self._try_later(queue, line, _message_of(answer))
        while True:
            try:
                await self._shared.on_disk(
                    partial(self._results.add, custom_id, request_id, answer)
                )
                break
            except OSError as error:  # the answer is paid for, so it is kept
                queue.try_again_at = time.monotonic()
                batch.wait_for(f"The server cannot store results: {error.strerror}.")
                await asyncio.sleep(PAUSE_S)
        queue.try_again_at = 0
        batch.wait_for(None)

    def _try_later(self, queue: _Queue, line: Line, reason: str) -> None:
        queue.lines.append(line)
        queue.try_again_at = time.monotonic() + PAUSE_S
        self._batch.wait_for(reason)

    def _key_is_gone(self) -> bool:
        """A hook may answer one line with a 401 too."""
        key = self._shared.keys.get(self._batch.key)
        return 0 < key.expires_at <= time.time() if key else bool(self._batch.key)


def _message_of(answer: Answer) -> str:
    with suppress(ValueError, LookupError, TypeError):
        return str(json.loads(answer.body)["error"]["message"]).encode(errors="replace").decode()
    return f"The model answers with the status {answer.status}."
