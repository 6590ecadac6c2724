"""A process that applies loads straight to vLLM's engine: the limit for any server around it.

Prompts are tokenized before the clock starts. Tokens are still turned into text.
"""

import asyncio
import gc
import sys
from pathlib import Path
from time import perf_counter

import uvloop

from tsvllm.config import load_config
from tsvllm.engine.bare import BareEngine, Prepared
from tsvllm.measure.load.driver import drive
from tsvllm.measure.load.sample import Sample
from tsvllm.measure.load.workload import Body
from tsvllm.measure.servers import pipe


class _Sender:
    def __init__(self, engine: BareEngine, timeout_s: float) -> None:
        self._engine = engine
        self._timeout_s = timeout_s

    def encode(self, body: Body) -> Prepared:
        return self._engine.prepare(body)

    async def connect(self, count: int) -> None:
        pass

    async def send(self, request: Prepared, sample: Sample) -> Sample:
        try:
            await asyncio.wait_for(self._generate(request, sample), self._timeout_s)
        except Exception as error:
            sample.error = f"{type(error).__name__}: {error}"[:300]
        return sample

    async def _generate(self, request: Prepared, sample: Sample) -> None:
        async for output in self._engine.generate(request):
            sample.arrivals.append(perf_counter())
            sample.output_tokens += len(output.outputs[0].token_ids)
        sample.input_tokens = len(request.prompt["prompt_token_ids"])
        sample.cached_tokens = output.num_cached_tokens or 0


async def _main(config_path: Path) -> None:
    answers = pipe.claim_stdout()
    engine = BareEngine(load_config(config_path))
    try:
        gc.collect()
        pipe.send(answers, "ready")
        while order := await asyncio.to_thread(pipe.next_order):
            work, load, access = order
            figures = await drive(_Sender(engine, access.timeout_s), work, load, access.seed)
            # This process is the front end, so its CPU time is not a client's.
            pipe.send(answers, figures | {"client_cpu": None})
    finally:
        engine.shutdown()


if __name__ == "__main__":
    uvloop.run(_main(Path(sys.argv[1])))
