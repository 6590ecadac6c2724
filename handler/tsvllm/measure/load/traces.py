"""The shapes of agents' conversations: read from a file, or made up to resemble real ones."""

import math
import random
from bisect import bisect
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from tsvllm.config.text import typed
from tsvllm.errors import ConfigError
from tsvllm.measure.load.prompt_file import json_values
from tsvllm.measure.load.stats import percentile

_FORM = "each line is a list of turns, and a turn is [pause, shared, prompt, reply]"
# The median turn of a coding agent. The tables below give values at the shares in _QUANTILES.
PROMPT_TOKENS, REPLY_TOKENS, PAUSE_S = 104_000, 236, 13.0
_QUANTILES = (0, 0.1, 0.25, 0.5, 0.75, 0.9, 1)
_TURNS = (15, 20, 25, 45, 75, 120, 120)
_FIRST_PROMPTS = (12_000, 16_000, 18_000, 45_000, 90_000, 130_000, 200_000)
_NEW_TOKENS = (110, 250, 420, 850, 2000, 4700, 15_000)
_REPLIES = (50, 100, 150, REPLY_TOKENS, 420, 800, 3500)
_PAUSES = (1, 5, 7, PAUSE_S, 56, 260, 3500)
_CONVERSATIONS = 200


class Turn(NamedTuple):
    pause_s: float  # before it
    shared_tokens: int  # at the start of its prompt, which equal the prompt of the turn before
    prompt_tokens: int
    reply_tokens: int

    def scaled(self, prompt: float, reply: float, pause: float) -> "Turn":
        return Turn(
            self.pause_s * pause,
            round(self.shared_tokens * prompt),
            max(1, round(self.prompt_tokens * prompt)),
            max(1, round(self.reply_tokens * reply)),
        )

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.reply_tokens


Trace = list[Turn]  # one conversation


def read_traces(path: Path) -> list[Trace]:
    traces = []
    for line, value in json_values(path, _FORM):
        for turns in value if _depth(value) == 3 else [value]:  # a JSON array of all of them
            if not isinstance(turns, list):
                raise ConfigError(_FORM, where=f"{path}:{line}")
            traces.append([_turn(x, f"{path}:{line}, turn {n}") for n, x in enumerate(turns, 1)])
    if not any(traces):
        raise ConfigError(f"there is no turn here; {_FORM}", where=str(path))
    return [trace for trace in traces if trace]


def _depth(value: Any) -> int:
    return 1 + _depth(value[0]) if isinstance(value, list) and value else 0


def _turn(values: Any, where: str) -> Turn:
    if not isinstance(values, list) or len(values) != len(Turn._fields):
        raise ConfigError(_FORM, where=where)
    pause_s, *tokens = numbers = [typed(x) if isinstance(x, str) else x for x in values]
    if not all(type(x) in (int, float) and 0 <= x < 1e12 for x in numbers):
        raise ConfigError(f"expected four numbers of 0 or more, not {values}", where=where)
    turn = Turn(pause_s, *map(round, tokens))
    if turn.shared_tokens > turn.prompt_tokens:
        raise ConfigError(f"it shares more tokens than its prompt has; {_FORM}", where=where)
    return turn


def made_up_traces(prompt_tokens: int, reply_tokens: int, pause_s: float) -> list[Trace]:
    """Conversations whose median turn is as given, and that vary as a coding agent's do."""
    rng = random.Random(0)

    def draw(values: Sequence[float]) -> float:
        share = rng.random()
        high = bisect(_QUANTILES, share)
        way = (share - _QUANTILES[high - 1]) / (_QUANTILES[high] - _QUANTILES[high - 1])
        return values[high - 1] * (values[high] / values[high - 1]) ** way

    def conversation() -> Trace:
        turns = [Turn(0, 0, round(draw(_FIRST_PROMPTS)), round(draw(_REPLIES)))]
        for _ in range(round(draw(_TURNS)) - 1):
            shared = turns[-1].prompt_tokens
            prompt = shared + round(draw(_NEW_TOKENS))
            turns.append(Turn(draw(_PAUSES), shared, prompt, round(draw(_REPLIES))))
        return turns

    traces = [conversation() for _ in range(_CONVERSATIONS)]
    typical = median(turn.prompt_tokens for trace in traces for turn in trace)
    scales = (prompt_tokens / typical, reply_tokens / REPLY_TOKENS, pause_s / PAUSE_S)
    return [[turn.scaled(*scales) for turn in trace] for trace in traces]


def scale_to_fit(traces: Sequence[Trace], context: float) -> float:
    """The largest scale, up to 1, at which 95% of the turns fit the context. It has two digits."""
    lengths = sorted(turn.tokens for trace in traces for turn in trace)
    exact = min(1, context / max(1, percentile(lengths, 95)))
    digits = 1 - math.floor(math.log10(exact))
    return math.floor(exact * 10**digits) / 10**digits


def fitting_turns(traces: Sequence[Trace], scale: float, context: float, seed: int) -> list[Turn]:
    """All conversations end to end in a seeded order, scaled, without turns that are too long."""
    turns = []
    for trace in random.Random(seed).sample(traces, len(traces)):
        shared = 0  # what the next turn can have in common with the last one that was kept
        for turn in (each.scaled(scale, scale, scale) for each in trace):
            shared = min(shared, turn.shared_tokens)
            if turn.tokens <= context:
                turns.append(turn._replace(shared_tokens=shared))
                shared = turn.prompt_tokens
    if not turns:
        raise ConfigError(f"no turn fits the model's context of {context} tokens; lower --scale")
    return turns
