"""Applies a load to anything that takes requests, and sums up what came back."""

import asyncio
import gc
import random
import time
from collections.abc import Sequence
from itertools import accumulate, repeat
from typing import Any

from tsvllm.measure import progress
from tsvllm.measure.load.replay import Script, replay
from tsvllm.measure.load.sample import Sample, Sender
from tsvllm.measure.load.stats import Figures, summarize
from tsvllm.measure.load.workload import AGENT, Body, Load

Work = Sequence[Body] | Script


def arrival_times(count: int, rate: float, seed: int) -> list[float]:
    """Poisson arrivals, scaled so that the last is at count / rate, as in `vllm bench serve`."""
    rng = random.Random(seed)
    times = list(accumulate(rng.expovariate(1) for _ in range(count)))
    return [each * count / rate / times[-1] for each in times]


async def drive(sender: Sender, work: Work, load: Load, seed: int) -> Figures:
    samples: list[Sample] = []

    async def show_progress() -> None:
        while True:
            await asyncio.sleep(0.5)
            progress.status(f"{load.label}: {len(samples)} requests have ended")

    if isinstance(work, Script):
        running = replay(sender, work, load, samples)
    else:
        running = _send_all(sender, [sender.encode(body) for body in work], load, seed, samples)
    await sender.connect(load.clients or 1)
    # Objects that exist now need not be walked by a collection in the middle of someone's TTFT.
    gc.freeze()
    reporter = asyncio.create_task(show_progress())
    cpu_start = time.thread_time()
    try:
        figures = await running
    finally:
        reporter.cancel()
        gc.unfreeze()
    return figures | {"client_cpu": (time.thread_time() - cpu_start) / figures["duration_s"]}


async def _send_all(
    sender: Sender, requests: Sequence[Any], load: Load, seed: int, samples: list[Sample]
) -> Figures:
    unsent = iter(requests)
    slots = asyncio.Semaphore(load.clients or len(requests))

    async def send(request: Any) -> None:
        async with slots:
            samples.append(await sender.send(request, Sample(time.perf_counter())))

    async def client(number: int) -> None:
        # An agent sends its own conversation's turns, in order.
        for request in requests[number :: load.clients] if load.endpoint == AGENT else unsent:
            await send(request)

    async def arrive(rate: float) -> list[asyncio.Task[None]]:
        rng, times = random.Random(seed), iter(arrival_times(len(requests), rate, seed))
        if load.turn_away:  # an arrival that is dropped uses up no request, so more are needed
            times = accumulate(map(rng.expovariate, repeat(rate)))
        tasks = []
        for request in requests:
            for due in times:
                await asyncio.sleep(start + due - time.perf_counter())
                if not (load.turn_away and slots.locked()):
                    break
            tasks.append(asyncio.create_task(send(request)))
        return tasks

    start = time.perf_counter()
    senders = await arrive(load.rate) if load.rate else map(client, range(load.clients or 1))
    await asyncio.gather(*senders)
    return summarize(samples, time.perf_counter() - start)
