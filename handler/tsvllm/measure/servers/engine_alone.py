"""A process that applies loads straight to vLLM's engine: the limit for any server around it.

Prompts are tokenized before the clock starts. Tokens are still turned into text.
"""

import asyncio
import gc
import json
import sys
from pathlib import Path
from time import perf_counter
from typing import Any

import uvloop

from tsvllm.config import load_config
from tsvllm.engine.bare import BareEngine, Prepared
from tsvllm.measure.load.driver import drive
from tsvllm.measure.load.sample import Sample
from tsvllm.measure.load.stats import Figures
from tsvllm.measure.load.workload import Load
from tsvllm.measure.servers import pipe


async def _apply(engine: BareEngine, order: dict[str, Any]) -> Figures:
    async def generate(request: Prepared, sample: Sample) -> None:
        async for output in engine.generate(request):
            sample.arrivals.append(perf_counter())
            sample.output_tokens += len(output.outputs[0].token_ids)
        sample.input_tokens = len(request.prompt["prompt_token_ids"])
        sample.cached_tokens = output.num_cached_tokens or 0

    async def send(request: Prepared) -> Sample:
        sample = Sample(perf_counter())
        try:
            await asyncio.wait_for(generate(request, sample), order["access"]["timeout_s"])
        except Exception as error:
            sample.error = f"{type(error).__name__}: {error}"[:300]
        return sample

    requests = [engine.prepare(body) for body in order["bodies"]]
    figures = await drive(send, requests, Load(**order["load"]), order["access"]["seed"])
    return figures | {"client_cpu": None}  # this process is the front end, not a client


async def _main(config_path: Path) -> None:
    answers = pipe.claim_stdout()
    engine = BareEngine(load_config(config_path))
    try:
        gc.collect()
        pipe.send(answers, "ready")
        while line := await asyncio.to_thread(sys.stdin.readline):
            pipe.send(answers, await _apply(engine, json.loads(line)))
    finally:
        engine.shutdown()


if __name__ == "__main__":
    uvloop.run(_main(Path(sys.argv[1])))
