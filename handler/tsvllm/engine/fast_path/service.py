"""Serves an ordinary chat or completion with the same bytes as vLLM, for less work.

`prepare` makes the engine's request, and `stream` writes the events. A reply that is not streamed
and every error are worded by vLLM.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import partial
from typing import Any

from cachetools import LRUCache
from prometheus_client import Counter
from starlette.requests import Request

from tsvllm.config import Config
from tsvllm.engine import full_context
from tsvllm.engine.app import App
from tsvllm.engine.exchange import CHAT, COMPLETIONS, EVENT_STREAM, JSON, Incoming, Outgoing
from tsvllm.engine.fast_path import shapes
from tsvllm.engine.fast_path.deltas import is_vllms
from tsvllm.engine.fast_path.endpoints import (
    Chat,
    Completions,
    Endpoint,
    Prepared,
    replay,
)
from tsvllm.engine.fast_path.prepare import Preparer
from tsvllm.engine.fast_path.renderer import PromptTokenizer
from tsvllm.engine.fast_path.stream import EventTemplates, Stream, make_templates
from tsvllm.engine.features import Broken

_REQUESTS = Counter(
    "tsvllm_fast_path_requests", "Requests that took the fast path.", ["model_name"]
)
_STREAMS = Counter("tsvllm_fast_path_streams", "Streams whose tokens we wrote.", ["model_name"])
# Only vLLM's own routes honour these.
_SERVER_OPTIONS = (
    *("sse_keep_alive_interval", "enable_server_load_tracking"),
    *("enable_log_requests", "enable_log_outputs", "enable_force_include_usage"),
    *("enable_per_request_metrics", "enable_return_routed_experts"),
)
_PRIORITY, _RANK = "x-vllm-priority", "x-data-parallel-rank"
_TRACING = ("traceparent", "tracestate")
# The detokenizer needs the end of the prompt, to know how the first new token joins it.
_CONTEXT_TOKENS = 16
_LONG_PROMPT_TOKENS = 128  # below this, shortening costs more than it saves


class FastPath:
    def __init__(
        self, app: Any, engine: Any, model_name: str, tokenizer: PromptTokenizer | None = None
    ) -> None:
        if tokenizer is None and is_vllms(type(engine.renderer), "HfRenderer"):
            tokenizer = PromptTokenizer(engine.renderer, model_name)
        self._parts = (engine, model_name, tokenizer)
        self._renderer = engine.renderer
        self._replacements = tokenizer.replacements() if tokenizer else {}
        self._routes: dict[str, _Route] = {}
        chat = getattr(app.state, "openai_serving_chat", None)
        if is_vllms(type(chat), "OpenAIServingChat"):
            self._routes[CHAT] = _Route(Chat(chat), app, *self._parts)
        completions = getattr(app.state, "openai_serving_completion", None)
        if is_vllms(type(completions), "OpenAIServingCompletion"):
            self._routes[COMPLETIONS] = _Route(Completions(completions), app, *self._parts)
        if not self._routes:
            raise Broken("vLLM's app has no service for chats or completions that we know")

    def for_app(self, app: Any) -> "FastPath":
        """For another app on the same engine. It shares the token cache, and needs no `install`."""
        return FastPath(app, *self._parts)

    def install(self) -> None:
        """Puts the token cache into vLLM's renderer. Call this before `serve`."""
        vars(self._renderer).update(self._replacements)

    def uninstall(self) -> None:
        for name in self._replacements:
            delattr(self._renderer, name)

    def knows(self, call: Incoming) -> bool:
        """True if vLLM can validate this body quickly, with few errors or none."""
        return call.path in self._routes and shapes.is_well_formed(call.payload, call.path == CHAT)

    async def serve(self, call: Incoming, reply: Outgoing) -> bool:
        """False, with nothing done, if the request has to take vLLM's route."""
        route = self._routes.get(call.path)
        return route is not None and await route.serve(call, reply)


