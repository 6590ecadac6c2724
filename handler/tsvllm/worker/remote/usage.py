"""Counts the tokens of one call to a remote server, from its reply as that comes."""

import math
import re
from contextlib import suppress
from typing import Any

import msgspec

from tsvllm.guards import text_size
from tsvllm.reply_usage import ReplyUsage

_BYTES_PER_TOKEN = 4
# As one pattern, these would take milliseconds to search a long prompt.
_INLINE_MEDIA = [re.compile(start + rb"[A-Za-z0-9+/=]*") for start in (b";base64,", b'"data":"')]
OUTPUT_FIELDS = ("choices", "delta", "output", "content")


class Count:
    """`tokens` is the server's own usage, plus an estimate of whatever that does not cover yet.

    A stream's usage comes last, so without the estimate a client that hung up would pay nothing.
    """

    def __init__(self, body: bytes) -> None:
        media = sum(len(found[0]) for each in _INLINE_MEDIA for found in each.finditer(body))
        self.tokens = [math.ceil((len(body) - media) / _BYTES_PER_TOKEN), 0, 0]
        self.reported: dict[str, Any] = {}

    def note(self, reply: dict[str, Any]) -> None:
        """Takes a whole reply, or the part of an event that has the reply's fields."""
        text = text_size([reply.get(field) for field in OUTPUT_FIELDS])
        self.tokens[2] += math.ceil(text / _BYTES_PER_TOKEN)
        if isinstance(usage := reply.get("usage"), dict):
            # Anthropic's later counts replace its earlier ones, and leave out those that stand.
            usage = self.reported | {k: v for k, v in usage.items() if v is not None}
            with suppress(msgspec.ValidationError):
                if any(tokens := msgspec.convert(usage, ReplyUsage).tokens()):
                    self.tokens[:], self.reported = tokens, usage

    def waive(self) -> None:
        self.tokens[:] = 0, 0, 0
