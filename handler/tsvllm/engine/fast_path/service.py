"""Serves an ordinary chat or completion with the same bytes as vLLM, for less work.

`admission` makes the engine's request, and `stream` writes the events. A reply that is not streamed
and every error are worded by vLLM.
"""

from typing import Any

from prometheus_client import Counter

from tsvllm.engine.exchange import CHAT, COMPLETIONS, EVENT_STREAM, JSON, Incoming, Outgoing
from tsvllm.engine.fast_path import shapes
from tsvllm.engine.fast_path.admission import Admission
from tsvllm.engine.fast_path.endpoints import Chat, Completions, Endpoint, Job, is_vllms, replay
from tsvllm.engine.fast_path.events import FormCache
from tsvllm.engine.fast_path.renderer import PromptTokenizer
from tsvllm.engine.fast_path.stream import Stream
from tsvllm.engine.fast_path.submit import Submitter
from tsvllm.engine.releases import patch

_REQUESTS = Counter(
    "tsvllm_fast_path_requests", "Requests that took the fast path.", ["model_name"]
)
_STREAMS = Counter("tsvllm_fast_path_streams", "Streams whose tokens we wrote.", ["model_name"])
# Only vLLM's own routes honour these.
_SERVER_OPTIONS = (
    *("middleware", "sse_keep_alive_interval", "enable_server_load_tracking"),
    *("enable_log_requests", "enable_log_outputs", "enable_force_include_usage"),
    *("enable_per_request_metrics", "enable_return_routed_experts"),
)


class FastPath:
    def __init__(self, app: Any, engine: Any, model_name: str) -> None:
        tokenizer = None
        if is_vllms(type(engine.renderer), "HfRenderer"):
            tokenizer = PromptTokenizer(engine.renderer, model_name)
        self._routes: dict[str, _Route] = {}
        chat = getattr(app.state, "openai_serving_chat", None)
        if is_vllms(type(chat), "OpenAIServingChat"):
            self._routes[CHAT] = _Route(Chat(chat), app, engine, tokenizer, model_name)
        completions = getattr(app.state, "openai_serving_completion", None)
        if is_vllms(type(completions), "OpenAIServingCompletion"):
            endpoint = Completions(completions)
            self._routes[COMPLETIONS] = _Route(endpoint, app, engine, tokenizer, model_name)

    def knows(self, call: Incoming) -> bool:
        """True if vLLM can validate this body quickly, with few errors or none."""
        return call.path in self._routes and shapes.is_well_formed(call.payload, call.path == CHAT)

    async def serve(self, call: Incoming, reply: Outgoing) -> bool:
        """False, with nothing done, if the request has to take vLLM's route."""
        route = self._routes.get(call.path)
        return (
            route is not None
            and "endpoint-load-metrics-format" not in call.headers
            and shapes.is_ordinary(call.payload, call.path == CHAT)
            and await route.serve(call, reply)
        )


class _Route:
    def __init__(
        self,
        endpoint: Endpoint,
        app: Any,
        engine: Any,
        tokenizer: PromptTokenizer | None,
        model_name: str,
    ) -> None:
        self._endpoint, self._app = endpoint, app
        self._admission = Admission(endpoint, engine, tokenizer, model_name)
        self._submitter = Submitter(endpoint, engine)
        self._forms = FormCache(endpoint)
        self._requests, self._streams = _REQUESTS.labels(model_name), _STREAMS.labels(model_name)

    async def serve(self, call: Incoming, reply: Outgoing) -> bool:
        scope = call.scope()
        if not self._submitter.knows_headers(scope):
            return False
        try:
            job = await self._admission.admit(call.payload)
        except Exception as error:
            job = error
        if job is None:
            return False
        self._requests.inc()
        if isinstance(job, Exception):
            await self._write_error(job, scope, reply)
        elif not isinstance(job, Job):
            _write_response(job, reply)
        else:
            try:
                self._submitter.address(job, scope, call.payload)
                await (self._stream if job.request.stream else self._whole)(job, reply)
            except Exception as error:
                await self._write_error(error, scope, reply)
        return True

    async def _whole(self, job: Job, reply: Outgoing) -> None:
        result = await self._submitter.run_whole(job)
        _write_response(await self._endpoint.whole(job, result), reply)

    async def _stream(self, job: Job, reply: Outgoing) -> None:
        reply.start(200, f"{EVENT_STREAM}; charset=utf-8", {})
        self._streams.inc()
        try:
            rest = job.error
            if rest is None:
                stream = Stream(self._endpoint, job, await self._forms.get(job), reply)
                rest = await self._submitter.run_stream(job, stream)
        except Exception as error:
            rest = error
        if rest is not None:
            events = [event async for event in self._endpoint.events(job, replay(rest))]
            reply.write("".join(events).encode(), last=True)

    async def _write_error(self, error: Exception, scope: dict[str, Any], reply: Outgoing) -> None:
        from starlette.requests import Request

        handlers = self._app.exception_handlers
        handle = next(handlers[kind] for kind in type(error).__mro__ if kind in handlers)
        response = await handle(Request(scope | {"app": self._app}), error)
        headers = {k: v for k, v in response.headers.items() if not k.startswith("content-")}
        reply.start(response.status_code, JSON, headers)
        reply.write(response.body, last=True)


@patch(without="every request takes vLLM's own route")
def make_fast_path(app: Any, engine: Any, model_name: str) -> FastPath | None:
    """None if the server has options, or the model has parts, that the fast path does not know."""
    if any(getattr(app.state.args, name, None) for name in _SERVER_OPTIONS):
        return None
    config = engine.vllm_config
    if (
        engine.renderer.tokenizer is None
        or config.model_config.runner_type != "generate"
        or config.model_config.is_encoder_decoder
        or config.observability_config.per_request_spec_decode_metrics != "none"
    ):
        return None
    return FastPath(app, engine, model_name)


def _write_response(response: Any, reply: Outgoing) -> None:
    status = response.error.code if "error" in vars(response) else 200
    reply.whole(status, JSON, response.model_dump_json().encode())
