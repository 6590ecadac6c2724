"""Hands a request to the engine, as `AsyncLLM.generate` does, and takes it back if nobody waits."""

import asyncio
from functools import partial
from typing import Any

from tsvllm.engine.fast_path.endpoints import Endpoint, Generation
from tsvllm.engine.fast_path.stream import Stream

_PRIORITY, _RANK = b"x-vllm-priority", b"x-data-parallel-rank"
_TRACING = (b"traceparent", b"tracestate")
# The detokenizer needs the end of the prompt, to know how the first new token joins it.
_CONTEXT_TOKENS = 16
_LONG_PROMPT_TOKENS = 128  # below this, shortening costs more than it saves


class Submitter:
    def __init__(self, endpoint: Endpoint, engine: Any) -> None:
        from vllm.sampling_params import RequestOutputKind
        from vllm.utils import random_uuid
        from vllm.v1.engine import detokenizer
        from vllm.v1.engine.output_processor import RequestOutputCollector

        self._endpoint, self._engine = endpoint, engine
        self._random_id = random_uuid
        self._decodes_prompts = not hasattr(detokenizer, "get_decode_stream_seed")
        self._new_queue = partial(RequestOutputCollector, RequestOutputKind.FINAL_ONLY)
        parallel = engine.vllm_config.parallel_config
        ranks = parallel.data_parallel_size
        if parallel.local_engines_only:
            ranks = parallel.data_parallel_size_local
        self._ranges = {_PRIORITY: range(-(2**31), 2**31), _RANK: range(ranks)}
        self._is_traced = engine.vllm_config.observability_config.otlp_traces_endpoint is not None

    def knows_headers(self, scope: dict[str, Any]) -> bool:
        """False if one that vLLM reads is wrong."""
        ranges = self._ranges
        try:
            return all(
                int(text) in ranges[name] for name, text in scope["headers"] if name in ranges
            )
        except ValueError:
            return False

    def address(
        self, generation: Generation, scope: dict[str, Any], payload: dict[str, Any]
    ) -> None:
        """Fills in the request's ids, and what its headers say."""
        headers = dict(reversed(scope["headers"]))
        if (given := headers.get(b"x-request-id")) is not None:
            base = given.decode("latin-1")
        else:
            base = payload["request_id"] if "request_id" in payload else self._random_id()
        generation.id = self._endpoint.id_prefix + base
        if (request := generation.engine_request) is None:
            return
        request.request_id = generation.id + self._endpoint.engine_id_suffix
        request.priority = int(headers.get(_PRIORITY, generation.request.priority))
        request.data_parallel_rank = int(headers[_RANK]) if _RANK in headers else None
        request.session_id = headers.get(b"x-session-id", b"").decode("latin-1") or None
        if self._is_traced:
            context = {k.decode(): headers[k].decode("latin-1") for k in _TRACING if k in headers}
            request.trace_headers = context or None
        self._endpoint.note_reasoning(generation)
        self._engine.input_processor.assign_request_id(request)

    async def run_whole(self, generation: Generation) -> Any:
        """vLLM's one result for a request that is not streamed."""
        if generation.error:
            raise generation.error
        request = generation.engine_request
        queue = self._new_queue(request.request_id)
        self._register(request, queue)
        try:
            await self._send(request)
            return await queue.get()
        finally:
            await self._abort_if_running(request)

    async def run_stream(self, generation: Generation, stream: Stream) -> Any:
        """What `Stream.rest` gives."""
        request = generation.engine_request
        stream.take_over(self._register(request, stream))
        try:
            await self._send(request)
            return await stream.rest
        finally:
            stream.close()
            await self._abort_if_running(request)

    async def _send(self, request: Any) -> None:
        # Requests that came together then leave together, and wake the engine's threads once.
        await asyncio.sleep(0)
        await self._engine.engine_core.add_request_async(request)

    def _register(self, request: Any, queue: Any) -> Any:
        engine = self._engine
        self._endpoint.service._preflight()
        engine._run_output_handler()
        engine.output_processor.add_request(request, None, None, 0, queue)
        state = engine.output_processor.request_states[request.request_id]
        if self._decodes_prompts and len(request.prompt_token_ids or ()) > _LONG_PROMPT_TOKENS:
            _shorten_context(state.detokenizer, request.prompt_token_ids[-_CONTEXT_TOKENS:])
        return state

    async def _abort_if_running(self, request: Any) -> None:
        engine = self._engine
        if request.request_id in engine.output_processor.request_states and not engine.errored:
            await engine.abort(request.request_id, internal=True)


def _shorten_context(detokenizer: Any, end: list[int]) -> None:
    """Older releases decode the whole prompt twice over to write the first token."""
    if type(detokenizer).__name__ == "FastIncrementalDetokenizer":
        skip = detokenizer.skip_special_tokens
        text = detokenizer.tokenizer.decode(end, skip_special_tokens=skip)
        if text.strip() and not text.endswith("\N{REPLACEMENT CHARACTER}"):
            detokenizer.stream = type(detokenizer.stream)(ids=end, skip_special_tokens=skip)
