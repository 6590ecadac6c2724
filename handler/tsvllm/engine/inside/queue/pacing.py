"""Learns how many tokens of batch requests fit in a step before interactive requests slow down.

It times the engine's steps, so it needs to know nothing of the model or the device.
"""

import enum
from collections import deque
from statistics import median

_SLOWDOWN = 1.33  # how much longer a batch may make the steps that decode interactive replies
# A request that arrives waits for the step under way, which may take this part of a prefill's time.
_PART_OF_A_PREFILL = 0.4
# This limits steps with only batch requests, since an interactive request may come at any moment.
_LONGEST_STEP_S = 1
# One step in this many runs no batch request, to time interactive decoding alone.
_TIME_DECODING_EVERY = 24


class Interactive(enum.Enum):
    """What the interactive requests are doing in a step."""

    PREFILLING = enum.auto()
    DECODING = enum.auto()
    RECENT = enum.auto()  # none runs, but one did a moment ago
    ABSENT = enum.auto()


class Pacing:
    def __init__(self, most_tokens: int) -> None:
        self._most_tokens = most_tokens
        self._tokens = {Interactive.DECODING: 8.0, Interactive.RECENT: 8.0}
        self._tokens_alone = 128.0
        # The seconds of recent steps that had no batch in them.
        self._decoding_s: deque[float] = deque(maxlen=5)
        self._prefilling_s: deque[float] = deque(maxlen=9)
        self._steps = 0

    def allowance(self, interactive: Interactive) -> int | None:
        """The batch's tokens in the next step. None is no limit."""
        if interactive is Interactive.ABSENT:
            return int(self._tokens_alone) if self._tokens_alone < self._most_tokens else None
        if interactive is Interactive.PREFILLING:
            return 0
        if interactive is Interactive.DECODING:
            self._steps += 1
            if len(self._decoding_s) < 3 or self._steps % _TIME_DECODING_EVERY == 0:
                return 0
        return int(self._tokens[interactive])

    def note_speed(self, tokens: int, seconds: float) -> None:
        """Learns from any step how many tokens fit in `_LONGEST_STEP_S`.

        A short step is mostly overhead, so it may raise that estimate but never lower it.
        """
        if tokens and seconds > 0:
            fitting = max(1, tokens * _LONGEST_STEP_S / seconds)
            if seconds > _LONGEST_STEP_S or fitting > self._tokens_alone:
                self._tokens_alone = fitting

    def note_step(self, interactive: Interactive, allowed: int, used: int, seconds: float) -> None:
        """Adjusts the tokens that batch requests are allowed, by how long this step took.

        If they used none, the allowance was too small, as when a prompt cannot be split.
        """
        if interactive is Interactive.ABSENT:
            if allowed and not used:
                self._tokens_alone *= 2
            return
        if interactive is Interactive.PREFILLING:
            self._prefilling_s.append(seconds)
        elif interactive is Interactive.DECODING and not used:
            self._decoding_s.append(seconds)
        if not allowed or not (self._decoding_s or self._prefilling_s):
            return
        goal_s = _SLOWDOWN * median(self._decoding_s or self._prefilling_s)
        if interactive is Interactive.RECENT and self._prefilling_s:
            goal_s = max(goal_s, _PART_OF_A_PREFILL * median(self._prefilling_s))
        change = max(0.5, goal_s / max(seconds, goal_s / 1.5))
        # A step that was far from full does not show that more would fit.
        if change < 1 or not used or used > 0.75 * allowed:
            tokens = self._tokens[interactive] * change
            self._tokens[interactive] = min(max(1, tokens), self._most_tokens)
