"""What one request measured, and how an OpenAI token stream fills that in."""

import json
from array import array
from dataclasses import dataclass, field
from typing import Any

from tsvllm.measure.framing import BadReply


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
        self._ended = False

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
                self._ended = True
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

    def finish(self) -> None:
        """Raises BadReply unless the stream was a whole answer."""
        if not self._ended:
            raise BadReply("the stream ended without [DONE]")
        if not self._sample.arrivals:
            raise BadReply("the stream held no token")
        choice = _parse(self._last_choice)["choices"]
        for reason in ("abort", "error"):
            if any(isinstance(c, dict) and c.get("finish_reason") == reason for c in choice):
                raise BadReply(f"the stream ended with finish_reason '{reason}'")
        if not self._sample.output_tokens:
            raise BadReply("the stream held no usage, so its tokens cannot be counted")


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
