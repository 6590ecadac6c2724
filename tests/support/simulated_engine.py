"""vLLM's scheduler in miniature, with noise, for testing the search in milliseconds."""

import asyncio
import random
from collections import deque
from dataclasses import dataclass
from functools import cache

from tsvllm.measure.load.sample import Sample
from tsvllm.measure.load.stats import summarize
from tsvllm.measure.load.workload import default_requests
from tsvllm.measure.servers.child import StartFailed
from tsvllm.measure.tune.levels import Setting


@dataclass(frozen=True)
class Device:
    """A step takes `step_ms`, plus a cost for each decoding request and each prompt token."""

    step_ms: float = 5
    decode_ms: float = 0.05
    prefill_ms: float = 0.02
    input_len: int = 256
    output_len: int = 24
    fits_seqs: int = 1024  # a wider engine runs out of memory
    thrash_seqs: int = 1024  # a larger batch is slowed by the square of its excess


@cache
def exact_run(device: Device, setting: Setting, clients: int, overloaded=False) -> dict:
    """Overloaded, requests come at random, three times as fast, and the excess is turned away."""
    rate = 3 * exact_run(device, setting, clients)["requests_per_s"] if overloaded else None
    now, due, rng = 0.0, 0.0, random.Random(0)
    waiting = deque(Sample(now) for _ in range(0 if rate else clients))
    unsent = default_requests(clients) - len(waiting)
    running, done = [], []
    last_steps, step = deque(), 0  # for each request that decodes, which are the first in `running`
    while waiting or running or unsent:
        while rate and unsent and (due <= now or not (waiting or running)):
            if len(waiting) + len(running) < clients:
                waiting.append(Sample(due))
                now, unsent = max(now, due), unsent - 1
            due += rng.expovariate(rate)
        while waiting and len(running) < setting.max_num_seqs:
            running.append(waiting.popleft())
        step, decoding = step + 1, len(last_steps)
        budget = first_budget = setting.max_num_batched_tokens - decoding
        while budget and len(last_steps) < len(running):
            sample = running[len(last_steps)]
            taken = min(budget, device.input_len - sample.input_tokens)
            sample.input_tokens += taken
            budget -= taken
            if sample.input_tokens == device.input_len:
                last_steps.append(step + device.output_len - 1)
        cost = decoding * device.decode_ms + (first_budget - budget) * device.prefill_ms
        now += (device.step_ms + cost) * max(1, len(running) / device.thrash_seqs) ** 2 / 1000
        for sample in running[decoding : len(last_steps)]:
            sample.arrivals.append(now)
        while last_steps and last_steps[0] == step:
            last_steps.popleft()
            done.append(sample := running.pop(0))
            sample.arrivals.append(now)
            sample.output_tokens = device.output_len
            if unsent and not rate:
                waiting.append(Sample(now))
                unsent -= 1
    return summarize(done, now) | {"client_cpu": 0.0}


class SimulatedEngines:
    """Stands in for `trials.Engines`, with a clock of its own."""

    START_S = 100

    def __init__(self, device: Device, noise=0.02, seed=0):
        self.device, self.noise, self.seed = device, noise, seed
        self.setting = None
        self.now = 0.0
        self.starts = []
        self.draws = []

    def start(self, setting, timeout_s):
        self.setting = None
        self.starts.append(setting)
        self.now += min(self.START_S, timeout_s)
        if timeout_s < self.START_S:
            raise StartFailed("not ready in time")
        if setting.max_num_seqs > self.device.fits_seqs:
            raise StartFailed("torch.OutOfMemoryError: CUDA out of memory")
        self.setting = setting

    def run(self, load, draw, timeout_s):
        run = dict(exact_run(self.device, self.setting, load.clients, load.turn_away))
        self.now += min(run["duration_s"], timeout_s)
        if run["duration_s"] > timeout_s:
            raise asyncio.TimeoutError
        self.draws.append((self.setting, load.clients, draw))
        rng = random.Random(f"{self.seed} {self.draws[-1]}")
        slowness = rng.lognormvariate(0, self.noise)
        run["tokens_per_s"] /= slowness
        for key in ("ttft_p95_ms", "tpot_p95_ms"):
            run[key] *= slowness * rng.lognormvariate(0, self.noise / 2)
        return run
