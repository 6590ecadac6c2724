"""Decides, within one step, which requests must wait so that resident conversations stay cached."""

from collections import Counter
from functools import cached_property

from tsvllm.engine.inside.queue.conversations import FILL, Conversations
from tsvllm.engine.inside.queue.ticket import Ticket

# A request that adds no more than this to the cache is never held.
_SHORT_TOKENS = 1024
_SHORT_PART = 1 / 16


class Admission:
    def __init__(self, conversations: Conversations, now: float) -> None:
        self.held: list[Ticket] = []
        self._conversations = conversations
        self._now = now
        self._is_worth_waiting = conversations.patience.seconds(now) > 0
        self._short_tokens = min(_SHORT_TOKENS, _SHORT_PART * conversations.cache_tokens)
        self._admitted: Counter[str] = Counter()  # tokens, by key
        self._keys_held: set[str] = set()

    def may_start(self, ticket: Ticket) -> bool:
        """Ask in the order in which the requests should start."""
        if not (self._is_worth_waiting and self._conversations.is_newcomer(ticket)):
            return True
        is_next = ticket.key not in self._keys_held
        if is_next or ticket.uncached_tokens <= self._short_tokens:
            ticket.uncached_tokens = self._conversations.uncached_tokens(ticket.request)
        if (
            self._now >= ticket.held_until
            or ticket.uncached_tokens <= self._short_tokens
            or (is_next and (self._fits(ticket) or self._is_within_share(ticket)))
        ):
            self._admitted[ticket.key] += ticket.uncached_tokens
            return True
        self._keys_held.add(ticket.key)
        self.held.append(ticket)
        return False

    def _fits(self, ticket: Ticket) -> bool:
        # Once one is held, smaller ones must not take each bit of room that comes free.
        tokens = self._admitted.total() + ticket.uncached_tokens
        return not self.held and self._conversations.has_room(tokens, self._now)

    def _is_within_share(self, ticket: Ticket) -> bool:
        """A key that has less than its share of the cache pushes out those of other keys."""
        tokens, weights = self._by_key
        others = sum(weights.values()) - weights.get(ticket.key, 0)
        share = FILL * ticket.weight / (ticket.weight + others)
        wanted = tokens[ticket.key] + self._admitted[ticket.key] + ticket.uncached_tokens
        return others > 0 and wanted <= share * self._conversations.cache_tokens

    @cached_property
    def _by_key(self) -> tuple[Counter[str], dict[str, float]]:
        tokens: Counter[str] = Counter()
        weights = {}
        for conversation in self._conversations.residents(self._now):
            tokens[conversation.key] += conversation.tokens
            weights[conversation.key] = conversation.weight
        return tokens, weights
