"""Learns how long a conversation's place in the cache is worth keeping while it pauses.

Computing a conversation again takes the engine's time, and keeping it takes the cache's. If the
engine can fill its whole cache in ten seconds, then to lose a conversation costs as much as to keep
its place for ten seconds. The patience is the limit that would have cost least over recent pauses.
"""

from collections import deque
from dataclasses import dataclass

_PAUSES = 2048
_MARGIN = 1.25  # the next pause may be a little longer than the longest so far
_FEWEST_TOKENS_TIMED = 256  # a smaller step shows the engine's overhead, not its speed


@dataclass(slots=True)
class Pause:
    began: float
    tokens: int
    ended: float | None = None  # for good, if the conversation is over


class Patience:
    def __init__(self, cache_tokens: int) -> None:
        self.cache_tokens = cache_tokens
        self._pauses: deque[Pause] = deque(maxlen=_PAUSES)
        self._tokens_per_s: deque[float] = deque(maxlen=32)
        self._seconds = self._good_until = 0.0

    def note_pause(self, tokens: int, now: float) -> Pause:
        self._pauses.append(Pause(now, tokens))
        return self._pauses[-1]

    def note_step(self, tokens: int, seconds: float) -> None:
        if tokens >= _FEWEST_TOKENS_TIMED and seconds > 0:
            self._tokens_per_s.append(tokens / seconds)

    def seconds(self, now: float) -> float:
        """0 if waiting does not pay, as when few conversations return, or they return late."""
        if now >= self._good_until and self._tokens_per_s:
            self._seconds = _MARGIN * self._cheapest_limit(now)
            self._good_until = now + len(self._pauses) / _PAUSES  # more take longer to go through
        return self._seconds

    def _cheapest_limit(self, now: float) -> float:
        speeds = sorted(self._tokens_per_s)
        refill_s = self.cache_tokens / speeds[len(speeds) * 3 // 4]
        pauses = sorted(
            ((each.ended or now) - each.began, each.tokens, bool(each.ended))
            for each in self._pauses
        )
        kept_tokens = sum(each.tokens for each in self._pauses)
        gain = best_gain = best_limit = last = 0.0
        for seconds, tokens, has_returned in pauses:
            gain += has_returned * tokens * refill_s - kept_tokens * (seconds - last)
            if gain > best_gain:
                best_gain, best_limit = gain, seconds
            kept_tokens, last = kept_tokens - tokens, seconds
        return best_limit
