"""What each key has spent of its limits. The plugin enforces them, from figures worked out here."""

from collections import Counter
from collections.abc import Mapping

from tsvllm.controller.usage.periods import Span, start_of
from tsvllm.keys import FIXED_NAME, FIXED_TEAM

BUDGET_SPANS: tuple[Span, ...] = ("day", "month")


class Spending:
    """Tokens here are a key's prompt and output tokens together."""

    def __init__(self, now: float) -> None:
        self.starts = {span: start_of(span, now) for span in BUDGET_SPANS}
        # The time at which each key's usage from earlier runs will have drained from its
        # tokens_per_minute bucket.
        self.rate_resets_at: Mapping[str, float] = {}
        self.teams: dict[str, str] = {}  # also of revoked keys, whose last requests may still run
        self.revision = 0  # it rises whenever the plugin needs a new `stop_at` for the same budget
        self._known_to_plugin: Counter[str] = Counter()
        self._used: dict[Span, Counter[str]] = {span: Counter() for span in BUDGET_SPANS}

    def team_of(self, key: str) -> str:
        return FIXED_TEAM if FIXED_NAME.fullmatch(key) else self.teams.get(key, "")

    def restore(
        self, used: Mapping[Span, Mapping[str, int]], rate_resets_at: Mapping[str, float]
    ) -> None:
        """Adds what earlier runs of the server have stored."""
        for span, tokens in used.items():
            self._used[span].update(tokens)
        self.rate_resets_at = rate_resets_at
        self.revision += 1

    def add(self, key: str, tokens: int, now: float, is_known_to_plugin: bool) -> None:
        self.turn_periods(now)
        for used in self._used.values():
            used[key] += tokens
        if is_known_to_plugin:
            self._known_to_plugin[key] += tokens
        else:
            self.revision += 1

    def turn_periods(self, now: float) -> None:
        for span, start in self.starts.items():
            if (current := start_of(span, now)) > start:
                self.starts[span] = current
                self._used[span].clear()
                self.revision += 1

    def used(self, key: str, span: Span) -> int:
        return self._used[span][key]

    def stop_at(self, key: str, span: Span, budget: int) -> int:
        """The value of the plugin's own token count for this key at which the budget is spent.

        The plugin counts only interactive requests, and only since the server started.
        """
        return self._known_to_plugin[key] + budget - self.used(key, span)
