"""A cheaper way for plain completions and chats. Its bytes are the same as vLLM's.

vLLM's own service still validates, renders, and writes the first and last events. What is skipped
is FastAPI around it, a thread for a short prompt (`fast_render`), and for each token in between,
five layers of objects and generators (`fast_tokens`). A tool or reasoning parser must see every
token, so there vLLM writes each event.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing, closing
from typing import Any

from prometheus_client import Counter

from tsvllm.engine.exchange import CHAT, COMPLETIONS, EVENT_STREAM, JSON, Incoming, Outgoing
from tsvllm.engine.fast_path import fast_render, shapes
from tsvllm.engine.fast_path.fast_tokens import Tap, note_new_states
from tsvllm.engine.releases import patch

_REQUESTS = Counter(
    "tsvllm_fast_path_requests", "Requests that took the fast path.", ["model_name"]
)
_STREAMS = Counter("tsvllm_fast_path_streams", "Streams whose tokens we wrote.", ["model_name"])
# Fields that change which tokens come, but not the shape of an event.
_KNOWN_FIELDS = {
    *("model", "prompt", "messages", "stream", "stream_options", "user", "request_id", "seed"),
    *("max_tokens", "max_completion_tokens", "min_tokens", "temperature", "top_p", "top_k"),
    *("min_p", "presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias"),
    *("stop", "stop_token_ids", "include_stop_str_in_output", "ignore_eos", "priority"),
    *("skip_special_tokens", "add_special_tokens", "cache_salt", "prompt_cache_key"),
    *("response_format", "structured_outputs", "chat_template_kwargs"),
}
# With these, vLLM writes each event.
_PARSER_FIELDS = {
    *("tools", "tool_choice", "parallel_tool_calls", "reasoning_effort", "include_reasoning"),
}
# Clients often spell these out. With any other value they take vLLM's path.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "n": (None, 1),
    "logprobs": (None,),
    "echo": (None, False),
}
_PLAIN_STREAM_OPTIONS: list[object] = [None, {}, {"include_usage": True}, {"include_usage": False}]
_SERVER_OPTIONS = ["middleware", "sse_keep_alive_interval", "enable_server_load_tracking"]
_SERVER_OPTIONS += [
    "enable_log_outputs",
    "enable_force_include_usage",
    "enable_per_request_metrics",
]


class FastPath:
    def __init__(self, app: Any, engine: Any, model_name: str) -> None:
        from starlette.requests import Request
        from starlette.responses import JSONResponse
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
        from vllm.entrypoints.openai.completion.protocol import CompletionRequest

        self._app = app
        self._requests, self._streams = _REQUESTS.labels(model_name), _STREAMS.labels(model_name)
        self._request_type, self._response_type = Request, JSONResponse
        self._services: dict[str, tuple[Any, Any]] = {}
        if completion := getattr(app.state, "openai_serving_completion", None):
            self._services[COMPLETIONS] = (CompletionRequest, completion.create_completion)
        if chat := getattr(app.state, "openai_serving_chat", None):
            self._services[CHAT] = (ChatCompletionRequest, chat.create_chat_completion)
        self._chat_is_parsed = getattr(chat, "parser_cls", True) is not None
        note_new_states(engine.output_processor)
        fast_render.install(engine)

    def knows(self, call: Incoming) -> bool:
        """True if vLLM can validate this body quickly, with few errors or none."""
        return call.path in self._services and shapes.is_well_formed(
            call.payload, call.path == CHAT
        )

    async def serve(self, call: Incoming, reply: Outgoing) -> bool:
        """False, with nothing done, if the request has to take vLLM's path."""
        if call.path not in self._services or not _is_plain(call):
            return False
        request_type, create = self._services[call.path]
        is_parsed = call.path == CHAT and self._chat_is_parsed
        # Before validation, which may add such a field.
        may_tap = not is_parsed and _PARSER_FIELDS.isdisjoint(call.payload)
        try:
            request = request_type.model_validate(call.payload)
        except Exception:
            return False  # vLLM's path words the error
        self._requests.inc()
        raw = self._request_type(call.scope() | {"app": self._app})
        fast_render.allow_if_short(call)
        try:
            result = await create(request, raw)
        except Exception as error:
            handlers = self._app.exception_handlers
            handle = next(handlers[kind] for kind in type(error).__mro__ if kind in handlers)
            response = await handle(raw, error)
            reply.whole(response.status_code, JSON, response.body)
            return True
        if isinstance(result, AsyncGenerator):
            await self._stream(result, reply, may_tap)
        else:
            status = result.error.code if hasattr(result, "error") else 200
            reply.whole(status, JSON, bytes(self._response_type(result.model_dump()).body))
        return True

    async def _stream(
        self, events: AsyncGenerator[str, None], reply: Outgoing, may_tap: bool
    ) -> None:
        reply.start(200, f"{EVENT_STREAM}; charset=utf-8", {})
        with closing(Tap(reply)) as tap:
            async with aclosing(events):
                async for event in events:
                    data = event.encode()
                    reply.write(data, last=data == b"data: [DONE]\n\n")
                    if may_tap and tap.learn(data):
                        self._streams.inc()
        reply.write(b"", last=True)


@patch(without="every request takes vLLM's own route")
def make_fast_path(app: Any, engine: Any, model_name: str) -> FastPath | None:
    """None if the server has options that only vLLM's own routes honour."""
    if any(getattr(app.state.args, name, None) for name in _SERVER_OPTIONS):
        return None
    return FastPath(app, engine, model_name)


def _is_plain(call: Incoming) -> bool:
    payload = call.payload
    if not isinstance(payload, dict) or "endpoint-load-metrics-format" in call.headers:
        return False
    return payload.get("stream_options") in _PLAIN_STREAM_OPTIONS and all(
        payload[field] in _NEUTRAL.get(field, ())
        for field in payload.keys() - _KNOWN_FIELDS - _PARSER_FIELDS
    )
