"""A process that holds a model with no server around it, and answers calls from `child.py`.

It runs vLLM's engine, which is the limit for any server in Python, or else plain Transformers.
usage: python -m tsvllm.measure.servers.helper engine|transformers CONFIG
"""

import asyncio
import os
import sys
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from time import perf_counter
from typing import Any

import uvloop

from tsvllm.config import Config, load_config
from tsvllm.engine.bare import BareEngine
from tsvllm.measure.load.driver import Work, drive
from tsvllm.measure.load.sample import Sample
from tsvllm.measure.load.stats import Figures
from tsvllm.measure.load.workload import Load

# Without its cache, Transformers does a whole prefill for each token, and a few give the rate.
_MAX_DECODE_S = 1.5
_LEAST_TOKENS = 4


class _Engine(BareEngine):
    """Takes the place of the HTTP client in a load."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._loop = uvloop.new_event_loop()

    def __call__(self, work: Work, load: Load, seed: int, timeout_s: float) -> Figures:
        self._timeout_s = timeout_s
        figures = self._loop.run_until_complete(drive(self, work, load, seed))
        return figures | {"client_cpu": None}  # this process counts as the front end

    async def connect(self, count: int) -> None:
        pass

    async def send(self, request: Any, sample: Sample) -> Sample:
        async def read() -> None:
            async for output in self.generate(request):
                sample.arrivals.append(perf_counter())
                sample.output_tokens += len(output.outputs[0].token_ids)
            sample.input_tokens = len(output.prompt_token_ids)
            sample.cached_tokens = output.num_cached_tokens or 0

        try:
            await asyncio.wait_for(read(), self._timeout_s)
        except Exception as error:
            sample.error = f"{type(error).__name__}: {error}"[:300]
        return sample


def _load(config: Config) -> Any:
    """The model in Transformers."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    engine = config.engine
    trust = {"trust_remote_code": bool(engine.get("trust_remote_code"))}
    source = trust | {"revision": engine.get("revision"), "cache_dir": engine.get("download_dir")}
    shape = AutoConfig.from_pretrained(config.model, **source, **engine.get("hf_overrides", {}))
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if (name := engine.get("dtype", "auto")) != "auto":
        dtype = getattr(torch, name)
    elif (dtype := shape.dtype or torch.float32) == torch.float32 and device.type == "cuda":
        dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16  # as vLLM
    if engine.get("load_format") == "dummy":
        with device:
            return AutoModelForCausalLM.from_config(shape, dtype=dtype, **trust).eval()
    model = AutoModelForCausalLM.from_pretrained(config.model, config=shape, dtype=dtype, **source)
    return model.to(device).eval()


def _time(model: Any, use_cache: bool, reply: int, prompt: int) -> dict[str, float | None]:
    """Times one call of Transformers' `generate`."""
    import torch

    times: list[float] = []

    def enough(tokens: Any, *_: Any, **__: Any) -> Any:
        tokens[0, -1].item()  # waits for the device
        times.append(perf_counter())
        late = len(times) >= _LEAST_TOKENS and times[-1] - times[0] > _MAX_DECODE_S
        return torch.tensor([late and not use_cache], device=tokens.device)

    vocabulary = model.get_input_embeddings().num_embeddings
    tokens = torch.randint(vocabulary, (1, prompt), device=model.device)
    start = perf_counter()
    model.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        min_new_tokens=reply,
        max_new_tokens=reply,
        do_sample=False,
        use_cache=use_cache,
        stopping_criteria=[enough],
    )
    speed = (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else None
    return {"prefill_ms": (times[0] - start) * 1000, "decode_tokens_per_s": speed}


def _main(kind: str, config: Config) -> None:
    caller = Connection(os.dup(sys.stdin.fileno()))
    answer: Any = _Engine(config) if kind == "engine" else partial(_time, _load(config))
    caller.send(None)
    while True:
        caller.send(answer(*caller.recv()))


if __name__ == "__main__":
    _main(sys.argv[1], load_config(Path(sys.argv[2])))
