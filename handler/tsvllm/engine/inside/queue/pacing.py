"""Learns how many tokens of a batch a step can take before interactive requests are slowed.

It times the engine's steps, so it needs to know nothing of the model or the device.
"""

import enum
from collections import deque
from statistics import median

_SLOWDOWN = 1.33  # how much longer a batch may make the steps that decode interactive replies
# A request that arrives waits for the step under way, which may take this part of a prefill's time.
_PART_OF_A_PREFILL = 0.4
_LONGEST_STEP_S = 1  # of a batch that is alone, since a request may come at any moment
_TIME_DECODING_EVERY = 24  # steps; in one of these the batch sits out


class Interactive(enum.Enum):
    """What the requests that are not a batch's are doing in a step."""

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
        """Of any step. A short one is mostly overhead, so it shows only that more would fit."""
        if tokens and seconds > 0:
            fitting = max(1, tokens * _LONGEST_STEP_S / seconds)
            if seconds > _LONGEST_STEP_S or fitting > self._tokens_alone:
                self._tokens_alone = fitting

    def note_step(self, interactive: Interactive, allowed: int, used: int, seconds: float) -> None:
        """If the batch used none of its tokens, it needs more, as when a prompt cannot be split."""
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
