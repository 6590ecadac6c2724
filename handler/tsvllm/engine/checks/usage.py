"""Checks that a request is charged the tokens that it has had."""

import asyncio
from typing import Any
from unittest import mock

from tsvllm.engine.checks.fake_engine import fake_engine
from tsvllm.engine.features import Broken
from tsvllm.engine.requests.meter import Meter
from tsvllm.engine.requests.owner import OWNER, Owner

_TIMEOUT_S = 60


async def check(llm: Any) -> None:
    """Call this before any client's request has reached AsyncLLM."""
    processor, meter, owner = llm.output_processor, Meter(), Owner()
    with (
        fake_engine(llm, answer=[5, 6, 7]),
        mock.patch.object(processor, "add_request", processor.add_request),  # undoes `watch`
    ):
        meter.watch(llm)
        if llm.model_config.runner_type != "generate" or llm.model_config.is_encoder_decoder:
            return
        await asyncio.wait_for(asyncio.ensure_future(_generate(llm, owner)), _TIMEOUT_S)
    meter.charge(owner)
    counts = (owner.prompt_tokens, owner.cached_tokens, owner.output_tokens)
    if counts != (4, 1, 3):
        raise Broken(f"4 prompt, 1 cached and 3 output tokens were counted as {counts}")


async def _generate(llm: Any, owner: Owner) -> None:
    from vllm import SamplingParams

    OWNER.set(owner)
    prompt = {"type": "token", "prompt_token_ids": [1, 2, 3, 4]}
    async for _ in llm.generate(prompt, SamplingParams(max_tokens=3), "tsvllm-check"):
        pass
