"""Finds the engine setting and client count that serve the most tokens within the targets.

While there are no more clients than `max_num_seqs`, that setting makes no difference. So one engine
with a large value, loaded with many client counts, stands for every smaller value. Only a change of
`max_num_batched_tokens` and the final confirmation need a restart.

The search depends on nothing but its measurements. Given those of an interrupted search, it takes
the same path again.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from tsvllm.measure.load.stats import Figures
from tsvllm.measure.servers.child import StartFailed, out_of_memory
from tsvllm.measure.tune.levels import Level, Setting, Targets, noise

SEARCH, CONFIRM, OVERLOAD = "search", "confirm", "overload"
# The client counts that may be tried. They are about 4% apart, so one is always near the best.
LADDER = sorted({round(2 ** (step / 18)) for step in range(10 * 18 + 1)})
REPEATS = 3
_FIRST_CLIENTS = 8
_LEAST_GAIN = 0.02
_MOST_BATCHES_IN_FLIGHT = 4  # a longer queue adds no throughput, and takes long to measure
# Latencies as shares of their targets. A run between these two could be luck, and is repeated.
_CLEARLY_MET, _CLEARLY_MISSED = 0.8, 1.5
_EASILY_MET = 0.5
_TOKENS_STEP, _LEAST_TOKENS, _MOST_TOKENS = 4, 64, 32768


class OutOfTime(Exception):
    """This phase of the search has used its share of the budget."""


# Takes a setting, a client count, the phase and the repeat's number.
Measure = Callable[[Setting, int, str, int], Figures]


@dataclass(frozen=True)
class Space:
    """What the search may try."""

    first: Setting
    clients: Sequence[int] = tuple(LADDER)
    fixed: bool = False  # the model was compiled for `first`
    least_tokens: int = _LEAST_TOKENS  # the lowest `max_num_batched_tokens`


class Search:
    def __init__(self, measure: Measure, targets: Targets, space: Space) -> None:
        self._measure = measure
        self._targets = targets
        self._space = space
        self.levels: dict[str, dict[tuple[Setting, int], Level]] = {SEARCH: {}, CONFIRM: {}}
        self.winner: Level | None = None
        self.choice: Level | None = None
        self.out_of_time = False

    def run(self) -> None:
        """Leaves the search's best in `winner`, and what fresh runs confirmed in `choice`."""
        try:
            self._search_seqs()
            if not self._space.fixed:
                self._search_tokens()
        except OutOfTime:
            self.out_of_time = True
            for setting in self.settings():
                self._consider(self.best(setting))
        if self.winner and self.winner.strain <= 1:
            self._confirm(self.winner)

    @property
    def tie(self) -> float:
        """Throughputs that differ by less than this share, two standard errors, count as equal."""
        levels = self._all_levels()
        spread = noise([run["tokens_per_s"] for run in level.runs] for level in levels)
        return max(_LEAST_GAIN, 2 * spread * math.sqrt(2 / REPEATS))

    def settings(self) -> list[Setting]:
        return list(dict.fromkeys(setting for setting, _ in self.levels[SEARCH]))

    def tried(self, setting: Setting, phase: str = SEARCH) -> list[Level]:
        levels = [level for level in self.levels[phase].values() if level.setting == setting]
        return sorted(levels, key=lambda level: level.clients)

    def best(self, setting: Setting) -> Level:
        """The fastest level within the targets, or else the one that came nearest."""
        return max(self.tried(setting), key=lambda x: (-max(1, x.strain), x.tokens_per_s))

    def limit(self, level: Level, phase: str = SEARCH) -> Level | None:
        """The lowest level, from this one up, that missed a target."""
        above = (x for x in self.tried(level.setting, phase) if x.clients >= level.clients)
        missed = (x for x in above if not self._meets_targets(x, phase) and x is not self.choice)
        return next(missed, None)

    def _all_levels(self) -> list[Level]:
        return [level for phase in self.levels.values() for level in phase.values()]

    def _search_seqs(self) -> None:
        """Finds `max_num_seqs`. `too_wide` is the lowest value of it that is known not to start."""
        setting, too_wide = self._space.first, math.inf
        while self.winner is None:
            try:
                self._explore(setting, _FIRST_CLIENTS, 2)
            except StartFailed as error:
                if self._space.fixed:
                    raise
                if out_of_memory(str(error)):
                    too_wide = setting.max_num_seqs
                setting = _after_failure(setting, error)
        # If the best run used every slot of the engine, an engine with more slots may do better.
        while not self._space.fixed and self.winner.clients == setting.max_num_seqs:
            seqs = setting.max_num_seqs
            wider = min(self._space.clients[-1], seqs * (4 if seqs * 4 < too_wide else 2))
            if not seqs < wider < too_wide or self.winner.strain > 1:
                break
            try:
                setting = Setting(wider, max(wider, setting.max_num_batched_tokens or 0))
                self._explore(setting, seqs * 2, 2)
            except StartFailed:
                setting, too_wide = self.winner.setting, wider

    def _search_tokens(self) -> None:
        """Moves `max_num_batched_tokens` up or down, for as long as that finds a new winner."""
        assert self.winner is not None
        limit = self.limit(self.winner)
        # Smaller steps let running requests decode sooner; larger ones finish prompts sooner.
        factors = [_TOKENS_STEP, 1 / _TOKENS_STEP] if limit else [_TOKENS_STEP]
        if limit and limit.binding != "ttft_p95_ms":
            factors.reverse()
        for factor in factors:
            start = self.winner
            while setting := self._next_token_budget(self.winner, factor):
                before = self.winner
                with suppress(StartFailed):
                    self._explore(setting, before.clients, 1.2)
                if self.winner is before:
                    break
            if self.winner is not start:
                return

    def _next_token_budget(self, level: Level, factor: float) -> Setting | None:
        """The next `max_num_batched_tokens`, unless this load could not tell the two apart."""
        tokens = level.setting.max_num_batched_tokens
        run = level.runs[0]
        if tokens is None or not run["completed"]:
            return None
        other = round(tokens * factor)
        clients = (self.limit(level) or level).clients
        burst = clients * run["input_tokens"] / run["completed"]
        least = max(self._space.least_tokens, level.clients)
        if min(tokens, other) >= burst or not least <= other <= _MOST_TOKENS:
            return None
        return Setting(min(level.setting.max_num_seqs, other), other)

    def _explore(self, setting: Setting, start: int, step: float) -> None:
        """Finds the best client count of one setting, and lets it challenge the winner."""
        ladder = list(self._space.clients)
        if not self._space.fixed:
            ladder = [n for n in ladder if n <= setting.max_num_seqs] or ladder[:1]
        self._find_most_clients(setting, ladder, start, step, SEARCH)
        # The best of many noisy runs is partly luck, so it is repeated before it counts.
        while len((best := self.best(setting)).runs) < REPEATS and best.strain <= _CLEARLY_MISSED:
            self._level(setting, best.clients, SEARCH, REPEATS)
        self._consider(best)

    def _consider(self, level: Level) -> None:
        """Makes this the winner if it is better. In a tie, the one nearer the user's own stays."""
        winner = self.winner
        if winner is None:
            better = True
        elif winner.strain > 1:
            better = level.strain <= 1 or level.strain * (1 + self.tie) < winner.strain
        else:
            better = level.strain <= 1 and level.tokens_per_s > winner.tokens_per_s * (1 + self.tie)
        if better:
            self.winner = level

    def _find_most_clients(
        self, setting: Setting, ladder: list[int], start: int, step: float, phase: str
    ) -> None:
        """Finds the most clients on `ladder` that meet the targets.

        It moves away from `start` in growing steps until one count passes and another fails, and
        then bisects between them. It stops early where more clients give no more throughput.
        """
        good, bad = -1, len(ladder)
        at = bisect_left(ladder, start)
        while bad - good > 1:
            at = min(max(at, good + 1), bad - 1)
            level = self._level(setting, ladder[at], phase)
            if not self._meets_targets(level, phase):
                bad = at
            elif phase == SEARCH and good >= 0 and self._is_saturated(setting, ladder[good], level):
                peak = self.best(setting).clients
                for clients in (peak / math.sqrt(2), min(peak * math.sqrt(2), ladder[at])):
                    self._level(setting, ladder[bisect_left(ladder, clients)], phase)
                return
            else:
                good = at
            if bad == len(ladder):
                at = bisect_left(ladder, ladder[at] * step)
            elif good < 0:
                at = bisect_right(ladder, ladder[at] / step) - 1
            else:
                at = (good + bad) // 2
            step = min(2, step * step)

    def _is_saturated(self, setting: Setting, fewer: int, more: Level) -> bool:
        """Whether twice the clients gave no more throughput, even when both were run again."""
        if more.clients < 2 * fewer:
            return False
        for runs in (1, REPEATS):
            low, high = (self._level(setting, n, SEARCH, runs) for n in (fewer, more.clients))
            if high.tokens_per_s > low.tokens_per_s * (1 + _LEAST_GAIN):
                return False
        return True

    def _level(self, setting: Setting, clients: int, phase: str, least_runs: int = 1) -> Level:
        """Runs this level until it is clear whether it meets the targets."""
        level = self.levels[phase].get((setting, clients)) or Level(setting, clients, self._targets)
        while len(level.runs) < least_runs or _undecided(level, phase):
            level.runs.append(self._measure(setting, clients, phase, len(level.runs)))
            self.levels[phase][setting, clients] = level
            # Clients that start together stay in step, which hides how much each new prompt
            # slows the others' tokens. Real arrivals do not.
            if phase == CONFIRM and level.overload is None and level.strain <= 1:
                level.overload = self._measure(setting, clients, OVERLOAD, 0)
        return level

    def _meets_targets(self, level: Level, phase: str) -> bool:
        if phase == SEARCH:
            return level.strain <= 1
        # The next run must meet the targets too, so leave a margin for the noise.
        margin = 1 + 2 * noise(each.strains for each in self._all_levels())
        if level.overload is None or not _always_met(level):
            return False
        return max(level.strain, self._targets.strain(level.overload)) * margin <= 1

    def _confirm(self, winner: Level) -> None:
        """Runs the final setting on new prompts, and finds how many requests it may hold."""
        setting = winner.setting
        if not self._space.fixed:
            setting = replace(setting, max_num_seqs=min(winner.clients, setting.max_num_seqs))
        ladder = [n for n in self._space.clients if n <= winner.clients * _MOST_BATCHES_IN_FLIGHT]
        # On a noisy machine, the counts near the winner can all miss the targets and use up the
        # time. A count that met them easily is confirmed first, so that there is some choice.
        easy = [x.clients for x in self.tried(winner.setting) if x.worst_strain <= _EASILY_MET]
        fallback = [clients for clients in easy if clients <= winner.clients][-1:]
        try:
            for each in dict.fromkeys([setting, winner.setting]):
                with suppress(StartFailed):
                    for clients in fallback:
                        self._level(each, clients, CONFIRM)
                    self._find_most_clients(each, ladder, winner.clients, 1.1, CONFIRM)
                    break
        except OutOfTime:
            self.out_of_time = True
        met = [level for level in self.levels[CONFIRM].values() if _always_met(level)]
        met.sort(key=lambda level: level.clients)
        if safe := [level for level in met if self._meets_targets(level, CONFIRM)] or met[:1]:
            fastest = max(level.tokens_per_s for level in safe)
            # Of those that tie, the one with the most in flight refuses the fewest requests.
            self.choice = [x for x in safe if x.tokens_per_s * (1 + self.tie) >= fastest][-1]


def _always_met(level: Level) -> bool:
    return len(level.runs) >= REPEATS and level.worst_strain <= 1


def _undecided(level: Level, phase: str) -> bool:
    """Whether one more run of this level could change what we conclude from it."""
    if len(level.runs) >= REPEATS:
        return False
    if phase == CONFIRM:
        return level.worst_strain <= 1
    return _CLEARLY_MET < level.strains[0] < _CLEARLY_MISSED and (
        len(level.runs) < 2 or min(level.strains) <= 1 < max(level.strains)
    )


def _after_failure(setting: Setting, error: StartFailed) -> Setting:
    """What to try when no engine has started yet. Raises the error if no setting can mend it."""
    seqs, tokens = setting.max_num_seqs, setting.max_num_batched_tokens or _LEAST_TOKENS
    if out_of_memory(str(error)):
        if seqs > 1:
            return Setting(max(1, seqs // 4), max(tokens // 2, min(tokens, 2048)))
    elif "max_num_batched_tokens" in str(error) and tokens < _MOST_TOKENS:
        return Setting(seqs, tokens * _TOKENS_STEP)
    raise error
