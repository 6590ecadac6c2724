"""What the queue knows of the engine, and of each open request."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Sizes:
    """An engine's limits. All kinds of layer take their blocks from one pool."""

    step_tokens: int
    hash_tokens: int  # how many tokens each of a request's block hashes adds
    device_blocks: int
    blocks_per_token: float  # in the layers with full attention
    # The blocks that a given length takes in the layers with a sliding window or a recurrent state.
    checkpoint_blocks: Callable[[int], int]
    draft_blocks: int  # the extra states that a request holds while it runs with drafts

    def blocks(self, tokens: int) -> float:
        """What a request of this length holds while it runs."""
        return tokens * self.blocks_per_token + self.checkpoint_blocks(tokens) + self.draft_blocks


class Request(Protocol):
    """The part of vLLM's request that the queue reads."""

    request_id: str
    num_prompt_tokens: int
    num_tokens: int  # with the reply so far
    num_computed_tokens: int
    block_hashes: Sequence[Hashable]  # each covers its block and all before it


@dataclass(eq=False, slots=True)
class Ticket:
    """An open request, with what the worker has said of it and what the queue has decided."""

    request: Request
    key: str = ""
    weight: float = 1.0
    is_batch: bool = False  # a batch request, which takes only what interactive ones leave
    label: str = ""  # the client's own name for the conversation
    arrived_at: float = 0
    longest_hold_s: float = 0  # how long it may wait so that other conversations are not evicted
    passed_over_until: float = 0  # after this time, no smaller request may overtake it
    uncached_tokens: int = 0  # as last estimated
    has_started: bool = False
    # Whether we have checked the real KV cache, not only our model of it.
    was_looked_up: bool = False
