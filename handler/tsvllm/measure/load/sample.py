"""What one request measured, and how an OpenAI token stream fills that in."""

import json
import re
from array import array
from dataclasses import dataclass, field
from typing import Any

_CUT_SHORT = re.compile(rb'"finish_reason":\s*"(abort|error)"')


class BadReply(Exception):
    """The bytes are not the reply that was expected."""


@dataclass
class Sample:
    """Times are `perf_counter` seconds. `arrivals` has one for each event that holds a choice."""

    start: float
    arrivals: "array[float]" = field(default_factory=lambda: array("d"))
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    error: str | None = None


class EventReader:
    """Notes a stream's server-sent events in a sample."""

    def __init__(self, sample: Sample) -> None:
        self._sample = sample
        self._held = b""
        self._last_choice = b""
        self.ended = False

    def feed(self, body: bytes, now: float) -> None:
        *lines, self._held = (self._held + body).split(b"\n")
        for line in lines:
            if not line.startswith(b"data:"):
                continue
            # Quotes in generated text are escaped, so text cannot match. This skips most parsing.
            if b'"choices":[{' in line and b'"usage":{' not in line:
                self._sample.arrivals.append(now)
                self._last_choice = line
            elif line[5:].strip() == b"[DONE]":
                self.ended = True
            else:
                self._read(line, now)

    def _read(self, line: bytes, now: float) -> None:
        event = _parse(line)
        if event.get("error"):
            raise BadReply(f"error in the stream: {error_message(line[5:])}")
        if event.get("choices"):
            self._sample.arrivals.append(now)
            self._last_choice = line
        if usage := event.get("usage"):
            try:
                details = usage.get("prompt_tokens_details") or {}
                self._sample.input_tokens = int(usage["prompt_tokens"])
                self._sample.output_tokens = int(usage["completion_tokens"])
                self._sample.cached_tokens = int(details.get("cached_tokens") or 0)
            except (AttributeError, KeyError, TypeError, ValueError):
                raise BadReply("the stream's usage has no token counts") from None

    def problem(self) -> str | None:
        """Why the stream was not a whole answer, if it was not."""
        if not self.ended:
            return "the stream ended without [DONE]"
        if not self._sample.arrivals:
            return "the stream held no token"
        if cut := _CUT_SHORT.search(self._last_choice):
            return f"the stream ended with finish_reason '{cut[1].decode()}'"
        if not self._sample.output_tokens:
            return "the stream held no usage, so its tokens cannot be counted"
        return None


def _parse(line: bytes) -> dict[str, Any]:
    try:
        event = json.loads(line[5:])
    except ValueError:
        event = None
    if not isinstance(event, dict):
        raise BadReply("an event of the stream is not a JSON object")
    return event


def error_message(body: bytes) -> str:
    """The message of an OpenAI or TorchServe error body, on one line."""
    try:
        error = json.loads(body)
        error = error.get("error", error)
        text = str(error["message"] if isinstance(error, dict) else error)
    except (AttributeError, KeyError, ValueError):
        text = body.decode(errors="replace")
    return " ".join("".join(c if c.isprintable() else " " for c in text[:300]).split())
