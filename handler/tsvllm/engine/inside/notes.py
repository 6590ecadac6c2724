"""What the worker tells the engine about one request, beyond what vLLM sends.

A note travels among the request's trace headers. vLLM fills those from two fixed HTTP headers
only, so no client can forge one.
"""

from collections.abc import Mapping

import msgspec

_NAME = "tsvllm"


class Note(msgspec.Struct, omit_defaults=True):
    key: str = ""
    weight: float = 1.0
    # The tokens that earlier engines generated for this request before they died.
    tokens: list[int] = []
    # For a batch request, "background" if it yields to interactive requests, or "urgent" if it
    # runs as one of them.
    batch: str = ""
    conversation: str = ""  # the client's prompt_cache_key
    wait_s: float = 0  # how long it may wait so that other conversations are not evicted
    is_repeat: bool = False  # an earlier engine has been given it


def attach(note: Note, trace_headers: Mapping[str, str] | None) -> dict[str, str]:
    return {**(trace_headers or {}), _NAME: msgspec.json.encode(note).decode()}


def detach(trace_headers: Mapping[str, str] | None) -> tuple[Note | None, Mapping[str, str] | None]:
    if not trace_headers or _NAME not in trace_headers:
        return None, trace_headers
    others = dict(trace_headers)
    return msgspec.json.decode(others.pop(_NAME), type=Note), others or None
