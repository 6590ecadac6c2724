"""What the queue knows of one open request."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol


class Request(Protocol):
    """The part of vLLM's request that the queue reads."""

    request_id: str
    num_prompt_tokens: int
    num_tokens: int  # with the reply so far
    num_computed_tokens: int
    block_hashes: Sequence[Hashable]  # each covers its block and all before it


@dataclass(eq=False, slots=True)
class Ticket:
    request: Request
    key: str = ""
    weight: float = 1.0
    is_spare: bool = False  # a line of a batch, which takes only what the others leave
    label: str = ""  # the client's own name for the conversation
    held_until: float = 0  # after this time it waits for no conversation
    passed_over_until: float = 0  # after this time no smaller request takes its turn
    uncached_tokens: int = 0  # as last estimated
    has_started: bool = False
