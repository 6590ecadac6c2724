"""Tells `tsvllm connect` which model to use, and what an agent must know of it."""

import asyncio
from weakref import WeakKeyDictionary

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from tsvllm.controller.controller import Controller
from tsvllm.controller.http.web import caller_of
from tsvllm.controller.models.model import Model
from tsvllm.controller.models.status import model_status
from tsvllm.engine.parsers.reasoning import model_reasons
from tsvllm.errors import RequestError
from tsvllm.protocol import State
from tsvllm.worker.pipeline import presets


class ChatModel:
    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._reasons: WeakKeyDictionary[Model, bool] = WeakKeyDictionary()
        self._one_at_a_time = asyncio.Lock()

    async def describe(self, request: Request) -> Response:
        model, name = self._choose(request)
        await self._controller.learn_card(model)
        # Finding this out takes seconds, so no start pays for it, and it needs no load.
        async with self._one_at_a_time:
            if not (model in self._reasons or model.config.remote):
                self._reasons[model] = await self._controller.in_fork(model_reasons, model.config)
        thinks = presets.sets_thinking(presets.fields_for(model.config, name))
        found = {"model": name, "context": model.description.card.get("max_model_len")}
        # Of a remote model, we know only what its preset says.
        found["reasons"] = self._reasons.get(model, bool(thinks)) and thinks is not False
        return JSONResponse(found | {"fixes_effort": thinks is not None})

    def _choose(self, request: Request) -> tuple[Model, str]:
        caller, name = caller_of(request), request.query_params.get("name", "")
        usable = [
            m for m in self._controller.catalog if m.is_serving and caller.may_use(m.own_names)
        ]
        chatting = [model for model in usable if model_status(model).can_chat]
        for model in sorted(chatting, key=lambda model: model.state is not State.READY):
            if name in ("", *model.names):
                return model, name or model.served_name
        problem = f"There is no model '{name[:200]}' that this key may use. " if name else ""
        if any(name in model.names for model in usable):
            problem = f"The model '{name}' cannot chat, so no agent can use it. "
        listed = ", ".join(each for model in chatting for each in model.names) or "none"
        raise RequestError(f"{problem}The chat models for this key are: {listed}.", 404)
