"""Reduces a reply to what two servers must agree on."""

import re
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from servers import Peer, Server, events

_BY_CHANCE = {"id", "item_id", "call_id", "created", "created_at", "completed_at", "signature"}
# Cached counts depend on which requests came before.
_BY_HISTORY = {"prompt_tokens_details", "input_tokens_details", "cache_read_input_tokens"}
_SKIPPED = _BY_CHANCE | _BY_HISTORY
# In a stream these depend on where events part, which is chance.
_BY_EVENT = {"sequence_number", "text_offset"}
_DELTA_TEXT = ("text", "content", "delta", "reasoning", "arguments")
_DELTA_LISTS = ("tokens", "token_logprobs", "top_logprobs", "token_ids", "content")


class Comparable(NamedTuple):
    status: int
    content_type: str | None
    body: object


@contextmanager
def beside_peers(folder, configs, *others, env=None):
    """Serves all the configs. Gives a function that also asks the model's own `vllm serve`."""
    peers = {}

    def peer_of(model):
        if model not in peers:
            running.close()  # one at a time, to fit in memory
            peers.clear()
            peers[model] = running.enter_context(Peer(folder / model, configs[model], env))
        return peers[model]

    def same(model, path, body=None, **options):
        replies = [s.post(path, body, **options) for s in (same.ours, peer_of(model).wait_ready())]
        assert replies[0].status_code == 200, replies[0].text
        assert comparable(replies[0]) == comparable(replies[1]), [each.text for each in replies]
        return comparable(replies[0]).body

    with Server(folder, *configs.values(), *others, env=env) as ours, ExitStack() as running:
        same.ours = ours.wait_ready()
        yield same


def comparable(reply):
    content_type = reply.headers.get("content-type")
    if "event-stream" in (content_type or ""):
        body = _merged([_steady(event, _SKIPPED | _BY_EVENT) for event in events(reply)])
    else:
        body = _steady(reply.json(), _SKIPPED) if "json" in (content_type or "") else reply.text
    return Comparable(reply.status_code, content_type, body)


def _steady(value, skipped):
    if isinstance(value, dict):
        return {key: _steady(item, skipped) for key, item in value.items() if key not in skipped}
    if isinstance(value, list):
        return [_steady(item, skipped) for item in value]
    if isinstance(value, str):
        return re.sub(r"0x[0-9a-f]{6,}", "0x", value)
    return round(value, 3) if isinstance(value, float) else value


def _merged(stream):
    """vLLM joins tokens into one event when it falls behind, so where events part is chance."""
    merged = {}
    for event in stream:
        choices = event.get("choices") if isinstance(event, dict) else None
        if choices:
            kind = f"choice {choices[0]['index']}"
        else:
            kind = event.get("type", "other") if isinstance(event, dict) else event
        part = event | {"choices": choices[0]} if choices else event
        merged[kind] = _join(merged.get(kind), part, None)
    return dict(sorted(merged.items()))


def _join(earlier, later, key):
    if isinstance(earlier, dict) and isinstance(later, dict):
        return earlier | {
            name: _join(earlier.get(name), item, name) for name, item in later.items()
        }
    if earlier and later and key == "tool_calls":
        return [_join(earlier[0], later[0], None)]
    grows = _DELTA_TEXT if isinstance(later, str) else _DELTA_LISTS
    if key in grows and type(earlier) is type(later) and later is not None:
        return earlier + later
    return earlier if later is None else later