class _Route:
    """Does for one route what vLLM's service and `AsyncLLM.generate` do."""

    def __init__(
        self,
        endpoint: Endpoint,
        app: Any,
        engine: Any,
        model_name: str,
        tokenizer: PromptTokenizer | None,
    ) -> None:
        from vllm.sampling_params import RequestOutputKind
        from vllm.v1.engine import detokenizer
        from vllm.v1.engine.output_processor import RequestOutputCollector

        self._endpoint, self._app, self._engine = endpoint, app, engine
        self._preparer = Preparer(endpoint, engine, tokenizer, model_name)
        self._templates: LRUCache[Any, EventTemplates] = LRUCache(256)
        self._requests, self._streams = _REQUESTS.labels(model_name), _STREAMS.labels(model_name)
        self._decodes_prompts = not hasattr(detokenizer, "get_decode_stream_seed")
        self._new_queue = partial(RequestOutputCollector, RequestOutputKind.FINAL_ONLY)
        parallel = engine.vllm_config.parallel_config
        ranks = parallel.data_parallel_size
        if parallel.local_engines_only:
            ranks = parallel.data_parallel_size_local
        self._ranges = {_PRIORITY: range(-(2**31), 2**31), _RANK: range(ranks)}
        self._is_traced = engine.vllm_config.observability_config.otlp_traces_endpoint is not None

    async def serve(self, call: Incoming, reply: Outgoing) -> bool:
        if not (self._endpoint.fields.are_ordinary(call.payload) and self._knows(call.headers)):
            return False
        try:
            prepared = await self._preparer.prepare(call.payload)
        except Exception as error:
            prepared = error
        if prepared is None:
            return False
        self._requests.inc()
        if isinstance(prepared, Exception):
            await self._write_error(prepared, call, reply)
        elif not isinstance(prepared, Prepared):
            _write_response(prepared, reply)
        else:
            try:
                self._address(prepared, call)
                run = self._stream if prepared.request.stream else self._whole
                await run(prepared, reply)
            except Exception as error:
                await self._write_error(error, call, reply)
        return True

    def _knows(self, headers: dict[str, str]) -> bool:
        """False if a header that vLLM reads is wrong, or asks for more than the usual reply."""
        try:
            return "endpoint-load-metrics-format" not in headers and all(
                int(headers[name]) in right
                for name, right in self._ranges.items()
                if name in headers
            )
        except ValueError:
            return False

    def _address(self, prepared: Prepared, call: Incoming) -> None:
        """Fills in the request's ids, and what its headers say."""
        headers = call.headers
        base = headers.get("x-request-id", call.payload.get("request_id", call.id))
        prepared.id = self._endpoint.id_prefix + base
        request = prepared.engine_request
        request.request_id = prepared.id + self._endpoint.engine_id_suffix
        request.priority = int(headers.get(_PRIORITY, prepared.request.priority))
        request.data_parallel_rank = int(headers[_RANK]) if _RANK in headers else None
        request.session_id = headers.get("x-session-id") or None
        if self._is_traced:
            request.trace_headers = {k: headers[k] for k in _TRACING if k in headers} or None
        self._endpoint.note_reasoning(prepared)
        self._engine.input_processor.assign_request_id(request)

    async def _whole(self, prepared: Prepared, reply: Outgoing) -> None:
        request = prepared.engine_request
        queue = self._new_queue(request.request_id)
        self._register(request, queue)
        result = await self._run(request, queue.get)
        _write_response(await self._endpoint.whole(prepared, result), reply)

    async def _stream(self, prepared: Prepared, reply: Outgoing) -> None:
        reply.start(200, f"{EVENT_STREAM}; charset=utf-8", {})
        self._streams.inc()
        request = prepared.engine_request
        try:
            stream = Stream(self._endpoint, prepared, await self._templates_for(prepared), reply)
            stream.take_over(self._register(request, stream))
            with closing(stream):
                rest = await self._run(request, lambda: stream.rest)
        except Exception as error:
            rest = error
        if rest is not None:
            events = [event async for event in self._endpoint.events(prepared, replay(rest))]
            reply.write("".join(events).encode(), last=True)

    async def _templates_for(self, prepared: Prepared) -> EventTemplates:
        fields = vars(prepared.request)
        has_usage = fields["stream_options"] and fields["stream_options"].include_usage
        choice = fields.get("tool_choice")
        tools = (choice if isinstance(choice, str) else type(choice), bool(fields.get("tools")))
        key = (prepared.model_name, has_usage, tools, *prepared.media_tokens.items())
        if (templates := self._templates.get(key)) is None:
            templates = self._templates[key] = await make_templates(self._endpoint, prepared)
        return templates

    def _register(self, request: Any, queue: Any) -> Any:
        """Tells vLLM's output processor of the request, and returns its RequestState there."""
        engine = self._engine
        self._endpoint.service._preflight()
        engine._run_output_handler()
        engine.output_processor.add_request(request, None, None, 0, queue)
        state = engine.output_processor.request_states[request.request_id]
        if self._decodes_prompts and len(request.prompt_token_ids or ()) > _LONG_PROMPT_TOKENS:
            _shorten_context(state.detokenizer, request.prompt_token_ids[-_CONTEXT_TOKENS:])
        return state

    async def _run(self, request: Any, result: Callable[[], Awaitable[Any]]) -> Any:
        """Sends the request to the engine, and aborts it there if this task ends first."""
        engine = self._engine
        try:
            # Requests that came together then leave together, and wake the engine's threads once.
            await asyncio.sleep(0)
            await engine.engine_core.add_request_async(request)
            return await result()
        finally:
            if request.request_id in engine.output_processor.request_states and not engine.errored:
                await engine.abort(request.request_id, internal=True)

    async def _write_error(self, error: Exception, call: Incoming, reply: Outgoing) -> None:
        handlers = self._app.exception_handlers
        handle = next(handlers[kind] for kind in type(error).__mro__ if kind in handlers)
        response = await handle(Request(call.scope() | {"app": self._app}), error)
        headers = {k: v for k, v in response.headers.items() if not k.startswith("content-")}
        request = json.dumps(call.payload).encode()
        body = full_context.reword(response.body, call.path, request, self._app)
        reply.whole(response.status_code, JSON, body, headers)


