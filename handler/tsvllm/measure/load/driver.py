"""Applies a load through any `send`, and sums up what came back."""

import asyncio
import gc
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from itertools import accumulate
from typing import TypeVar

from tsvllm.measure import progress
from tsvllm.measure.load.sample import Sample
from tsvllm.measure.load.stats import Figures, summarize
from tsvllm.measure.load.tasks import work
from tsvllm.measure.load.workload import AGENT, TASKS, Load

Request = TypeVar("Request")


def arrival_times(count: int, rate: float, seed: int) -> list[float]:
    """Poisson arrivals, scaled so that the last is at count / rate, as in `vllm bench serve`."""
    rng = random.Random(seed)
    times = list(accumulate(rng.expovariate(1) for _ in range(count)))
    return [each * count / rate / times[-1] for each in times]


async def drive(
    send: Callable[[Request], Awaitable[Sample]], requests: Sequence[Request], load: Load, seed: int
) -> Figures:
    samples: list[Sample] = []
    waiting = iter(requests)
    slots = asyncio.Semaphore(load.clients or len(requests))

    async def send_and_note(request: Request) -> Sample:
        samples.append(sample := await send(request))
        return sample

    async def client(number: int) -> None:
        # An agent sends its own conversation's turns, in order.
        for request in requests[number :: load.clients] if load.endpoint == AGENT else waiting:
            await send_and_note(request)

    async def arrival(request: Request) -> None:
        async with slots:
            await send_and_note(request)

    async def turn_away_at_cap(rate: float) -> None:
        rng, due = random.Random(seed), start
        for request in requests:
            while True:
                due += rng.expovariate(rate)
                await asyncio.sleep(max(0, due - time.perf_counter()))
                if not slots.locked():
                    break
            tasks.append(asyncio.create_task(arrival(request)))

    async def show_progress() -> None:
        while True:
            await asyncio.sleep(0.5)
            progress.status(f"{load.label}: {len(samples)} of {len(requests)} requests")

    # What exists now need not be walked by a collection in the middle of someone's TTFT.
    gc.freeze()
    tasks: list[asyncio.Task[None]] = []
    reporter = asyncio.create_task(show_progress())
    start, cpu_start = time.perf_counter(), time.thread_time()
    of_tasks: Figures = {}
    try:
        if load.endpoint == TASKS:
            of_tasks = await work(send_and_note, requests, load, seed)
        elif load.rate and load.turn_away:
            await turn_away_at_cap(load.rate)
        elif load.rate:
            for due, request in zip(
                arrival_times(len(requests), load.rate, seed), requests, strict=True
            ):
                if (delay := start + due - time.perf_counter()) > 0:
                    await asyncio.sleep(delay)
                tasks.append(asyncio.create_task(arrival(request)))
        else:
            tasks = [asyncio.create_task(client(n)) for n in range(load.clients or 1)]
        await asyncio.gather(*tasks)
        duration_s, cpu_s = time.perf_counter() - start, time.thread_time() - cpu_start
    finally:
        for task in (reporter, *tasks):
            task.cancel()
        gc.unfreeze()
    return summarize(samples, duration_s) | of_tasks | {"client_cpu": cpu_s / duration_s}
