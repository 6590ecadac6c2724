"""Passes each request on to a remote server, and changes only the model's name on the way."""

import json
import socket
from collections.abc import AsyncIterable, Callable, Sized
from contextlib import suppress
from typing import Any

from tsvllm.config import Config
from tsvllm.engine.exchange import CHAT, COMPLETIONS, EVENT_STREAM, JSON, Outgoing, run_asgi
from tsvllm.errors import RequestError
from tsvllm.protocol import Order, State, Status
from tsvllm.worker.pipeline import routes, sse
from tsvllm.worker.pipeline.call import Call
from tsvllm.worker.pipeline.model_list import ModelList
from tsvllm.worker.pipeline.quotes import strings
from tsvllm.worker.pipeline.reply import dumps
from tsvllm.worker.pipeline.stored_responses import RemoteResponses
from tsvllm.worker.remote.server import RemoteServer
from tsvllm.worker.remote.usage import OUTPUT_FIELDS, Count
from tsvllm.worker.replica import Replica

_PATHS = [CHAT, COMPLETIONS, routes.EMBEDDINGS, "/v1/responses", "/v1/messages"]
_PATHS += ["/v1/messages/count_tokens"]
_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete", "response.failed")


class RemoteReplica(Replica):
    def __init__(self, name: str, version: str, config: Config) -> None:
        assert config.remote
        super().__init__(name, version, config)
        self.served = [*_PATHS, routes.MODELS]
        self._server = RemoteServer(config.remote, config.remote_key())
        self._their_name = config.remote.model or config.remote.name
        self._models = ModelList(config)
        self._responses = RemoteResponses()
        self._order = Order(0, load=True, adapters={})
        self._admitted: Sized = ()
        self._last_fault = ""

    async def run(
        self, front_end: socket.socket, admitted: Sized, tell: Callable[[], None]
    ) -> None:
        self._admitted = admitted

    async def obey(self, order: Order) -> None:
        self._order = order

    def status(self) -> Status:
        leaving = State.DRAINING if self._admitted else State.UNLOADED
        state, fault = State.READY if self._order.load else leaving, self._last_fault
        return Status(
            state,
            self._order.number,
            last_fault=fault,
            routes=self.served,
            running=len(self._admitted),
        )

    async def answer(self, call: Call, reply: Outgoing) -> None:
        if self._models.answers(call):
            return await run_asgi(self._models.serve, call.scope(), b"", reply)
        name, body = self._prepare(call)
        count = Count(body)
        if call.route.needs_engine:
            call.owner.remote_tokens.append(count.tokens)
        try:
            async with self._server.ask(call, body) as response:
                if response.content_type == EVENT_STREAM:
                    return await self._stream(call, response.content.iter_any(), name, count, reply)
                answer = self._take(await response.read(), call, name, count)
        except RequestError as error:
            if not count.tokens[2]:
                count.waive()
            if error.is_unavailable:  # the server's own words are left out: they may quote a prompt
                self._last_fault = f"the remote server failed a request with {error.status}"
            raise
        if call.owner.batch and not count.reported:  # a batch is charged by its results' usage
            answer["usage"] = {"input_tokens": count.tokens[0], "output_tokens": count.tokens[2]}
        reply.whole(200, JSON, dumps(answer))

    def _prepare(self, call: Call) -> tuple[str, bytes]:
        """The name that the reply is to have, and the body to send."""
        own_name, payload = self.config.served_names[0], call.payload
        if call.path not in _PATHS and call.route is not routes.STORED_RESPONSE:
            raise routes.not_served(own_name, call.path, self.served)
        self._responses.check(call)
        if call.method == "GET":
            return own_name, b""
        if not isinstance(payload, dict):
            raise RequestError("The body must be a JSON object.")
        # The plugin sends a name that it does not know to any model that might resolve it.
        if (name := payload.get("model") or own_name) not in self.config.names:
            raise RequestError(f"The model `{str(name)[:200]}` does not exist.", 404)
        payload = payload | {"model": self._their_name}
        if payload.get("stream") and call.path in (CHAT, COMPLETIONS):
            payload["stream_options"] = _stream_options(call) | {"include_usage": True}
        return name if name in self.config.presets else own_name, dumps(payload)

    async def _stream(
        self, call: Call, pieces: AsyncIterable[bytes], name: str, count: Count, reply: Outgoing
    ) -> None:
        """The reply ends with the last event, and not with the server's stream.

        Clients hang up at that event, which would close a connection that can be used again.
        """
        are_named = bool(call.reply.error_event)
        hides_usage = not (are_named or _stream_options(call).get("include_usage"))
        reply.start(200, f"{EVENT_STREAM}; charset=utf-8", {})
        async for data in sse.read(pieces):
            if not data:
                call.reply.keep_alive()
            elif data == b"[DONE]":
                reply.write(sse.DONE, last=True)
            else:
                event = self._take(data, call, name, count)
                if not (hides_usage and event.pop("usage", None) and not event.get("choices")):
                    reply.write(sse.encode(event, are_named), event.get("type") in _LAST_EVENTS)
        reply.write(b"", last=True)

    def _take(self, data: bytes, call: Call, name: str, count: Count) -> dict[str, Any]:
        """Reads a whole reply or one event, counts its tokens, and gives it our model's name."""
        answer = None
        with suppress(ValueError):
            answer = json.loads(self._server.without_key(data))
        if not isinstance(answer, dict):
            raise self._server.fault("sent something other than a JSON object.")
        if (error := answer.get("error")) and answer.get("object") != "response":
            raise self._server.error(_status_of(error), data, {})
        # An event of Responses or of Messages may hold the reply so far.
        inner = answer.get("response") or answer.get("message")
        inner = inner if isinstance(inner, dict) else answer
        if "model" in inner:
            inner["model"] = name
        count.note(inner)
        call.owner.remote_text += strings(*map(inner.get, OUTPUT_FIELDS))
        if call.path == "/v1/responses":
            self._responses.note(inner, call.owner)
        return answer


def _stream_options(call: Call) -> dict[str, Any]:
    options = call.payload.get("stream_options") if call.payload else None
    return options if isinstance(options, dict) else {}


def _status_of(error: Any) -> int:
    """The status that an error would have had, if the server had not sent 200 before it."""
    error = error if isinstance(error, dict) else {}
    if type(code := error.get("code")) is int and 400 <= code <= 599:
        return code
    return 400 if error.get("type") in ("invalid_request_error", "BadRequestError") else 502
