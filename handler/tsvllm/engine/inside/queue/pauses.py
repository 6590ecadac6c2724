"""Learns how long to keep an idle conversation in the KV cache while other requests wait.

Prefilling a conversation again takes the engine's time, and keeping it takes the cache's. If the
engine can fill its whole cache in ten seconds, then to lose a conversation costs as much as to keep
it for ten seconds. The time to keep one is the limit that would have cost least over recent pauses.
"""

from collections import deque
from dataclasses import dataclass

_PAUSES = 2048
_MARGIN = 1.25  # the next pause may be a little longer than the longest so far
_FEWEST_TOKENS_TIMED = 256  # a smaller step shows the engine's overhead, not its speed
# Making new conversations wait is judged over this many returning turns. If too few of those hit
# the cache even so, no request is made to wait for several times as long as those turns took.
_TRIAL_TURNS = 64
_FEWEST_HITS = 1 / 4
_REST_TIMES = 8
_LONGEST_REST_S = 600


@dataclass(slots=True)
class Pause:
    began: float
    tokens: int
    blocks: float
    ended: float | None = None  # it stays None if the conversation is over


class PauseStatistics:
    def __init__(self) -> None:
        self.prefill_tokens_per_s = self.no_holds_until = 0.0
        self._pauses: deque[Pause] = deque(maxlen=_PAUSES)
        self._speeds: deque[float] = deque(maxlen=32)
        self._seconds = self._good_until = 0.0
        self._trial: list[tuple[float, bool]] = []  # the time of each turn, and whether it hit

    def note_pause(self, pause: Pause) -> None:
        self._pauses.append(pause)

    def note_turn_while_holding(self, has_hit: bool, now: float) -> None:
        self._trial.append((now, has_hit))
        if len(self._trial) == _TRIAL_TURNS:
            times, hits = zip(*self._trial, strict=True)
            if sum(hits) < _FEWEST_HITS * _TRIAL_TURNS:
                rest_s = min(_REST_TIMES * (now - times[0]), _LONGEST_REST_S)
                self.no_holds_until = now + rest_s
            self._trial.clear()

    def note_step(self, tokens: int, seconds: float) -> None:
        if tokens >= _FEWEST_TOKENS_TIMED and seconds > 0:
            self._speeds.append(tokens / seconds)

    def seconds(self, capacity: int, now: float) -> float:
        """How long to wait for a conversation's next turn before it may be evicted.

        It is 0 if waiting does not pay, as when few conversations return, or they return late.
        """
        if now >= self._good_until and self._speeds:
            self.prefill_tokens_per_s = sorted(self._speeds)[len(self._speeds) * 3 // 4]
            self._seconds = _MARGIN * self._cheapest_limit(capacity, now)
            # More pauses take longer to analyse, so the result is then reused for longer.
            self._good_until = now + len(self._pauses) / _PAUSES
        return self._seconds

    def _cheapest_limit(self, capacity: int, now: float) -> float:
        """Gains and costs are in seconds of the whole engine's time, or of its whole cache."""
        kept_blocks = sum(each.blocks for each in self._pauses)
        gain = best_gain = best_limit = last = 0.0
        for pause in sorted(self._pauses, key=lambda each: (each.ended or now) - each.began):
            seconds = (pause.ended or now) - pause.began
            gain -= kept_blocks / capacity * (seconds - last)
            if pause.ended:
                gain += pause.tokens / self.prefill_tokens_per_s
            if gain > best_gain:
                best_gain, best_limit = gain, seconds
            kept_blocks, last = kept_blocks - pause.blocks, seconds
        return best_limit
