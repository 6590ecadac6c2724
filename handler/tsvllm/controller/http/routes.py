"""The routes for clients that span models or workers, and that the plugin therefore passes on."""

import asyncio
import logging
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tsvllm.controller.controller import Controller
from tsvllm.controller.http.chat_model import ChatModel
from tsvllm.controller.http.metrics import metrics_page
from tsvllm.controller.http.web import caller_of
from tsvllm.controller.models.listing import cards
from tsvllm.controller.models.messages import Answer
from tsvllm.controller.models.model import Model
from tsvllm.errors import ConfigError, RequestError
from tsvllm.protocol import Header

log = logging.getLogger("tsvllm")

_MAX_ADAPTER_BODY_BYTES = 1024**2


def routes(controller: Controller) -> list[Route]:
    async def metrics(request: Request) -> Response:
        page = await metrics_page(controller)
        return Response(page, media_type="text/plain; version=0.0.4")

    async def models(request: Request) -> Response:
        caller = caller_of(request)
        headers = dict(request.headers) | ({Header.KEY: caller.name} if caller.name else {})
        listed = [m for m in controller.catalog if m.is_serving and caller.may_use(m.own_names)]
        answers = await asyncio.gather(*(list_of(model, headers) for model in listed))
        lists = [msgspec.json.decode(a.body)["data"] for a in answers if a.status == 200]
        if answers and not lists:  # each model's middleware has refused
            return Response(answers[0].body, answers[0].status, media_type="application/json")
        return JSONResponse({"object": "list", "data": [card for one in lists for card in one]})

    async def list_of(model: Model, headers: dict[str, str]) -> Answer:
        """A loaded model answers for itself, through its hooks and its middleware."""
        for replica in [each for each in model.replicas if each.status.routes][:1]:
            worker = replica.report.id
            answer = await controller.plugin.ask_worker(worker, "/v1/models", headers=headers)
            if answer.status < 500:
                return answer
        return Answer(200, msgspec.json.encode({"data": cards(model)}))

    async def change_adapter(request: Request) -> Response:
        adds = "unload_lora_adapter" not in request.url.path
        body = await _adapter_body(request, ["lora_name", "lora_path"][: 1 + adds])
        name = body["lora_name"]
        named = request.path_params.get("model") or body.pop("model", None)
        having = [m.name for m in controller.catalog if name in m.adapters]
        first = [m.name for m in controller.catalog if m.is_serving]
        try:
            model = controller.catalog.find(str(named or next(iter(having + first), "")))
        except ConfigError as error:
            raise RequestError(str(error), 404) from None
        if adds:
            await controller.adapters.add(model, body)
        else:
            await controller.adapters.remove(model, name)
        who, what = caller_of(request).name or "-", "add" if adds else "remove"
        log.info("change key=%s %s adapter %s of %s", who, what, name, model.name)
        done = "added" if adds else "removed"
        return Response(f"Success: LoRA adapter '{name}' {done} successfully.")

    adapter_routes = [
        Route(f"{prefix}/{action}_lora_adapter", change_adapter, methods=["POST"])
        for prefix in ("/v1", "/predictions/{model}/{version}/v1", "/predictions/{model}/v1")
        for action in ("load", "unload")
    ]
    pages = [Route("/metrics", metrics), Route("/metrics/", metrics), Route("/v1/models", models)]
    return [*pages, *adapter_routes, Route("/ui/api/chat-model", ChatModel(controller).describe)]


async def _adapter_body(request: Request, fields: list[str]) -> dict[str, Any]:
    if int(request.headers.get("content-length", 0)) > _MAX_ADAPTER_BODY_BYTES:
        raise RequestError(f"The body is over {_MAX_ADAPTER_BODY_BYTES} bytes.", 413)
    try:
        body = await request.json()
    except ValueError:
        body = None
    if not (isinstance(body, dict) and all(type(body.get(f)) is str and body[f] for f in fields)):
        raise RequestError(f"The body must be a JSON object with {' and '.join(fields)}.")
    return body
