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
from tsvllm.engine.build import engine_arguments, start_engine
from tsvllm.measure import pipe
from tsvllm.measure.driver import drive
from tsvllm.measure.sample import Sample
from tsvllm.measure.stats import Figures
from tsvllm.measure.workload import Body, Load

Request = tuple[str, dict[str, Any], Any]


class _Engine:
    def __init__(self, config_path: Path) -> None:
        self.engine = start_engine(engine_arguments(load_config(config_path)))
        self.defaults = self.engine.model_config.get_diff_sampling_param()
        self.sent = 0

    def prepare(self, body: Body) -> Request:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        tokenizer = self.engine.get_tokenizer()
        if "messages" in body:
            text = tokenizer.apply_chat_template(
                body["messages"], tokenize=False, add_generation_prompt=True
            )
            tokens = tokenizer.encode(text, add_special_tokens=False)
        else:
            tokens = tokenizer.encode(body["prompt"])
        prompt = {"type": "token", "prompt_token_ids": tokens}
        if "cache_salt" in body:
            prompt["cache_salt"] = body["cache_salt"]
        fields = self.defaults | {"max_tokens": body.get("max_completion_tokens")} | body
        known = {key: fields[key] for key in SamplingParams.__struct_fields__ if key in fields}
        self.sent += 1
        params = SamplingParams(**known, output_kind=RequestOutputKind.DELTA, skip_clone=True)
        return str(self.sent), prompt, params

    async def generate(self, request: Request, sample: Sample) -> None:
        request_id, prompt, params = request
        async for output in self.engine.generate(prompt, params, request_id):
            sample.arrivals.append(perf_counter())
            sample.output_tokens += len(output.outputs[0].token_ids)
        sample.input_tokens = len(prompt["prompt_token_ids"])
        sample.cached_tokens = output.num_cached_tokens or 0

    async def apply(self, order: dict[str, Any]) -> Figures:
        async def send(request: Request) -> Sample:
            sample = Sample(perf_counter())
            try:
                await asyncio.wait_for(self.generate(request, sample), order["access"]["timeout_s"])
            except Exception as error:
                sample.error = f"{type(error).__name__}: {error}"[:300]
            return sample

        requests = [self.prepare(body) for body in order["bodies"]]
        figures = await drive(send, requests, Load(**order["load"]), order["access"]["seed"])
        return figures | {"client_cpu": None}  # this process is the front end, not a client


async def _main(config_path: Path) -> None:
    answers = pipe.claim_stdout()
    engine = _Engine(config_path)
    try:
        gc.collect()
        pipe.send(answers, "ready")
        while line := await asyncio.to_thread(sys.stdin.readline):
            pipe.send(answers, await engine.apply(json.loads(line)))
    finally:
        engine.engine.shutdown()


if __name__ == "__main__":
    uvloop.run(_main(Path(sys.argv[1])))
