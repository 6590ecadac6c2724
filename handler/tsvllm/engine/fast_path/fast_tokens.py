"""Writes a stream's tokens straight from vLLM's output loop, into a template cut from its event."""

import json
import re
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from pydantic_core import to_json

from tsvllm.engine.exchange import Outgoing

_TOKEN_EVENT = re.compile(
    rb'(data: \{.*?"choices":\[\{"index":0,(?:"text"|"delta":\{"content"):)'
    rb'"(?:[^"\\]|\\.)*"'
    rb'((?:[]},]|"\w+":null)+\n\n)'
)
# Collects the engine's state of each request that the current task adds.
_STATES: ContextVar[list[Any] | None] = ContextVar("states", default=None)


class Tap:
    """For one stream. Make it in the stream's task, before vLLM's generator first runs."""

    def __init__(self, reply: Outgoing) -> None:
        self._reply = reply
        self._states: list[Any] = []
        self._tapped: Any = None
        _STATES.set(self._states)

    def learn(self, event: bytes) -> bool:
        """Takes over after the first event that holds a token and nothing else, and says so."""
        if self._tapped is not None or len(self._states) != 1:
            return False
        state = self._states[0]
        if state.queue.output is not None or state.stream_interval > 1:
            return False
        template = _TOKEN_EVENT.fullmatch(event)
        if template:
            state.make_request_output = _token_writer(state, self._reply, *template.groups())
            self._tapped = state
        return self._tapped is not None

    def close(self) -> None:
        if self._tapped is not None:
            del self._tapped.make_request_output  # or it would wait for a garbage collection


def _token_writer(state: Any, reply: Outgoing, before: bytes, after: bytes) -> Callable[..., Any]:
    make_output = state.make_request_output
    next_text = state.detokenizer.get_next_output_text
    send = reply.event_writer()
    written: list[int] = []

    def write(
        new_token_ids: list[int], pooling_output: Any, finish_reason: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if finish_reason is not None:
            # vLLM counts `usage` from the ids that it is given.
            token_ids = [*written, *new_token_ids]
            return make_output(token_ids, pooling_output, finish_reason, *args, **kwargs)
        written.extend(new_token_ids)
        text = next_text(False, True)
        try:
            value = to_json(text)
        except ValueError:  # an error here would end every stream
            value = json.dumps(text).encode()
        send(before + value + after)
        return None

    return write


def note_new_states(processor: Any) -> None:
    add_request = processor.add_request

    def add_and_note(request: Any, *args: Any, **kwargs: Any) -> None:
        add_request(request, *args, **kwargs)
        if (states := _STATES.get()) is not None:
            states.append(processor.request_states[request.request_id])

    processor.add_request = add_and_note
