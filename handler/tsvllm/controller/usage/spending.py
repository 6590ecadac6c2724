"""What each key has spent of its limits. The plugin enforces them, from figures worked out here."""

from collections import Counter
from collections.abc import Mapping

from tsvllm.controller.usage.periods import Span, start_of

BUDGET_SPANS: tuple[Span, ...] = ("day", "month")


class Spending:
    """Tokens here are a key's prompt and output tokens together."""

    def __init__(self, now: float) -> None:
        self.starts = {span: start_of(span, now) for span in BUDGET_SPANS}
        self.paid_at: dict[str, float] = {}  # when tokens_per_minute will have paid for them all
        self.revision = 0  # rises when `stop_at` changes for any reason but a new budget
        self._per_minute: Mapping[str, int] = {}
        self._this_run: Counter[str] = Counter()
        self._used: dict[Span, Counter[str]] = {span: Counter() for span in BUDGET_SPANS}

    def set_rates(self, tokens_per_minute: Mapping[str, int]) -> None:
        self._per_minute = tokens_per_minute

    def restore(self, used: Mapping[Span, Mapping[str, int]], paid_at: Mapping[str, float]) -> None:
        """Adds what earlier runs of the server have stored."""
        for span, tokens in used.items():
            self._used[span].update(tokens)
        self.paid_at = {**paid_at, **self.paid_at}
        self.revision += 1

    def add(self, key: str, tokens: int, now: float) -> None:
        self.turn_periods(now)
        for counter in (self._this_run, *self._used.values()):
            counter[key] += tokens
        if rate := self._per_minute.get(key):
            self.paid_at[key] = max(self.paid_at.get(key, 0), now) + tokens * 60 / rate

    def turn_periods(self, now: float) -> None:
        for span, start in self.starts.items():
            if (current := start_of(span, now)) > start:
                self.starts[span] = current
                self._used[span].clear()
                self.revision += 1

    def used(self, key: str, span: Span) -> int:
        return self._used[span][key]

    def stop_at(self, key: str, span: Span, budget: int) -> int:
        """The plugin counts a key's tokens since the server started. This count ends the budget."""
        return self._this_run[key] + budget - self.used(key, span)

    def debt(self, key: str, now: float) -> int:
        """The tokens that the key's tokens_per_minute has not paid for yet."""
        unpaid_s = max(0, self.paid_at.get(key, 0) - now)
        return round(unpaid_s * self._per_minute.get(key, 0) / 60)
