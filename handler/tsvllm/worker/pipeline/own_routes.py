"""The routes that the worker answers itself, whatever state its engine is in."""

import os
from collections.abc import Sized

from tsvllm.engine.app import metrics_page
from tsvllm.engine.exchange import JSON
from tsvllm.errors import RequestError
from tsvllm.protocol import Header
from tsvllm.worker.pipeline import routes
from tsvllm.worker.pipeline.call import Call
from tsvllm.worker.pipeline.reply import dumps
from tsvllm.worker.replica import Replica

_ALLOW_ADAPTERS = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"


class OwnRoutes:
    def __init__(self, replica: Replica, in_flight: Sized) -> None:
        self._replica = replica
        self._in_flight = in_flight

    async def serve(self, call: Call) -> None:
        if call.path == "/metrics":
            call.reply.whole(200, *metrics_page(has_vllm=not self._replica.config.remote))
        elif call.path == "/load":
            call.reply.whole(200, JSON, dumps({"server_load": len(self._in_flight)}))
        elif call.path in (routes.LOAD_ADAPTER, routes.UNLOAD_ADAPTER):
            call.reply.whole(200, "", (await self._change_adapters(call)).encode())
        else:
            if call.path == "/health":
                self._replica.require_health()
            call.reply.whole(200, "", b"")

    async def _change_adapters(self, call: Call) -> str:
        is_open = os.environ.get(_ALLOW_ADAPTERS, "").strip().lower() in ("1", "true")
        if not (is_open or Header.ADMIN in call.headers):
            advice = f"Use `tsvllm add --adapter`, or start the server with {_ALLOW_ADAPTERS}=1."
            raise RequestError(f"There is no route {call.path!r}. {advice}", 404)
        if not isinstance(call.payload, dict):
            raise RequestError("The body must be a JSON object.")
        return await self._replica.change_adapters(call)
