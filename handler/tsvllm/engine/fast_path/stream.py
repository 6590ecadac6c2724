"""Writes a stream's events straight from vLLM's output loop, with no task woken for a token."""

import asyncio
import logging
import time
from typing import Any

from msgspec.json import encode

from tsvllm.engine.exchange import Outgoing
from tsvllm.engine.fast_path.deltas import ParserError
from tsvllm.engine.fast_path.endpoints import Endpoint, Generation
from tsvllm.engine.fast_path.events import Forms

log = logging.getLogger("tsvllm")


class Stream:
    """Stands in for the queue of one request in vLLM's output processor.

    `rest` gives None once the stream is written, or else what vLLM has to word: an error, or an
    end that came before any token.
    """

    def __init__(
        self, endpoint: Endpoint, generation: Generation, forms: Forms, reply: Outgoing
    ) -> None:
        self.rest: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._service, self._job, self._forms, self._reply = (
            endpoint.service,
            generation,
            forms,
            reply,
        )
        self._deltas = endpoint.new_deltas(generation, forms.calls)
        self._values = {b"id": encode(generation.id), b"created": int(time.time())}
        self._opening = forms.opening % self._values
        """Empty once it has been sent."""
        self._ids: list[int] = []
        self._written = 0

    def take_over(self, state: Any) -> None:
        """`state` is the request's in the output processor. It makes no more result objects."""
        self._state, self._make_result = state, state.make_request_output
        self._next_text = state.detokenizer.get_next_output_text
        self._interval = state.stream_interval
        state.make_request_output = self._take

    def close(self) -> None:
        self.rest.cancel()
        self._deltas.close()
        self._state.queue = None
        del self._state.make_request_output  # or both would wait for a garbage collection

    def put(self, rest: Any) -> None:
        if not self.rest.done():
            self.rest.set_result(rest)

    def _take(
        self,
        new_token_ids: list[int],
        pooling_output: Any,
        finish_reason: Any,
        stop_reason: Any,
        kv_transfer_params: Any = None,
        *more: Any,
        **named: Any,
    ) -> Any:
        if self.rest.done():
            return None
        self._ids += new_token_ids
        try:
            if finish_reason is None:
                if self._written:
                    if len(self._ids) - self._written >= self._interval and (new := self._delta()):
                        self._send(self._before + new + self._after)
                elif new_token_ids:
                    self._write_start()
            elif not self._ids:
                end = (finish_reason, stop_reason, kv_transfer_params)
                return self._make_result([], None, *end, *more, **named)
            else:
                self._write_end(str(finish_reason), stop_reason, kv_transfer_params)
        except ParserError as error:
            self._leave_to_vllm(error.__cause__)
        except Exception as error:  # raised in vLLM's output loop, it would end every stream
            log.exception("The fast path failed to write the stream %r", self._job.id)
            self.put(None)
            self._reply.fail(error)
        return None

    def _write_start(self) -> None:
        before, after = self._forms.token.split(b"%(delta)b")
        self._before, self._after = before % self._values, after % self._values
        delta = self._delta()
        self._reply.write(self._opening + (self._before + delta + self._after if delta else b""))
        self._opening = b""
        self._send = self._reply.event_writer()

    def _delta(self, finished: bool = False) -> bytes | None:
        start, self._written = self._written, len(self._ids)
        return self._deltas.next(self._next_text(finished, True), self._ids[start:], finished)

    def _write_end(self, reason: str, stop_reason: int | str | None, transfer: Any) -> None:
        try:
            self._service._raise_if_error(reason, self._job.id)
        except Exception as error:
            self._leave_to_vllm(error)
            return
        state, deltas = self._state, self._deltas
        delta = self._delta(finished=True) or b"{}"
        values = self._values | {
            b"delta": delta,
            b"finish_reason": encode(deltas.finish_reason(reason)),
            b"stop_reason": encode(stop_reason),
            b"kv_transfer_params": encode(transfer),
            b"prompt_tokens": state.prompt_len,
            b"completion_tokens": len(self._ids),
            b"total_tokens": state.prompt_len + len(self._ids),
            b"cached_tokens": state.num_cached_tokens,
            b"created_cache_tokens": state.num_cache_creation_tokens,
            b"reasoning_tokens": deltas.reasoning_tokens(self._ids),
        }
        self._reply.write(self._opening + self._forms.closing % values, last=True)
        self.put(None)

    def _leave_to_vllm(self, error: BaseException | None) -> None:
        if self._opening:
            self._reply.write(self._opening)
        self.put(error)
