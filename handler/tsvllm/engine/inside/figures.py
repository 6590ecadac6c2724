"""How the engine's queue stands, for `status` and the metrics."""

from dataclasses import dataclass

_MEMORY = 0.995  # each new observation leaves this much of the earlier ones' weight


@dataclass
class Figures:
    queued: int = 0
    cache_hit_rate: float | None = None
    conversations_resident: int = 0
    conversations_waiting: int = 0
    tokens_per_step: float | None = None  # of one reply; None with no speculative decoding


class RecentRatio:
    def __init__(self) -> None:
        self._part = self._whole = 0.0

    def note(self, part: int, whole: int) -> None:
        self._part = _MEMORY * self._part + part
        self._whole = _MEMORY * self._whole + whole

    @property
    def value(self) -> float | None:
        return round(self._part / self._whole, 3) if self._whole else None
