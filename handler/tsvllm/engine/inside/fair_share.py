"""Decides whose request gets the engine's next free place: the key that has been served least.

This is the virtual token counter of Sheng et al., "Fairness in Serving Large Language Models".
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol, TypeVar


class Waiting(Protocol):
    request_id: str
    num_prompt_tokens: int


W = TypeVar("W", bound=Waiting)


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

    def choose(self, waiting: Iterable[W], places: int) -> list[W]:
        """Who should take the next places, in order. Each key's own order is kept."""
        queues: defaultdict[_Account, list[W]] = defaultdict(list)
        for request in waiting:
            queue = queues[self._by_request[request.request_id]]
            if len(queue) < places:
                queue.append(request)
        # Of two keys that are level, the one with fewer open requests goes first.
        turns = [(each.served, each.open, order, each) for order, each in enumerate(queues)]
        heapq.heapify(turns)
        chosen: list[W] = []
        while turns and len(chosen) < places:
            served, count, order, account = heapq.heappop(turns)
            chosen.append(queues[account].pop(0))
            if queues[account]:
                served += chosen[-1].num_prompt_tokens / account.weight
                heapq.heappush(turns, (served, count, order, account))
        return chosen
