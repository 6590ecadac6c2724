"""A fake engine under AsyncLLM, so that a check gets a known reply and runs no model."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from unittest import mock

from prometheus_client import values

# vLLM's route joins two tokens into one event if it has not run between them. This many turns of
# the event loop are enough for it to run.
_TURNS = 32
_IS_CHECK = ContextVar("is_check", default=False)


class FakeEngine:
    """In place of the engine's client. It gives each request the same answer, token by token."""

    def __init__(self, client: Any, answer: list[int]) -> None:
        self.requests: list[Any] = []
        self._client = client
        self._answer = answer
        self._outputs: asyncio.Queue[Any] = asyncio.Queue()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    async def add_request_async(self, request: Any) -> None:
        from vllm.v1.engine import EngineCoreOutput, FinishReason
        from vllm.v1.metrics.stats import PrefillStats

        self.requests.append(request)
        tokens = self._answer[: request.sampling_params.max_tokens]
        outputs = [EngineCoreOutput(request.request_id, [token]) for token in tokens]
        outputs[0].prefill_stats = PrefillStats()
        outputs[0].prefill_stats.set(len(request.prompt_token_ids), 1, 0)  # one is cached
        outputs[-1].finish_reason = FinishReason["STOP" if tokens == self._answer else "LENGTH"]
        for output in outputs:
            self._outputs.put_nowait(output)

    async def abort_requests_async(self, request_ids: list[str]) -> None:
        pass

    async def get_output_async(self) -> Any:
        from vllm.v1.engine import EngineCoreOutputs

        output = await self._outputs.get()
        for _ in range(_TURNS):
            await asyncio.sleep(0)
        return EngineCoreOutputs(outputs=[output])


@contextmanager
def fake_engine(llm: Any, answer: list[int]) -> Iterator[FakeEngine]:
    """Keeps this task's requests out of logs, traces and metrics. Other tasks still count."""
    engine = FakeEngine(llm.engine_core, answer)
    count = values.ValueClass.inc

    def count_unless_check(value: Any, amount: float) -> None:
        if not _IS_CHECK.get():
            count(value, amount)

    marked = _IS_CHECK.set(True)
    with (
        mock.patch.object(values.ValueClass, "inc", count_unless_check),
        mock.patch.object(llm.output_processor, "tracing_enabled", False, create=True),
        mock.patch.multiple(llm, engine_core=engine, logger_manager=None, output_handler=None),
    ):
        try:
            yield engine
        finally:
            _IS_CHECK.reset(marked)
            if llm.output_handler:
                llm.output_handler.cancel()
