"""The forms of a stream's events, cut from a short stream that vLLM writes for the purpose."""

import re
from dataclasses import dataclass, replace
from typing import Any

from cachetools import LRUCache

from tsvllm.engine.fast_path.deltas import CallRules
from tsvllm.engine.fast_path.endpoints import Chat, Endpoint, Generation, replay

_VALUE = re.compile(
    rb'"(id|created|finish_reason|stop_reason|text|delta|kv_transfer_params'
    rb'|(?:prompt|completion|total|cached|created_cache|reasoning)_tokens)":'
    rb'(?:"\?"|\d+|\{"\?":0\}|\{"content":"\?"\})'
)


@dataclass(frozen=True, slots=True)
class Forms:
    """Each has a `%(name)b` or `%(name)d` where a value goes."""

    opening: bytes
    """A chat's event that names the role."""
    token: bytes
    closing: bytes
    """The last token, the usage if it was asked for, and `[DONE]`."""
    calls: CallRules


class FormCache:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._forms: LRUCache[Any, Forms] = LRUCache(256)

    async def get(self, generation: Generation) -> Forms:
        request = generation.request
        has_usage = request.stream_options and request.stream_options.include_usage
        fields = vars(request)
        choice = fields.get("tool_choice")
        tools = (choice if isinstance(choice, str) else type(choice), bool(fields.get("tools")))
        key = (generation.model_name, has_usage, tools, *generation.media_tokens.items())
        if (forms := self._forms.get(key)) is None:
            forms = self._forms[key] = await _cut_forms(self._endpoint, replace(generation, id="?"))
        return forms


def _result(end: str | None) -> Any:
    from vllm.outputs import CompletionOutput, RequestOutput

    output = CompletionOutput(0, "?", [0], None, None, finish_reason=end, stop_reason=end)
    return RequestOutput(
        *("?", None, [0], None, [output], bool(end)),
        kv_transfer_params={"?": 0} if end else None,
        num_cached_tokens=1,
        num_cache_creation_tokens=1,
    )


async def _cut_forms(endpoint: Endpoint, generation: Generation) -> Forms:
    stream = endpoint.events(generation, replay(_result(None), _result("?")))
    events = [_VALUE.sub(_slot, event.encode().replace(b"%", b"%%")) async for event in stream]
    token, _ = (at for at, event in enumerate(events) if b"%(delta)b" in event)
    calls = CallRules()
    if isinstance(endpoint, Chat) and endpoint.parser_type:
        calls = await _learn_call_rules(endpoint, generation)
    return Forms(b"".join(events[:token]), events[token], b"".join(events[token + 1 :]), calls)


async def _learn_call_rules(chat: Chat, generation: Generation) -> CallRules:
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
        events = chat.events(generation, replay(_result(end)), finds_calls)
        streams.append("".join([event async for event in events]))
    if '{"error":' in streams[0].replace(" ", ""):
        raise RuntimeError(f"vLLM cannot write a stream with a tool call: {streams[0]}")
    named = ('"finish_reason":"tool_calls"' in stream for stream in streams)
    return CallRules('"id":"found"' in streams[0], *named)


def _slot(value: re.Match[bytes]) -> bytes:
    field = value[1]
    kind = b"d" if value[0][-1:].isdigit() else b"b"
    return b'"%b":%%(%b)%b' % (field, b"delta" if field == b"text" else field, kind)
