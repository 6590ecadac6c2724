"""Learns how many tokens of a batch a step can take before people notice.

It times the engine's steps, so it needs to know nothing of the model or the device.
"""

import enum
from collections import deque
from statistics import median

_SLOWDOWN = 1.33  # of the steps that make people's replies
# Someone who arrives waits for the step under way, which may take this part of a prompt's time.
_PART_OF_A_PROMPT = 0.4
_LONGEST_STEP_S = 1  # of a batch that is alone, since someone may come at any moment
_TIME_REPLIES_EVERY = 24  # steps; in one of these the batch sits out


class People(enum.Enum):
    """What the requests that are not a batch's are doing in a step."""

    PROMPTING = enum.auto()
    REPLYING = enum.auto()
    EXPECTED = enum.auto()  # none is open, but one was a moment ago
    AWAY = enum.auto()


class Pacing:
    def __init__(self, most_tokens: int) -> None:
        self._most_tokens = most_tokens
        self._tokens = {People.REPLYING: 8.0, People.EXPECTED: 8.0, People.AWAY: 128.0}
        # The seconds of recent steps that had no batch in them.
        self._replying_s: deque[float] = deque(maxlen=5)
        self._prompting_s: deque[float] = deque(maxlen=9)
        self._steps = 0

    def allowance(self, people: People) -> int | None:
        """The batch's tokens in the next step. None is no limit."""
        if people is People.AWAY and self._tokens[people] >= self._most_tokens:
            return None
        if people is People.PROMPTING:
            return 0
        if people is People.REPLYING:
            self._steps += 1
            if len(self._replying_s) < 3 or self._steps % _TIME_REPLIES_EVERY == 0:
                return 0
        return int(self._tokens[people])

    def note_speed(self, tokens: int, seconds: float) -> None:
        """Of any step. A short one is mostly overhead, so it shows only that more would fit."""
        if tokens and seconds > 0:
            fitting = max(1, tokens * _LONGEST_STEP_S / seconds)
            if seconds > _LONGEST_STEP_S or fitting > self._tokens[People.AWAY]:
                self._tokens[People.AWAY] = fitting

    def note_step(self, people: People, allowed: int, used: int, seconds: float) -> None:
        if people is People.AWAY:
            if allowed and not used:  # a line needs more, as when its prompt cannot be split
                self._tokens[people] *= 2
            return
        if people is People.PROMPTING:
            self._prompting_s.append(seconds)
        elif people is People.REPLYING and not used:
            self._replying_s.append(seconds)
        if not allowed or not (self._replying_s or self._prompting_s):
            return
        goal_s = _SLOWDOWN * median(self._replying_s or self._prompting_s)
        if people is People.EXPECTED and self._prompting_s:
            goal_s = max(goal_s, _PART_OF_A_PROMPT * median(self._prompting_s))
        change = max(0.5, goal_s / max(seconds, goal_s / 1.5))
        # A step that was far from full does not show that more would fit. An empty one shows that
        # a line needs more, as when its prompt cannot be split.
        if change < 1 or not used or used > 0.75 * allowed:
            self._tokens[people] = min(max(1, self._tokens[people] * change), self._most_tokens)
