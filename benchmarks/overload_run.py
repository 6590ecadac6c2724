"""Ten times max_in_flight clients that obey Retry-After, until --requests are served."""

import asyncio
import time
from dataclasses import replace

from common import run

from tsvllm.measure.load.client import Access, Client
from tsvllm.measure.load.driver import drive
from tsvllm.measure.load.sample import Sample
from tsvllm.measure.load.stats import milliseconds
from tsvllm.measure.load.workload import Load, Workload

MAX_IN_FLIGHT, TOKENS, STAGES = 32, 4, 10


class PatientClient(Client):
    def __init__(self, url, model):
        super().__init__(url, Access(model=model))
        self.refusals_s = []

    async def send(self, request, sample):
        while "HTTP 429" in ((await super().send(request, sample)).error or ""):
            self.refusals_s.append(time.perf_counter() - sample.start)
            await asyncio.sleep(1)
            sample = Sample(time.perf_counter())
        return sample


async def overload(server, client, load):
    for stage in range(1, STAGES + 1):
        bodies = Workload(extra_body={"temperature": 0}).bodies(load, str(stage))
        sending = asyncio.ensure_future(drive(client, bodies, load, seed=0))
        await asyncio.sleep(1)
        for path in ("/health", "/metrics"):
            (await asyncio.to_thread(server.get, path)).raise_for_status()
        figures = await sending
        assert figures["output_tokens"] == load.requests * TOKENS, figures["errors"]
        print(f"after {stage * load.requests} requests: {server.memory_mb()} MB", flush=True)
    print(f"{len(client.refusals_s)} were refused:", milliseconds("429", client.refusals_s))


def main(lab, requests=50_000):
    config = replace(lab.config, limits=replace(lab.config.limits, max_in_flight=MAX_IN_FLIGHT))
    server, load = lab.serve(config), Load(10 * MAX_IN_FLIGHT, 4, TOKENS, requests // STAGES)
    asyncio.run(overload(server, PatientClient(server.url, config.served_names[0]), load))


if __name__ == "__main__":
    run(main)
