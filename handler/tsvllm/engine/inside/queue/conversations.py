"""Tracks which conversations are in the KV cache, and which a new one would evict.

vLLM evicts what was used longest ago, and so does the host cache behind it. This keeps the same
order, a conversation at a time, and counts in vLLM's blocks.
"""

import math
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

from cachetools import LRUCache

from tsvllm.engine.inside.queue.inputs import Request, Sizes, Ticket
from tsvllm.engine.inside.queue.pauses import Pause, PauseStatistics

_FEWEST_TOKENS = 256  # a shorter conversation is not worth following
_CHUNK_TOKENS = 128  # what conversations share is counted in chunks of about this size
_REWRITTEN_TOKENS = 32  # a chat template may word the end of a prompt anew in the next turn
_REMEMBERED = 8192
# A conversation leaves the checkpoint that its turn started from, and the one at which it ended.
_CHECKPOINTS = 2
# Older checkpoints, the windows of a prefill and other requests take blocks that we do not count.
# So the part of the cache that is usable falls each time a conversation was evicted unexpectedly.
_AFTER_A_MISS, _AFTER_A_HIT, _LEAST_USABLE = 0.95, 1.002, 0.4
# New conversations may fill this fraction of the cache. The rest is for the cached ones to grow
# into.
FILL = 0.9


@dataclass(eq=False, slots=True)
class Conversation:
    key: str
    weight: float
    tokens: int = 0
    blocks: float = 0  # a chunk that several share counts for the one that used it last
    chunks: Sequence[Hashable] = ()
    pause: Pause | None = None  # the gap since its last turn ended
    is_open: bool = False  # one of its requests waits or runs
    has_returned: bool = False


