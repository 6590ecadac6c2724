"""Triton's generate, readiness and metadata routes, on vLLM's engine."""

import json
import re
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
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
_EVENTS = (b"content-type", b"text/event-stream; charset=utf-8")
_START = {"type": "http.response.start", "status": 200}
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
            return await JSONResponse(server)(scope, receive, send)
        name, action = read_path(scope["path"], self._version)
        if action == "ready":
            await self._engine.check_health()
            await Response(media_type="application/json")(scope, receive, send)
        elif action == "config":
            config = model_config(name, is_decoupled=True, platform="", backend="vllm")
            await JSONResponse(config)(scope, receive, send)
        elif action:
            with client_errors():
                await self._generate(name, Request(scope, receive), send, action != "generate")
        else:
            await JSONResponse(self._metadata(name))(scope, receive, send)

    def _metadata(self, name: str) -> dict[str, Any]:
        return {
            "name": name,
            "versions": [_as_triton_writes(self._version)],
            "platform": "vllm",
            "inputs": [tensor.metadata() for tensor in INPUTS],
            "outputs": [tensor.metadata() for tensor in OUTPUTS],
        }

    async def _generate(self, name: str, http: Request, send: Send, as_events: bool) -> None:
        inputs, parameters = read_body(await http.body())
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
                outputs = generation.reply().items()
                reply = head | {key: x[0] if len(x) == 1 else x for key, x in outputs}
                if as_events:
                    # The status waits for the first token, so that vLLM's refusal can be a 400.
                    if not started:
                        await send(_START | {"headers": [_EVENTS]})
                        started = True
                    event = f"data: {_encode(reply)}\n\n".encode()
                    await send({"type": "http.response.body", "body": event, "more_body": True})
                elif not generation.finished:
                    raise RequestError(
                        "generate expects model to produce exactly 1 response; "
                        "use generate_stream, or set 'stream' to false"
                    )
        if as_events:
            await send({"type": "http.response.body", "body": b""})
        else:
            await JSONResponse(reply)(http.scope, http.receive, send)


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
