"""Stars out a word in every reply, also where a stream splits it across events.

It reads text only. A client can still spell the word from logprobs or token ids.
"""

import re
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from typing import Any

from tsvllm import OpenAIHandler, Request

Event = dict[str, Any]
# An object, and the name of its field that holds the next piece of some text.
Piece = tuple[dict[str, Any], str]


class Redact(OpenAIHandler):
    def initialize(self, context: Any) -> None:
        super().initialize(context)
        self.word: str = self.custom["word"].lower()

    async def inference(self, request: Request) -> Event | AsyncIterator[Event]:
        reply = await super().inference(request)
        return self.joined(reply) if isinstance(reply, AsyncIterator) else reply

    async def postprocess(self, reply: Event, request: Request) -> Event:
        """Enough for a word that lies within one reply or event, whatever its API."""
        return self.starred(reply)

    def starred(self, value: Any) -> Any:
        if isinstance(value, str):
            return re.sub(re.escape(self.word), "*" * len(self.word), value, flags=re.IGNORECASE)
        if isinstance(value, dict):
            return {name: self.starred(item) for name, item in value.items()}
        return [self.starred(item) for item in value] if isinstance(value, list) else value

    async def joined(self, events: AsyncIterator[Event]) -> AsyncIterator[Event]:
        """Holds events back for as long as their text ends in the start of the word."""
        starts = tuple(self.word[:size] for size in range(1, len(self.word)))
        held: list[Event] = []
        async for event in events:
            held.append(event)
            if not any(text.lower().endswith(starts) for text in self.star_across(held)):
                while held:
                    yield held.pop(0)
        for event in held:
            yield event

    def star_across(self, events: list[Event]) -> list[str]:
        """Stars the word out in place, and returns each text that the events make up."""
        by_text: defaultdict[object, list[Piece]] = defaultdict(list)
        for event in events:
            for index, (holder, field) in pieces(event):
                by_text[index, field].append((holder, field))
        texts = []
        for parts in by_text.values():
            rest = self.starred("".join(holder[field] for holder, field in parts))
            texts.append(rest)
            for holder, field in parts:
                size = len(holder[field])
                holder[field], rest = rest[:size], rest[size:]
        return texts


def pieces(event: Event) -> Iterator[tuple[object, Piece]]:
    """OpenAI's events have `choices`; Anthropic's and the Responses API's have one `delta`."""
    for part in event.get("choices") or [event]:
        holder = part["delta"] if isinstance(part.get("delta"), dict) else part
        for field in ("content", "text", "delta", "reasoning", "thinking"):
            if isinstance(holder.get(field), str):
                yield part.get("index"), (holder, field)
