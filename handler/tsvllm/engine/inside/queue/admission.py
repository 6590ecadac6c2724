"""Decides, within one step, which requests must wait so that cached conversations are not evicted.

A request that waits for this reason is "held". A conversation is "resident" if it is running, or if
it is in the KV cache and its next turn is expected soon.
"""

from collections import defaultdict
from functools import cached_property

from tsvllm.engine.inside.queue.conversations import FILL, Conversations
from tsvllm.engine.inside.queue.inputs import Ticket

# A request is never held if it adds at most this many tokens, and at most this fraction of the
# cache.
_SHORT_TOKENS = 1024
_SHORT_PART = 1 / 16


class Admission:
    def __init__(self, conversations: Conversations, now: float) -> None:
        self.held: list[Ticket] = []
        self._conversations = conversations
        self._now = now
        self._do_turns_return = conversations.keep_s(now) > 0
        self._does_holding_help = now >= conversations.pauses.no_holds_until
        self._admitted: defaultdict[str, float] = defaultdict(float)  # blocks, by key
        self._keys_held: set[str] = set()

    def in_order(self, tickets: list[Ticket]) -> list[Ticket]:
        """While holding is suspended, puts cached turns first, or they would be evicted waiting."""
        if self._do_turns_return and not self._does_holding_help:
            return sorted(tickets, key=self._may_wait)
        return tickets

    def may_start(self, ticket: Ticket) -> bool:
        """Whether a request may start now. Call it in the order in which requests should start."""
        conversations = self._conversations
        is_holding = self._do_turns_return and self._does_holding_help
        if not (is_holding and conversations.is_uncached(ticket)):
            return True
        is_next = ticket.key not in self._keys_held
        if is_next or ticket.uncached_tokens <= _SHORT_TOKENS:
            ticket.uncached_tokens = conversations.uncached_tokens(ticket.request)
        blocks = conversations.blocks(ticket.request.num_tokens, ticket.uncached_tokens)
        has_room = is_next and (self._fits(blocks) or self._is_within_share(ticket, blocks))
        if has_room or not self._may_wait(ticket):
            self._admitted[ticket.key] += blocks
            return True
        self._keys_held.add(ticket.key)
        self.held.append(ticket)
        conversations.last_held_at = self._now
        return False

    def _may_wait(self, ticket: Ticket) -> bool:
        conversations, tokens = self._conversations, ticket.uncached_tokens
        if not conversations.is_uncached(ticket):
            return False
        if self._now - ticket.arrived_at >= min(ticket.longest_hold_s, self._longest_hold_s):
            return False
        blocks = conversations.blocks(ticket.request.num_tokens, tokens)
        is_short = tokens <= _SHORT_TOKENS and blocks <= _SHORT_PART * conversations.capacity
        return not is_short and conversations.confirm_uncached(ticket)

    @cached_property
    def _longest_hold_s(self) -> float:
        """Longer holds would give more throughput, but starve those who are held."""
        return self._conversations.wait_without_admission_s(self._now)

    def _fits(self, blocks: float) -> bool:
        # Once one is held, smaller ones must not take each block that comes free.
        wanted = sum(self._admitted.values()) + blocks
        return not self.held and self._conversations.has_room(wanted, self._now)

    def _is_within_share(self, ticket: Ticket, blocks: float) -> bool:
        """A key with less than its share of the cache may evict other keys' conversations."""
        resident, weights = self._by_key
        others = sum(weights.values()) - weights.get(ticket.key, 0)
        share = FILL * ticket.weight / (ticket.weight + others)
        wanted = resident[ticket.key] + self._admitted[ticket.key] + blocks
        return others > 0 and wanted <= share * self._conversations.capacity

    @cached_property
    def _by_key(self) -> tuple[defaultdict[str, float], dict[str, float]]:
        """The blocks of each key's resident conversations, and each such key's weight."""
        blocks: defaultdict[str, float] = defaultdict(float)
        weights = {}
        for conversation in self._conversations.residents(self._now):
            blocks[conversation.key] += conversation.blocks
            weights[conversation.key] = conversation.weight
        return blocks, weights
