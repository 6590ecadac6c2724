"""The tasks load: agents that each work through one task after another, and pause for tools."""

import asyncio
import math
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

from tsvllm.measure.load.sample import Sample
from tsvllm.measure.load.stats import Figures, milliseconds
from tsvllm.measure.load.workload import Body, Load, Prompt, Workload

Request = TypeVar("Request")
TURNS = 10  # in a task, on average
_RESULT_TOKENS = 50  # of a tool, on average


@dataclass(frozen=True)
class Turn:
    new_tokens: int  # the task itself in its first turn, and then a tool's result
    reply_tokens: int
    pause_s: float  # before it


def script(load: Load, seed: int) -> list[list[Turn]]:
    """The tasks, with `load.requests` turns in all. Every figure varies widely about its mean."""
    assert load.input_len
    rng = random.Random(f"{seed} {load}")

    def about(mean: float, largest_to_smallest: float) -> float:
        smallest = mean * math.log(largest_to_smallest) / (largest_to_smallest - 1)
        return smallest * largest_to_smallest ** rng.random()

    def turn(tokens: float, pause_s: float) -> Turn:
        return Turn(math.ceil(tokens), math.ceil(about(load.output_len, 10)), pause_s)

    tasks: list[list[Turn]] = []
    left = load.requests
    while left:
        turns = min(left, round(about(TURNS, 5)))
        later = [
            turn(about(_RESULT_TOKENS, 20), about(load.pause_s, 100)) for _ in range(turns - 1)
        ]
        tasks.append([turn(about(load.input_len, 5), 0), *later])
        left -= turns
    return tasks


def bodies(workload: Workload, load: Load, draw: str) -> list[Body]:
    """The replies in these are scripted, so that every server is asked the very same."""
    rng = random.Random(f"{workload.seed} {load} {draw}")
    made = []
    for task in script(load, workload.seed):
        messages = []
        for turn in task:
            messages.append({"role": "user", "content": workload.words.text(turn.new_tokens, rng)})
            prompt = Prompt(list(messages), turn.reply_tokens)
            made.append(workload.body(prompt, load, ignore_eos=True))
            reply = workload.words.text(turn.reply_tokens, rng)
            messages.append({"role": "assistant", "content": reply})
    return made


async def work(
    send: Callable[[Request], Awaitable[Sample]], requests: Sequence[Request], load: Load, seed: int
) -> Figures:
    """Turns a second are counted until the tasks run out, after which the load is a lighter one."""
    unsent = iter(requests)
    tasks = iter([(task, list(islice(unsent, len(task)))) for task in script(load, seed)])
    task_seconds: list[float] = []
    rates: list[float] = []
    start, answered = time.perf_counter(), 0

    async def agent() -> None:
        nonlocal answered
        for task, own_requests in tasks:
            began = time.perf_counter()
            for turn, request in zip(task, own_requests, strict=True):
                await asyncio.sleep(turn.pause_s)
                sample = await send(request)
                answered += sample.error is None
            task_seconds.append(time.perf_counter() - began)
        if answered:
            rates.append(answered / (time.perf_counter() - start))

    await asyncio.gather(*(agent() for _ in range(load.clients or 1)))
    return {"turns_per_s": rates[0] if rates else None, **milliseconds("task", task_seconds)}
