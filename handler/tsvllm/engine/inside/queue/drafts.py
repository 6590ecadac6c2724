"""Chooses how many tokens each request drafts in the next step, from what drafts gain and cost.

All requests of a step draft the same number, since only such steps have a CUDA graph of their own.
"""

import math
from array import array
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

_NEW_WEIGHT = 1 / 8  # of each step, in a reply's average gain
# A reply that had no drafts is taken to be copying from its context if its last this many tokens
# also occur earlier there. That counts as a step in which this many drafts were accepted.
_MATCH_TOKENS = 3
_LEAST_GAIN = 1.02
_TIMED_STEPS = 3
_TIMES_LAST_STEPS = 512  # then they are measured anew, since the contexts' lengths have changed
_TOKEN_BYTES = array("i").itemsize


@dataclass(slots=True)
class _Reply:
    gains: list[float]  # the drafts that a step would accept, at each number of drafts
    context: bytearray = field(default_factory=bytearray)

    def is_copying(self, tokens: Sequence[int]) -> bool:
        context = self.context
        context += array("i", tokens[len(context) // _TOKEN_BYTES :]).tobytes()
        ending = context[-_MATCH_TOKENS * _TOKEN_BYTES :]
        return context.find(ending, 0, -_TOKEN_BYTES) >= 0


@dataclass(slots=True)
class _Times:
    seconds: deque[float] = field(default_factory=lambda: deque(maxlen=_TIMED_STEPS))
    last_step: int = 0


class DraftRule:
    def __init__(self, most_drafts: Sequence[int]) -> None:
        """`most_drafts` is the limit for each number of requests in a step."""
        self._most_drafts = most_drafts
        self._counts = sorted({0, *most_drafts})
        self._replies: defaultdict[str, _Reply] = defaultdict(
            lambda: _Reply([0.0] * len(self._counts))
        )
        self._times: defaultdict[tuple[int, int], _Times] = defaultdict(_Times)
        self._steps = 0

    def may_draft(self, num_requests: int) -> bool:
        return self._most_drafts[num_requests] > 0

    def choose(self, request_ids: Sequence[str]) -> int:
        """The number of drafts that should give these requests the most tokens a second."""
        size = len(request_ids)
        if not self.may_draft(size):
            return 0
        rows = (self._replies[name].gains for name in request_ids)
        gains = dict(zip(self._counts, map(sum, zip(*rows, strict=True)), strict=False))
        known = self._known_seconds(size)

        def tokens_per_s(count: int) -> float:
            seconds = known.get(count) or _hoped_for_seconds(known, count, size)
            return (size + gains.get(count, 0)) / seconds / (_LEAST_GAIN if count else 1)

        return max((x for x in self._counts if x <= self._most_drafts[size]), key=tokens_per_s)

    def note_output(self, request_id: str, tokens: Sequence[int], drafted: int, new: int) -> None:
        """`tokens` are the whole context, with the `new` ones that this step has added."""
        reply = self._replies[request_id]
        if not drafted:
            accepted = _MATCH_TOKENS if reply.is_copying(tokens) else 0
        elif new > drafted:  # all were accepted, and more might have been
            accepted = 2 * drafted + 1
        else:
            accepted = new - 1
        if accepted or reply.gains[-1]:
            reply.gains = [
                gain + _NEW_WEIGHT * (min(accepted, count) - gain)
                for gain, count in zip(reply.gains, self._counts, strict=True)
            ]

    def note_step(self, size: int, drafts: int, seconds: float) -> None:
        """For a step in which all requests decoded, each with this number of drafts."""
        self._steps += 1
        times = self._times[_size_class(size), drafts]
        if self._steps - times.last_step > _TIMES_LAST_STEPS:
            times.seconds.clear()
        times.seconds.append(seconds)
        times.last_step = self._steps

    def close(self, request_id: str) -> None:
        self._replies.pop(request_id, None)

    def _known_seconds(self, size: int) -> dict[int, float]:
        by_count = {count: self._times[_size_class(size), count] for count in self._counts}
        return {
            count: median(times.seconds)
            for count, times in by_count.items()
            if len(times.seconds) == _TIMED_STEPS
            and self._steps - times.last_step <= _TIMES_LAST_STEPS
        }


def _size_class(size: int) -> int:
    """Steps whose numbers of requests are within about 40% share their times."""
    return round(2 * math.log2(size)) if size else 0


def _hoped_for_seconds(known: dict[int, float], count: int, size: int) -> float:
    """Estimates a step's time for a number of drafts that has not been timed.

    The estimate is optimistic, so that the number gets tried.
    """
    if fewer := [each for each in known if each < count]:
        least, most = fewer[0], fewer[-1]
        per_draft_s = max(0, known[most] - known[least]) / max(1, most - least)
        return known[most] + (count - most) * per_draft_s / 2
    # Drafts cost at most a tenth of a step, and a whole step's time for each 128 of them.
    hopes = (seconds / (1.1 + size * (each - count) / 128) for each, seconds in known.items())
    return min(hopes, default=1.0)
