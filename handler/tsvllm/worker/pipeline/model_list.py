"""Answers GET /v1/models/NAME, which vLLM lacks, and /v1/models and /version with no engine."""

import time
from typing import Any

from starlette.responses import JSONResponse

from tsvllm.engine.exchange import Scope
from tsvllm.engine.options.releases import installed_vllm
from tsvllm.errors import RequestError
from tsvllm.worker.pipeline import routes
from tsvllm.worker.pipeline.call import Call
from tsvllm.worker.replica import Replica


class ModelList:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica

    def answers(self, call: Call) -> bool:
        """True where vLLM's app cannot answer without an engine being loaded for it."""
        service = self._replica.service
        if call.path == "/version":
            return service.app is None
        is_list = call.path == routes.MODELS or call.route is routes.ONE_MODEL
        return is_list and not self._is_vllms_list_current()

    async def serve(self, scope: Scope, receive: Any, send: Any) -> None:
        path = scope["path"].removeprefix(scope["root_path"])
        body: Any = {"version": (installed_vllm() or "").partition("+")[0]}
        if path == routes.MODELS:
            body = {"object": "list", "data": await self._cards()}
        elif path != "/version":
            name = path.removeprefix(f"{routes.MODELS}/")
            body = next((card for card in await self._cards() if card["id"] == name), None)
            if body is None:
                raise RequestError(f"The model `{name[:200]}` does not exist.", 404)
        await JSONResponse(body)(scope, receive, send)

    def _is_vllms_list_current(self) -> bool:
        service = self._replica.service
        return service.app is not None and not service.adapters.postponed

    async def _cards(self) -> list[dict[str, Any]]:
        config, service = self._replica.config, self._replica.service
        if service.app and self._is_vllms_list_current():
            return (await service.app.models.show_available_models()).model_dump()["data"]
        card = {"object": "model", "created": int(time.time()), "owned_by": "vllm"}
        parents = dict.fromkeys([*config.served_names, *config.presets])
        parents |= dict.fromkeys(service.adapters.names, config.served_names[0])
        return [{"id": name, **card, "parent": parent} for name, parent in parents.items()]
