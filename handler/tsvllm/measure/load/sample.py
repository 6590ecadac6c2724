"""What one request measured, and how an OpenAI token stream fills that in."""

from array import array
from dataclasses import dataclass, field
from typing import Any, Protocol

import msgspec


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


class Sender(Protocol):
    """What a load is sent through: an HTTP client, or an engine with no server."""

    def encode(self, body: dict[str, Any]) -> Any:
        """Does the work that can be done before a request's clock starts."""

    async def connect(self, count: int) -> None: ...

    async def send(self, request: Any, sample: Sample) -> Sample:
        """Fills in the sample as the reply arrives."""


class EventReader:
    """Notes a stream's server-sent events in a sample."""

    def __init__(self, sample: Sample) -> None:
        self._sample = sample
        self._held = b""
        self._finish_reason: str | None = None
        self.ended = False

    def feed(self, body: bytes, now: float) -> None:
        *lines, self._held = (self._held + body).split(b"\n")
        for data in (line[5:].strip() for line in lines if line.startswith(b"data:")):
            try:
                self._read(data, now)
            except (msgspec.DecodeError, AttributeError, LookupError, TypeError, ValueError):
                raise BadReply("an event is not a JSON object of OpenAI's form") from None

    def _read(self, data: bytes, now: float) -> None:
        if data == b"[DONE]":
            self.ended = True
            return
        event = msgspec.json.decode(data)
        if event.get("error"):
            raise BadReply(f"error in the stream: {error_message(data)}")
        if choices := event.get("choices"):
            self._sample.arrivals.append(now)
            self._finish_reason = choices[0].get("finish_reason")
        if usage := event.get("usage"):
            details = usage.get("prompt_tokens_details") or {}
            self._sample.input_tokens = int(usage["prompt_tokens"])
            self._sample.output_tokens = int(usage["completion_tokens"])
            self._sample.cached_tokens = int(details.get("cached_tokens") or 0)

    def problem(self) -> str | None:
        """Why the stream was not a whole answer, if it was not."""
        if not self.ended:
            return "the stream ended without [DONE]"
        if not self._sample.arrivals:
            return "the stream held no token"
        if self._finish_reason in ("abort", "error"):
            return f"the stream ended with finish_reason '{self._finish_reason}'"
        if not self._sample.output_tokens:
            return "the stream held no usage, so its tokens cannot be counted"
        return None


def error_message(body: bytes) -> str:
    """The message of an OpenAI or TorchServe error body, on one line."""
    try:
        error = msgspec.json.decode(body)
        error = error.get("error", error)
        text = str(error["message"] if isinstance(error, dict) else error)
    except (msgspec.DecodeError, AttributeError, KeyError, ValueError):
        text = body.decode(errors="replace")
    return " ".join("".join(c if c.isprintable() else " " for c in text[:300]).split())
