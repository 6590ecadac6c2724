"""Answers GET /v1/models/NAME, which vLLM lacks, and /v1/models and /version with no engine."""

from typing import Any

from starlette.responses import JSONResponse

from tsvllm.config import Config
from tsvllm.engine.exchange import Scope
from tsvllm.engine.options.description import plain_card
from tsvllm.engine.options.releases import installed_vllm
from tsvllm.engine.service import Service
from tsvllm.errors import RequestError
from tsvllm.worker.pipeline import routes
from tsvllm.worker.pipeline.call import Call


class ModelList:
    def __init__(self, config: Config, service: Service | None = None) -> None:
        self._config = config
        self._service = service

    def answers(self, call: Call) -> bool:
        """True where vLLM's app cannot answer without an engine being loaded for it."""
        if call.path == "/version":
            return not (self._service and self._service.app)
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
        service = self._service
        return bool(service and service.app and not service.adapters.postponed)

    async def _cards(self) -> list[dict[str, Any]]:
        config, service = self._config, self._service
        if service and service.app and self._is_vllms_list_current():
            return (await service.app.models.show_available_models()).model_dump()["data"]
        parents = dict.fromkeys([*config.served_names, *config.presets])
        parents |= dict.fromkeys(service.adapters.names if service else (), config.served_names[0])
        return [plain_card(config) | {"id": name, "parent": of} for name, of in parents.items()]