def why_not_for(config: Config, app: App, engine: Any) -> str | None:
    """The option of the server, or the part of the model, that the fast path does not know."""
    model, args = engine.model_config, app.fastapi.state.args
    if not config.fast_path:
        return "handler.fast_path is false"
    if app.is_extended:
        return "a middleware or an endpoint plugin must see every request"
    if option := next((name for name in _SERVER_OPTIONS if getattr(args, name, None)), None):
        return f"only vLLM's own routes honour --{option.replace('_', '-')}"
    if getattr(args, "per_request_spec_decode_metrics", None) not in (None, "none"):
        return "only vLLM's own routes honour --per-request-spec-decode-metrics"
    if engine.renderer.tokenizer is None:
        return "the model has no tokenizer"
    if model.runner_type != "generate" or model.is_encoder_decoder:
        return "it is for decoder-only models that generate text"
    return None


def _write_response(response: Any, reply: Outgoing) -> None:
    status = response.error.code if "error" in vars(response) else 200
    reply.whole(status, JSON, response.model_dump_json().encode())


def _shorten_context(detokenizer: Any, end: list[int]) -> None:
    """Older releases of vLLM decode the whole prompt twice over to write the first token."""
    if type(detokenizer).__name__ == "FastIncrementalDetokenizer":
        skip = detokenizer.skip_special_tokens
        text = detokenizer.tokenizer.decode(end, skip_special_tokens=skip)
        if text.strip() and not text.endswith("\N{REPLACEMENT CHARACTER}"):
            detokenizer.stream = type(detokenizer.stream)(ids=end, skip_special_tokens=skip)
