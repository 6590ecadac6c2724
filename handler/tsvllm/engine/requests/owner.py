"""Ties each request in the engine to the client's request that caused it."""

import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from tsvllm.errors import RequestError


class KillsEngines(RequestError):
    def __init__(self) -> None:
        problem = "This request makes the model's engine crash, so it will not be run again."
        super().__init__(problem, 500, headers={"x-should-retry": "false"})


@dataclass(eq=False, slots=True)
class Owner:
    """One client's request. In the engine it is one sequence for each prompt and each of `n`."""

    fail: Callable[[RequestError], None] = lambda error: None
    key: str = ""
    cache_scope: str = ""  # equal for keys that share caches; empty with no keys or a fixed one
    weight: float = 1.0
    # For a batch request, "background" if it yields to interactive requests, or "urgent" if it
    # runs as one of them.
    batch: str = ""
    tokens_left: int | None = None  # what the key's limits allowed when the request came
    reservation: int = 0  # the plugin's number for the tokens that it has reserved, if it has
    conversation: str = ""  # the request's prompt_cache_key
    conversation_wait_s: float = 0
    preset: str = ""  # the name that its reply gives as the model, if it asked for a preset
    # What a preset or the model's defaults add, for a route whose body has no such fields.
    preset_fields: dict[str, Any] = field(default_factory=dict)
    is_borrower: bool = False  # it stands for another replica, which runs its requests here
    # vLLM's RequestState of each sequence, and the counts that `Meter.charge` last read there.
    sequences: list[Any] = field(default_factory=list)
    # For a remote model, the prompt, cached and output tokens so far of each call to its server.
    remote_tokens: list[list[int]] = field(default_factory=list)
    # The pieces of that server's replies, so that a hook's error that quotes them is not stored.
    remote_text: list[str] = field(default_factory=list)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    # When its first sequence was sent to the engine, by time.monotonic.
    sent_at: float = 0
    # How long it had no engine: before it was sent, then before its first token, and then after its
    # first token.
    held_s: float = 0
    paused_in_queue_s: float = 0
    paused_in_output_s: float = 0

    @property
    def has_tokens(self) -> bool:
        """Whether an engine has got through a prompt of it, or a remote server may have."""
        return any(map(any, self.remote_tokens)) or not all(
            each.is_prefilling for each in self.sequences
        )

    def note_pause(self, since: float) -> None:
        """Adds the time since `since`, during which the request had no engine, to its pauses."""
        seconds = time.monotonic() - max(since, self.sent_at)
        if self.sequences and self.sequences[0].is_prefilling:
            self.paused_in_queue_s += seconds
        else:
            self.paused_in_output_s += seconds


# The worker sets this in each request's task, and vLLM's code inherits it from there.
OWNER: ContextVar[Owner | None] = ContextVar("owner", default=None)
