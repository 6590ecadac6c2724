"""Decides whose request gets the engine's next free slot: the key that has been served least.

This is the virtual token counter of Sheng et al., "Fairness in Serving Large Language Models".
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from tsvllm.engine.inside.queue.inputs import Ticket


@dataclass(eq=False)
class _Account:
    weight: float = 1.0
    served: float = 0.0  # tokens, divided by the weight
    open: int = 0


class FairShare:
    def __init__(self) -> None:
        self._by_key: defaultdict[str, _Account] = defaultdict(_Account)
        self._by_request: dict[str, _Account] = {}
        self._active: set[_Account] = set()

    def __len__(self) -> int:
        return len(self._by_request)

    @property
    def is_contested(self) -> bool:
        return len(self._active) > 1

    def open(self, request_id: str, key: str, weight: float) -> None:
        account = self._by_request[request_id] = self._by_key[key]
        if not account.open and self._active:
            # Time spent away earns no credit, or a newcomer would shut the others out.
            account.served = max(account.served, min(each.served for each in self._active))
        account.weight = weight
        account.open += 1
        self._active.add(account)

    def close(self, request_id: str) -> None:
        if account := self._by_request.pop(request_id, None):
            account.open -= 1
            if not account.open:
                self._active.remove(account)
            if not self._active:
                self._by_key.clear()  # no debt outlasts an idle engine

    def charge(self, tokens: Mapping[str, int]) -> None:
        """Counts one step's tokens, given by request."""
        for request_id, count in tokens.items():
            if account := self._by_request.get(request_id):
                account.served += count / account.weight

    def in_turn(
        self, waiting: Iterable[Ticket], may_start: Callable[[Ticket], bool]
    ) -> Iterator[Ticket]:
        """Those that may start, in the order in which they should. Each key's own order is kept."""
        by_account: defaultdict[_Account, list[Ticket]] = defaultdict(list)
        for ticket in waiting:
            by_account[self._by_request[ticket.request.request_id]].append(ticket)
        # Of two keys that are level, the one with fewer open requests goes first.
        turns = [
            (account.served, account.open, order, filter(may_start, tickets))
            for order, (account, tickets) in enumerate(by_account.items())
        ]
        heapq.heapify(turns)
        while turns:
            served, count, order, rest = heapq.heappop(turns)
            if chosen := next(rest, None):
                yield chosen
                served += chosen.uncached_tokens / chosen.weight
                heapq.heappush(turns, (served, count, order, rest))
