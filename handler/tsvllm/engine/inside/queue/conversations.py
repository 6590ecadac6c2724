"""Follows which conversations are in the KV cache, and what a newcomer would push out of it.

vLLM evicts what was used longest ago. This keeps the same order, a conversation at a time.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from cachetools import LRUCache

from tsvllm.engine.inside.queue.patience import Patience, Pause
from tsvllm.engine.inside.queue.ticket import Request, Ticket

_FEWEST_TOKENS = 256  # a shorter conversation is not worth following
_CHUNK_TOKENS = 128  # what conversations share is counted in chunks of about this size
_REWRITTEN_TOKENS = 32  # a chat template may word the end of a prompt anew in the next turn
_REMEMBERED = 8192
# Newcomers may fill this much of the cache. The rest is for the others to grow into.
FILL = 0.9


@dataclass(eq=False, slots=True)
class Conversation:
    key: str
    weight: float
    tokens: int = 0  # a chunk that several share counts for the one that used it last
    chunks: Sequence[Hashable] = ()
    pause: Pause | None = None  # None while it has an open request
    has_returned: bool = False


class Conversations:
    def __init__(self, cache_tokens: int, block_tokens: int) -> None:
        self.cache_tokens = cache_tokens
        self.patience = Patience(cache_tokens)
        self.has_lost_one = False  # a conversation came back, and had been evicted
        self._block_tokens = block_tokens
        self._chunk_blocks = max(1, _CHUNK_TOKENS // block_tokens)
        self._chunk_tokens = self._chunk_blocks * block_tokens
        self._open: dict[Ticket, Conversation] = {}
        self._running: set[Conversation] = set()
        self._cached: OrderedDict[Conversation, None] = OrderedDict()  # the others, oldest first
        self._tokens = 0
        self._last_user: dict[Hashable, Conversation] = {}  # by chunk
        self._by_last_block: OrderedDict[Hashable, Conversation] = OrderedDict()
        self._by_label: LRUCache[Hashable, Conversation | None] = LRUCache(_REMEMBERED)

    def resize(self, cache_tokens: int) -> None:
        self.cache_tokens = self.patience.cache_tokens = cache_tokens
        self.has_lost_one = False

    def arrive(self, ticket: Ticket, now: float) -> None:
        if ticket.request.num_tokens < _FEWEST_TOKENS:
            return
        conversation = self._recognize(ticket) or Conversation(ticket.key, ticket.weight)
        if conversation.pause:
            conversation.pause.ended, conversation.pause = now, None
            conversation.has_returned = True
        self._open[ticket] = conversation
        ticket.uncached_tokens = self.uncached_tokens(ticket.request)
        label = (ticket.key, ticket.label)
        if ticket.label and (label not in self._by_label or self._by_label[label]):
            self._by_label[label] = conversation

    def _recognize(self, ticket: Ticket) -> Conversation | None:
        """The pausing conversation whose last prompt begins this one, or that has its label."""
        known = self._by_last_block
        last_block = next(filter(known.__contains__, reversed(ticket.request.block_hashes)), None)
        by_prefix = known.pop(last_block, None)
        by_label = self._by_label.get((ticket.key, ticket.label))
        if by_label and not by_label.pause:  # the client gives several conversations this label
            by_label = self._by_label[ticket.key, ticket.label] = None
        return by_prefix if by_prefix and by_prefix.pause else by_label

    def start(self, ticket: Ticket) -> None:
        if conversation := self._open.get(ticket):
            self.has_lost_one |= conversation.has_returned and conversation not in self._cached
            self._use(conversation, ticket.request)
            self._running.add(conversation)

    def leave(self, ticket: Ticket, now: float) -> None:
        request, conversation = ticket.request, self._open.pop(ticket, None)
        if not ticket.has_started:
            if conversation:
                conversation.pause = Pause(0, 0)  # its client has left, so nobody waits for it
            return
        if request.num_tokens < _FEWEST_TOKENS:
            return
        conversation = conversation or Conversation(ticket.key, ticket.weight)
        self._running.discard(conversation)
        self._use(conversation, request)
        self._cached[conversation] = None
        conversation.pause = self.patience.note_pause(request.num_tokens, now)
        blocks = (request.num_prompt_tokens - _REWRITTEN_TOKENS) // self._block_tokens
        if 0 < blocks <= len(request.block_hashes):
            self._by_last_block[request.block_hashes[blocks - 1]] = conversation
            if len(self._by_last_block) > _REMEMBERED:
                self._by_last_block.popitem(last=False)

    def _use(self, conversation: Conversation, request: Request) -> None:
        self._drop(conversation)
        conversation.chunks = request.block_hashes[self._chunk_blocks - 1 :: self._chunk_blocks]
        conversation.tokens = request.num_tokens
        self._tokens += conversation.tokens
        for chunk in conversation.chunks:
            if other := self._last_user.get(chunk):
                other.tokens -= self._chunk_tokens
                self._tokens -= self._chunk_tokens
            self._last_user[chunk] = conversation
        while self._cached and (self._tokens > self.cache_tokens or self._is_crowded()):
            self._drop(next(iter(self._cached)))

    def _is_crowded(self) -> bool:
        """Those that share all their tokens take no room, so nothing else would drop them."""
        return len(self._cached) > _REMEMBERED

    def _drop(self, conversation: Conversation) -> None:
        self._cached.pop(conversation, None)
        for chunk in conversation.chunks:
            if self._last_user.get(chunk) is conversation:
                del self._last_user[chunk]
        self._tokens -= conversation.tokens
        conversation.tokens, conversation.chunks = 0, ()

    def uncached_tokens(self, request: Request) -> int:
        hashes, known = request.block_hashes, self._last_user
        ends = range(self._chunk_blocks - 1, len(hashes), self._chunk_blocks)
        cached_chunks = bisect_left(ends, True, key=lambda end: hashes[end] not in known)
        return request.num_tokens - cached_chunks * self._chunk_tokens

    def is_newcomer(self, ticket: Ticket) -> bool:
        """Whether it has no place in the cache: it is new, or was evicted while it paused."""
        conversation = self._open.get(ticket)
        return bool(conversation and conversation not in self._cached and not ticket.has_started)

    def has_room(self, tokens: int, now: float) -> bool:
        """Whether these would push out only conversations that are not worth waiting for."""
        missing = self._tokens + tokens - FILL * self.cache_tokens
        for conversation in self._cached:
            if missing <= 0:
                break
            if self._is_awaited(conversation, now):
                return False
            missing -= conversation.tokens
        return True

    def _is_awaited(self, conversation: Conversation, now: float) -> bool:
        pause = conversation.pause
        return pause is None or now - pause.began < self.patience.seconds(now)

    def residents(self, now: float) -> Iterator[Conversation]:
        yield from self._running
        yield from (each for each in self._cached if self._is_awaited(each, now))

    def used_since(self, time: float) -> Iterator[Conversation]:
        """Those that are cached and do not run now."""
        for conversation in reversed(self._cached):
            if conversation.pause and 0 < conversation.pause.began < time:
                return
            yield conversation
