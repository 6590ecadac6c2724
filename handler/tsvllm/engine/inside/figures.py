"""How the engine's queue stands, for `status` and the metrics."""

from dataclasses import dataclass

_MEMORY = 0.995  # each new prompt leaves this much of the earlier ones' weight
_FEWEST_TOKENS = 16  # more than our own checks send


@dataclass
class Figures:
    queued: int = 0
    cache_hit_rate: float | None = None
    conversations_resident: int = 0
    conversations_waiting: int = 0


class HitRate:
    def __init__(self) -> None:
        self._cached = self._tokens = 0.0

    def note(self, cached: int, tokens: int) -> None:
        self._cached = _MEMORY * self._cached + min(cached, tokens)
        self._tokens = _MEMORY * self._tokens + tokens

    @property
    def recent(self) -> float | None:
        return round(self._cached / self._tokens, 3) if self._tokens > _FEWEST_TOKENS else None
