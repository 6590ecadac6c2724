"""Writes a stream's events straight from vLLM's output loop, with no task woken for a token.

Each event is made by filling in a byte template. The templates are taken from a
short stream that vLLM writes for that purpose, so they have whatever fields the installed release
has.
"""

import asyncio
import logging
import re
import time
from dataclasses import dataclass, replace
from typing import Any

from msgspec.json import encode

from tsvllm.engine.exchange import Outgoing
from tsvllm.engine.fast_path.deltas import CallRules, ParserError
from tsvllm.engine.fast_path.endpoints import Chat, Endpoint, Prepared, replay

log = logging.getLogger("tsvllm")
_VALUE = re.compile(
    rb'"(id|created|finish_reason|stop_reason|text|delta|kv_transfer_params'
    rb'|(?:prompt|completion|total|cached|created_cache|reasoning)_tokens)":'
    rb'(?:"\?"|\d+|\{"\?":0\}|\{"content":"\?"\})'
)


@dataclass(frozen=True, slots=True)
class EventTemplates:
    """Each has a `%(name)b` or `%(name)d` where a value goes."""

    opening: bytes
    """A chat's event that names the role."""
    token: bytes
    closing: bytes
    """The last token, the usage if it was asked for, and `[DONE]`."""
    calls: CallRules


def _result(end: str | None) -> Any:
    from vllm.outputs import CompletionOutput, RequestOutput

    output = CompletionOutput(0, "?", [0], None, None, finish_reason=end, stop_reason=end)
    return RequestOutput(
        *("?", None, [0], None, [output], bool(end)),
        kv_transfer_params={"?": 0} if end else None,
        num_cached_tokens=1,
        num_cache_creation_tokens=1,
    )


async def make_templates(endpoint: Endpoint, prepared: Prepared) -> EventTemplates:
    prepared = replace(prepared, id="?")
    stream = endpoint.events(prepared, replay(_result(None), _result("?")))
    events = [_VALUE.sub(_slot, event.encode().replace(b"%", b"%%")) async for event in stream]
    token, _ = (at for at, event in enumerate(events) if b"%(delta)b" in event)
    calls = CallRules()
    if isinstance(endpoint, Chat) and endpoint.parser_type:
        calls = await _learn_call_rules(endpoint, prepared)
    return EventTemplates(
        b"".join(events[:token]), events[token], b"".join(events[token + 1 :]), calls
    )


async def _learn_call_rules(chat: Chat, prepared: Prepared) -> CallRules:
    """Has vLLM write this request's stream with a parser that finds a tool call in anything."""
    from vllm.parser.abstract_parser import DeltaMessage

    methods = {
        "__init__": lambda *_, **__: None,
        "parse_delta": lambda *_, **__: DeltaMessage(tool_calls=[{"index": 0, "id": "found"}]),
        "count_reasoning_tokens": lambda *_: 0,
    }
    finds_calls = type("FindsCalls", (chat.parser_type,), methods)
    streams = []
    for end in ("stop", "length"):
        events = chat.events(prepared, replay(_result(end)), finds_calls)
        streams.append("".join([event async for event in events]))
    if '{"error":' in streams[0].replace(" ", ""):
        raise RuntimeError(f"vLLM cannot write a stream with a tool call: {streams[0]}")
    named = ('"finish_reason":"tool_calls"' in stream for stream in streams)
    return CallRules('"id":"found"' in streams[0], *named)


def _slot(value: re.Match[bytes]) -> bytes:
    field = value[1]
    kind = b"d" if value[0][-1:].isdigit() else b"b"
    return b'"%b":%%(%b)%b' % (field, b"delta" if field == b"text" else field, kind)


class Stream:
    """Stands in for the queue of one request in vLLM's output processor.

    `rest` gives None once the stream is written, or else what vLLM's own code must turn into
    events: an error, or an end that came before any token.
    """

    def __init__(
        self, endpoint: Endpoint, prepared: Prepared, templates: EventTemplates, reply: Outgoing
    ) -> None:
        self.rest: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._service, self._id = endpoint.service, prepared.id
        self._templates, self._reply = templates, reply
        self._deltas = endpoint.new_deltas(prepared, templates.calls)
        self._values = {b"id": encode(prepared.id), b"created": int(time.time())}
        self._opening = templates.opening % self._values
        """Empty once it has been sent."""
        self._ids: list[int] = []
        self._written = 0

    def take_over(self, state: Any) -> None:
        """`state` is vLLM's RequestState. From now on it hands its tokens to `_take`."""
        self._state, self._make_result = state, state.make_request_output
        self._next_text = state.detokenizer.get_next_output_text
        self._interval = state.stream_interval
        state.make_request_output = self._take

    def close(self) -> None:
        self.rest.cancel()
        self._deltas.close()
        self._state.queue = None
        del self._state.make_request_output  # the two refer to each other, and would stay in memory

    def put(self, rest: Any) -> None:
        """vLLM calls this as it would on its own queue."""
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
            log.exception("The fast path failed to write the stream %r", self._id)
            self.put(None)
            self._reply.fail(error)
        return None

    def _write_start(self) -> None:
        before, after = self._templates.token.split(b"%(delta)b")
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
            self._service._raise_if_error(reason, self._id)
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
        self._reply.write(self._opening + self._templates.closing % values, last=True)
        self.put(None)

    def _leave_to_vllm(self, error: BaseException | None) -> None:
        if self._opening:
            self._reply.write(self._opening)
        self.put(error)
