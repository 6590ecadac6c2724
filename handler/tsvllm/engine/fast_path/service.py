"""Serves an ordinary chat or completion with the same bytes as vLLM, for less work.

`planner` makes the engine's request, and `stream` writes the events. A reply that is not streamed
and every error are worded by vLLM.
"""

from typing import Any

from prometheus_client import Counter

from tsvllm.config import Config
from tsvllm.engine.app import App
from tsvllm.engine.exchange import CHAT, COMPLETIONS, EVENT_STREAM, JSON, Incoming, Outgoing
from tsvllm.engine.fast_path import shapes
from tsvllm.engine.fast_path.deltas import is_vllms
from tsvllm.engine.fast_path.endpoints import (
    Chat,
    Completions,
    Endpoint,
    Generation,
    replay,
)
from tsvllm.engine.fast_path.events import FormCache
from tsvllm.engine.fast_path.planner import Planner
from tsvllm.engine.fast_path.renderer import PromptTokenizer
from tsvllm.engine.fast_path.stream import Stream
from tsvllm.engine.fast_path.submit import Submitter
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
        return (
            route is not None
            and "endpoint-load-metrics-format" not in call.headers
            and await route.serve(call, reply)
        )


class _Route:
    def __init__(
        self,
        endpoint: Endpoint,
        app: Any,
        engine: Any,
        model_name: str,
        tokenizer: PromptTokenizer | None,
    ) -> None:
        self._endpoint, self._app = endpoint, app
        self._planner = Planner(endpoint, engine, tokenizer, model_name)
        self._submitter = Submitter(endpoint, engine)
        self._forms = FormCache(endpoint)
        self._requests, self._streams = _REQUESTS.labels(model_name), _STREAMS.labels(model_name)

    async def serve(self, call: Incoming, reply: Outgoing) -> bool:
        if not self._endpoint.fields.are_ordinary(call.payload):
            return False
        scope = call.scope()
        if not self._submitter.knows_headers(scope):
            return False
        try:
            generation = await self._planner.prepare(call.payload)
        except Exception as error:
            generation = error
        if generation is None:
            return False
        self._requests.inc()
        if isinstance(generation, Exception):
            await self._write_error(generation, scope, reply)
        elif not isinstance(generation, Generation):
            _write_response(generation, reply)
        else:
            try:
                self._submitter.address(generation, scope, call.payload)
                await (self._stream if generation.request.stream else self._whole)(
                    generation, reply
                )
            except Exception as error:
                await self._write_error(error, scope, reply)
        return True

    async def _whole(self, generation: Generation, reply: Outgoing) -> None:
        result = await self._submitter.run_whole(generation)
        _write_response(await self._endpoint.whole(generation, result), reply)

    async def _stream(self, generation: Generation, reply: Outgoing) -> None:
        reply.start(200, f"{EVENT_STREAM}; charset=utf-8", {})
        self._streams.inc()
        try:
            rest = generation.error
            if rest is None:
                stream = Stream(
                    self._endpoint, generation, await self._forms.get(generation), reply
                )
                rest = await self._submitter.run_stream(generation, stream)
        except Exception as error:
            rest = error
        if rest is not None:
            events = [event async for event in self._endpoint.events(generation, replay(rest))]
            reply.write("".join(events).encode(), last=True)

    async def _write_error(self, error: Exception, scope: dict[str, Any], reply: Outgoing) -> None:
        from starlette.requests import Request

        handlers = self._app.exception_handlers
        handle = next(handlers[kind] for kind in type(error).__mro__ if kind in handlers)
        response = await handle(Request(scope | {"app": self._app}), error)
        headers = {k: v for k, v in response.headers.items() if not k.startswith("content-")}
        reply.start(response.status_code, JSON, headers)
        reply.write(response.body, last=True)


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