class Conversations:
    def __init__(
        self, sizes: Sizes, capacity: int, cached_tokens: Callable[[Request], int]
    ) -> None:
        self.capacity = capacity  # the blocks of the device's cache and the host's
        self.pauses = PauseStatistics()
        self.last_held_at = -math.inf
        self._usable = 1.0
        self._sizes = sizes
        self._cached_tokens = cached_tokens
        self._chunk_hashes = max(1, _CHUNK_TOKENS // sizes.hash_tokens)
        self._chunk_tokens = self._chunk_hashes * sizes.hash_tokens
        self._open: dict[Ticket, Conversation] = {}
        self._running: set[Conversation] = set()
        self._cached: OrderedDict[Conversation, None] = OrderedDict()  # the others, oldest first
        self._blocks = 0.0
        self._last_user: dict[Hashable, Conversation] = {}  # by chunk
        self._by_last_block: OrderedDict[Hashable, Conversation] = OrderedDict()
        self._by_label: LRUCache[Hashable, Conversation | None] = LRUCache(_REMEMBERED)

    def blocks(self, tokens: int, uncached_tokens: int) -> float:
        """What a conversation of this length adds to the cache."""
        checkpoints = _CHECKPOINTS * self._sizes.checkpoint_blocks(tokens)
        return uncached_tokens * self._sizes.blocks_per_token + checkpoints

    def keep_s(self, now: float) -> float:
        return self.pauses.seconds(self.capacity, now) if self.capacity else 0

    def arrive(self, ticket: Ticket, now: float) -> None:
        if ticket.request.num_tokens < _FEWEST_TOKENS:
            return
        conversation = self._recognize(ticket) or Conversation(ticket.key, ticket.weight)
        if conversation.pause:
            conversation.pause.ended, conversation.has_returned = now, True
        conversation.is_open = True
        self._open[ticket] = conversation
        ticket.uncached_tokens = self.uncached_tokens(ticket.request)
        label = (ticket.key, ticket.label)
        if ticket.label and (label not in self._by_label or self._by_label[label]):
            self._by_label[label] = conversation

    def _recognize(self, ticket: Ticket) -> Conversation | None:
        """Finds the idle conversation whose last prompt begins this one, or that has its label."""
        known = self._by_last_block
        last_block = next(filter(known.__contains__, reversed(ticket.request.block_hashes)), None)
        by_prefix = known.pop(last_block, None)
        by_label = self._by_label.get((ticket.key, ticket.label))
        if by_label and by_label.is_open:  # the client gives several conversations this label
            by_label = self._by_label[ticket.key, ticket.label] = None
        return by_prefix if by_prefix and not by_prefix.is_open else by_label

    def start(self, ticket: Ticket, cached_tokens: int, now: float) -> None:
        if conversation := self._open.get(ticket):
            has_hit = cached_tokens > conversation.tokens / 2
            if conversation in self._cached:
                change = _AFTER_A_HIT if has_hit else _AFTER_A_MISS
                self._usable = min(max(_LEAST_USABLE, self._usable * change), 1)
            if conversation.pause and conversation.pause.began < self.last_held_at:
                self.pauses.note_turn_while_holding(has_hit, now)
            self._use(conversation, ticket.request)
            self._running.add(conversation)

    def leave(self, ticket: Ticket, now: float) -> None:
        request, conversation = ticket.request, self._open.pop(ticket, None)
        if conversation:
            conversation.is_open, conversation.pause = False, None
        if not ticket.has_started or request.num_tokens < _FEWEST_TOKENS:
            return
        conversation = conversation or Conversation(ticket.key, ticket.weight)
        self._running.discard(conversation)
        self._use(conversation, request)
        self._cached[conversation] = None
        conversation.pause = Pause(now, request.num_tokens, conversation.blocks)
        self.pauses.note_pause(conversation.pause)
        hashes = (request.num_prompt_tokens - _REWRITTEN_TOKENS) // self._sizes.hash_tokens
        if 0 < hashes <= len(request.block_hashes):
            self._by_last_block[request.block_hashes[hashes - 1]] = conversation
            if len(self._by_last_block) > _REMEMBERED:
                self._by_last_block.popitem(last=False)

    def _use(self, conversation: Conversation, request: Request) -> None:
        self._drop(conversation)
        conversation.chunks = request.block_hashes[self._chunk_hashes - 1 :: self._chunk_hashes]
        conversation.tokens = request.num_tokens
        conversation.blocks = self.blocks(request.num_tokens, request.num_tokens)
        self._blocks += conversation.blocks
        chunk_blocks = self._chunk_tokens * self._sizes.blocks_per_token
        for chunk in conversation.chunks:
            if other := self._last_user.get(chunk):
                other.blocks -= chunk_blocks
                self._blocks -= chunk_blocks
            self._last_user[chunk] = conversation
        # Those that share all their tokens take no blocks, so their number is bounded too.
        most = self._usable * self.capacity
        while self._cached and (self._blocks > most or len(self._cached) > _REMEMBERED):
            self._drop(next(iter(self._cached)))

    def _drop(self, conversation: Conversation) -> None:
        self._cached.pop(conversation, None)
        for chunk in conversation.chunks:
            if self._last_user.get(chunk) is conversation:
                del self._last_user[chunk]
        self._blocks -= conversation.blocks
        conversation.blocks, conversation.chunks = 0, ()

    def uncached_tokens(self, request: Request) -> int:
        hashes, known = request.block_hashes, self._last_user
        ends = range(self._chunk_hashes - 1, len(hashes), self._chunk_hashes)
        cached_chunks = bisect_left(ends, True, key=lambda end: hashes[end] not in known)
        return request.num_tokens - cached_chunks * self._chunk_tokens

    def is_uncached(self, ticket: Ticket) -> bool:
        """Whether it is not in the cache: it is new, or was evicted while it paused."""
        conversation = self._open.get(ticket)
        return bool(conversation and conversation not in self._cached and not ticket.has_started)

    def confirm_uncached(self, ticket: Ticket) -> bool:
        """Checks the real cache once, to confirm that the conversation is not in it.

        Our model of the cache is not exact, and a cached conversation that is made to wait by
        mistake would soon be evicted.
        """
        if not ticket.was_looked_up:
            ticket.was_looked_up = True
            conversation = self._open[ticket]
            if (
                conversation.has_returned
                and self._cached_tokens(ticket.request) > conversation.tokens / 2
            ):
                self._use(conversation, ticket.request)
                self._cached[conversation] = None
        return self.is_uncached(ticket)

    def has_room(self, blocks: float, now: float) -> bool:
        """Whether these blocks fit without evicting a conversation that is expected back soon."""
        missing = self._blocks + blocks - FILL * self._usable * self.capacity
        for conversation in self._cached:
            if missing <= 0:
                break
            if self._is_awaited(conversation, now):
                return False
            missing -= conversation.blocks
        return True

    def _is_awaited(self, conversation: Conversation, now: float) -> bool:
        pause = conversation.pause
        return conversation.is_open or bool(pause and now - pause.began < self.keep_s(now))

    def residents(self, now: float) -> Iterator[Conversation]:
        yield from self._running
        yield from (each for each in self._cached if self._is_awaited(each, now))

    def wait_without_admission_s(self, now: float) -> float:
        """About how long each turn would wait if nobody were held.

        Conversations would then evict each other, and each would be prefilled once in a round.
        """
        tokens = sum(each.tokens for each in self.residents(now))
        tokens += sum(each.uncached_tokens for each in self._open if self.is_uncached(each))
        return tokens / self.pauses.prefill_tokens_per_s

    def used_since(self, time: float) -> Iterator[Conversation]:
        """Yields the cached conversations that are not running and were used since that time."""
        for conversation in reversed(self._cached):
            if not conversation.is_open and conversation.pause and conversation.pause.began < time:
                return
            yield conversation
