"""Triton's generate, readiness and metadata routes, on vLLM's engine."""

import json
import re
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from tsvllm import __version__
from tsvllm.config import Limits
from tsvllm.engine.generation.prompts import Prompts
from tsvllm.engine.generation.run import Generation, client_errors
from tsvllm.errors import RequestError
from tsvllm.triton.protocol.request import read_body, read_request
from tsvllm.triton.protocol.tensors import INPUTS, OUTPUTS, model_config

_PATH = re.compile(
    r"/v2/models/(?P<name>.+?)(/versions/(?P<version>[^/]+))?"
    r"(/(?P<action>generate|generate_stream|ready|config))?"
)
_JSON = b"application/json"
_EVENTS = b"text/event-stream; charset=utf-8"
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class Routes:
    def __init__(self, state: Any, name: str, version: str, limits: Limits) -> None:
        self._engine = state.engine_client
        self._models = state.openai_serving_models
        self._prompts = Prompts(self._engine.renderer, state.args)
        self._limits = limits
        self._name = name
        self._version = version

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == "/v2":
            extensions = ["generate", "model_configuration"]
            server = {"name": "tsvllm", "version": __version__, "extensions": extensions}
            return await _send_json(send, server)
        name, action = read_path(scope["path"], self._version)
        if action in ("generate", "generate_stream"):
            with client_errors():
                body = await Request(scope, receive).body()
                await self._generate(name, body, send, as_events=action == "generate_stream")
        elif action == "ready":
            await self._engine.check_health()
            await send(_start(_JSON))
            await send(_body(""))
        else:
            await _send_json(send, self._config(name) if action else self._metadata(name))

    def _metadata(self, name: str) -> dict[str, Any]:
        return {
            "name": name,
            "versions": [_as_triton_writes(self._version)],
            "platform": "vllm",
            "inputs": [tensor.metadata() for tensor in INPUTS],
            "outputs": [tensor.metadata() for tensor in OUTPUTS],
        }

    def _config(self, name: str) -> dict[str, Any]:
        policy = {"decoupled": True}
        return model_config(name, platform="", backend="vllm", model_transaction_policy=policy)

    async def _generate(self, name: str, body: bytes, send: Send, as_events: bool) -> None:
        inputs, parameters = read_body(body)
        request = read_request(inputs, parameters, self._limits)
        adapters = self._models.lora_requests
        if name != self._name and name in adapters:
            request = replace(request, parameters={"lora_name": name} | request.parameters)
        generation = Generation(self._engine, request, adapters, self._limits)
        head = {"id": parameters["id"]} if parameters.get("id") else {}
        head |= {"model_name": name, "model_version": _as_triton_writes(self._version)}
        started = False
        async with aclosing(generation.steps(await self._prompts.token_ids(request))) as steps:
            async for _ in steps:
                reply = head | {
                    k: v[0] if len(v) == 1 else v for k, v in generation.reply().items()
                }
                if as_events:
                    # The status waits for the first token, so that vLLM's refusal can be a 400.
                    if not started:
                        await send(_start(_EVENTS))
                        started = True
                    await send(_body(f"data: {_encode(reply)}\n\n", more=True))
                elif not generation.finished:
                    raise RequestError(
                        "generate expects model to produce exactly 1 response; "
                        "use generate_stream, or set 'stream' to false"
                    )
        if as_events:
            await send(_body(""))
        else:
            await _send_json(send, reply)


def read_path(path: str, served_version: str) -> tuple[str, str | None]:
    """The model's name and the action. Raises if the path asks for another version."""
    route = _PATH.fullmatch(path)
    if not route:
        raise RequestError(f"no such route: {path}", 404)
    name, version, action = route.group("name", "version", "action")
    if version not in (None, served_version, _as_triton_writes(served_version)):
        problem = f"Request for unknown model: '{name}' version {version} is not found"
        raise RequestError(problem, 404)
    return name, action


def _as_triton_writes(version: str) -> str:
    """Triton's versions are whole numbers, so TorchServe's 1.0 is its 1."""
    return re.sub(r"^(\d+)(\.0+)+$", r"\1", version)


def _start(content_type: bytes) -> dict[str, Any]:
    headers = [(b"content-type", content_type)]
    return {"type": "http.response.start", "status": 200, "headers": headers}


def _body(text: str, more: bool = False) -> dict[str, Any]:
    return {"type": "http.response.body", "body": text.encode(), "more_body": more}


async def _send_json(send: Send, value: Any) -> None:
    await send(_start(_JSON))
    await send(_body(_encode(value)))
