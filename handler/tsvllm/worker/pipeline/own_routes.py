"""The routes that the worker answers itself, whatever state its engine is in."""

import os

from tsvllm.engine.app import metrics_page
from tsvllm.errors import RequestError
from tsvllm.protocol import Header
from tsvllm.worker.pipeline import routes
from tsvllm.worker.pipeline.call import Call
from tsvllm.worker.replica import Replica

_ALLOW_ADAPTERS = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"


async def serve_own_route(replica: Replica, call: Call) -> None:
    if call.path == "/metrics":
        call.reply.whole(200, *metrics_page())
    elif call.path in (routes.LOAD_ADAPTER, routes.UNLOAD_ADAPTER):
        call.reply.whole(200, "", (await _change_adapters(replica, call)).encode())
    else:
        if call.path == "/health":
            replica.require_health()
        call.reply.whole(200, "", b"")


async def _change_adapters(replica: Replica, call: Call) -> str:
    is_open = os.environ.get(_ALLOW_ADAPTERS, "").strip().lower() in ("1", "true")
    if not (is_open or Header.ADMIN in call.headers):
        advice = f"Use `tsvllm add --adapter`, or start the server with {_ALLOW_ADAPTERS}=1."
        raise RequestError(f"There is no route {call.path!r}. {advice}", 404)
    if not isinstance(call.payload, dict):
        raise RequestError("The body must be a JSON object.")
    adapters = replica.service.adapters
    if call.path == routes.LOAD_ADAPTER:
        answer = await adapters.add(call.payload)
    else:
        answer = adapters.remove(call.payload)
    replica.announce()  # the plugin must know the name before the client uses it
    return answer
