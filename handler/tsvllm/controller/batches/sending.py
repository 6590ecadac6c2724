"""Sends the requests that a batch has left, and writes each one's result."""

import asyncio
import time
import uuid
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial

from tsvllm.controller.batches.input_file import Backlog, InputFile, Span
from tsvllm.controller.batches.records import Batch
from tsvllm.controller.batches.results import Results, model_in
from tsvllm.controller.batches.slots import Slot, Slots
from tsvllm.controller.keys.table import KeyTable
from tsvllm.controller.models.messages import Answer
from tsvllm.errors import ModelError, TsvllmError
from tsvllm.protocol import Header

# Sends one request through the plugin: its model's name, the key's name, its headers and its body.
Ask = Callable[[str, str, dict[str, str], bytes], Awaitable[Answer]]
# Adds to usage: the key's name, the model's, and prompt, cached and output tokens and requests.
Charge = Callable[[str, str, list[int]], None]

PAUSE_S = 1.0
_MOST_BYTES_IN_FLIGHT = 32 * 1024 * 1024
_UNAVAILABLE = (502, 503, 504)
_TRIES = 5


@dataclass(frozen=True)
class Shared:
    """What the senders of all batches share."""

    ask: Ask
    charge: Charge
    slots: Slots
    keys: KeyTable
    disk: Executor  # one thread, so that results are written one at a time


@dataclass
class _Queue:
    """A batch's requests for one model."""

    model: str
    spans: deque[Span]
    in_flight: int = 0
    # After a temporary refusal, such as a 429, one request at a time is tried, from this time on.
    try_again_at: float = 0
    refusal: str | None = None
    tries: Counter[Span] = field(default_factory=Counter)

    @property
    def may_send(self) -> bool:
        is_paused = self.refusal and (self.in_flight or time.monotonic() < self.try_again_at)
        return bool(self.spans) and not is_paused

    def pause(self, refusal: str) -> None:
        self.refusal, self.try_again_at = refusal, time.monotonic() + PAUSE_S


class KeyRevoked(Exception):
    pass


class Sender:
    def __init__(
        self, shared: Shared, batch: Batch, source: InputFile, results: Results, backlog: Backlog
    ) -> None:
        self.is_urgent = batch.is_urgent()
        self._shared = shared
        self._batch = batch
        self._source = source
        self._results = results
        self._queues = [_Queue(model, deque(spans)) for model, spans in backlog.by_model.items()]
        self._tasks: set[asyncio.Task[None]] = set()
        self._bytes_in_flight = 0
        self._request_ended = asyncio.Event()
        self._fault: BaseException | None = None

    def why_waiting(self) -> str | None:
        slots = self._shared.slots
        for queue in (each for each in self._queues if each.spans or each.in_flight):
            if reason := queue.refusal or slots.why_not_ready(slots.model_of(queue.model)):
                return reason
            if queue.in_flight:
                break
        return None

    async def send(self) -> None:
        """If it is cancelled, so are the requests in flight. They get no result and no charge."""
        try:
            while not self._fault and any(each.spans or each.in_flight for each in self._queues):
                # One model at a time, so that models on demand are not swapped for each request.
                queue = next((each for each in self._queues if each.may_send), None)
                if queue and self._bytes_in_flight < _MOST_BYTES_IN_FLIGHT:
                    await self._start(queue)
                else:
                    self._request_ended.clear()
                    timer = asyncio.get_running_loop().call_later(PAUSE_S, self._request_ended.set)
                    await self._request_ended.wait()
                    timer.cancel()
            if self._fault:
                raise self._fault
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _start(self, queue: _Queue) -> None:
        slots = self._shared.slots
        slot = await slots.take(self._batch, slots.model_of(queue.model), self.is_urgent)
        span = queue.spans.popleft()
        queue.in_flight += 1
        self._bytes_in_flight += span.size
        task = asyncio.create_task(self._run(queue, span, slot))
        self._tasks.add(task)
        task.add_done_callback(partial(self._end, queue, span, slot))

    def _end(self, queue: _Queue, span: Span, slot: Slot, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        queue.in_flight -= 1
        self._bytes_in_flight -= span.size
        self._shared.slots.give_back(slot)
        if task.cancelled():  # the model has taken the slot back, or all sending stops
            queue.spans.appendleft(span)
        else:
            self._fault = task.exception() or self._fault
        self._request_ended.set()

    async def _run(self, queue: _Queue, span: Span, slot: Slot) -> None:
        shared, loop = self._shared, asyncio.get_running_loop()
        request = await loop.run_in_executor(shared.disk, self._source.read, span)
        content_type, body = await loop.run_in_executor(shared.disk, request.encode)
        headers = {
            Header.METHOD: "POST",
            Header.PATH: request.url,
            Header.ID: (request_id := uuid.uuid4().hex),
            Header.BATCH: "urgent" if self.is_urgent else "background",
            "content-type": content_type,
        }
        if refusal := shared.keys.why_spent(self._batch.key):  # the plugin may not know it yet
            queue.spans.appendleft(span)
            return queue.pause(refusal)
        slot.call = asyncio.ensure_future(shared.ask(queue.model, self._batch.key, headers, body))
        try:
            answer = await slot.call
            refusal = self._why_send_again(answer, queue, span, slot.model)
        except (TsvllmError, OSError) as error:
            refusal = str(error)
        if refusal:
            queue.spans.append(span)
            return queue.pause(refusal)

        # The plugin chooses a model for a request that names none.
        model = slot.model if queue.model else shared.slots.model_of(model_in(answer))

        def write_and_charge() -> None:
            """Runs both on the disk thread, so that a cancel cannot leave a result uncharged."""
            if counts := self._results.add(request.custom_id, request_id, answer):
                loop.call_soon_threadsafe(shared.charge, self._batch.key, model, counts)

        while True:
            try:
                await loop.run_in_executor(shared.disk, write_and_charge)
                break
            except OSError as error:  # the answer is kept, so that it is not computed twice
                queue.pause(f"The server cannot store results: {error.strerror}.")
                await asyncio.sleep(PAUSE_S)
        queue.refusal = None

    def _why_send_again(self, answer: Answer, queue: _Queue, span: Span, model: str) -> str | None:
        """The answer's message if the request should be sent again, or None if it is the result."""
        if answer.status == 401 and self._key_is_gone():
            raise KeyRevoked
        if answer.status in _UNAVAILABLE and not self._shared.slots.why_not_ready(model):
            queue.tries[span] += 1  # the model serves, so this request may be the cause
        if answer.status not in (429, *_UNAVAILABLE) or queue.tries[span] >= _TRIES:
            return None
        message = str(ModelError(answer.body, answer.status, {}).message)[:1000]
        return message.encode(errors="replace").decode() or f"The model answers {answer.status}."

    def _key_is_gone(self) -> bool:
        """Whether the key is revoked or has expired.

        A 401 is no proof, since a hook may send one.
        """
        key = self._shared.keys.get(self._batch.key)
        return 0 < key.expires_at <= time.time() if key else bool(self._batch.key)
