"""Takes a request to whatever serves its route: the fast path, vLLM's app or Triton's routes."""

import time
from typing import Any

from tsvllm.engine.exchange import Outgoing, Scope, run_asgi
from tsvllm.engine.lifecycle.supervisor import Supervisor
from tsvllm.engine.parsers.app import may_call_tools
from tsvllm.engine.requests.owner import Owner
from tsvllm.engine.service import Service
from tsvllm.errors import RequestError
from tsvllm.protocol import Header, State
from tsvllm.triton.protocol import routes as triton_routes
from tsvllm.worker.pipeline import presets, routes, validation
from tsvllm.worker.pipeline.call import Call
from tsvllm.worker.pipeline.model_list import ModelList
from tsvllm.worker.pipeline.reply import dumps
from tsvllm.worker.pipeline.stored_responses import StoredResponses
from tsvllm.worker.replica import Replica


class Backend:
    def __init__(self, replica: Replica, service: Service, supervisor: Supervisor) -> None:
        self._replica = replica
        self._service = service
        self._supervisor = supervisor
        self._config = replica.config
        self._features = service.features
        self._limits = replica.config.limits
        self._models = ModelList(replica.config, service)
        self._responses = StoredResponses()
        self._switch: dict[str, Any] = {}
        supervisor.lifecycle.listeners.append(self._adopt_app)

    def _adopt_app(self) -> None:
        """vLLM's app is built with the first engine, and gets our routes before it serves."""
        replica = self._replica
        if replica.app or not (app := self._service.app):
            return
        replica.app = app
        replica.served = [
            path
            for path, route in routes.FIXED.items()
            if route.served_by == "vllm" and app.find_route(route.method, path)
        ]
        with self._features.checking("usage"):
            replica.meter.watch(self._service.llm)
        if self._config.presets or self._config.defaults:
            app.honour_presets()
        state = app.fastapi.state
        self._switch = presets.thinking_switch(
            self._config, state.args.default_chat_template_kwargs
        )
        triton = triton_routes.Routes(state, replica.name, replica.version, self._limits)
        app.add_routes(["/v2", "/v2/models/{rest:path}"], triton)
        app.add_routes([f"{routes.MODELS}/{{name:path}}"], self._models.serve)
        app.answer_unknown_paths(_not_found)

    async def run(self, call: Call, reply: Outgoing) -> None:
        """Waits for an engine if the request needs one, and writes the model's reply."""
        replica, route = self._replica, call.route
        app = replica.app
        if app and Header.ADMIN not in call.headers and app.is_for_admins(call.path):
            problem = "tsvllm does not know this route of vLLM, so it needs an admin's key."
            raise RequestError(problem, 403)
        if self._models.answers(call):
            return await run_asgi(self._models.serve, call.scope(), b"", reply)
        if route.served_by == "triton" and call.path.endswith("/ready"):
            triton_routes.read_path(call.path, replica.version)
            replica.require_health()
            return reply.whole(200, "application/json", b"")
        if route is routes.OTHER and not (app and app.find_route(call.method, call.path)):
            if app is None:
                raise routes.not_found(call.path)  # a wrong path must not cause a model to load
        elif app is None or (route.needs_engine and call.method != "GET"):
            return await self._run_when_ready(call, reply)
        await self._run(call, reply)

    async def _run_when_ready(self, call: Call, reply: Outgoing) -> None:
        supervisor = self._supervisor
        hold_s, began = self._limits.hold_s, time.monotonic()
        if hold_s and not (supervisor.gate.is_open or supervisor.state is State.FAILED):
            self._replica.metrics.held.inc()
        try:
            await supervisor.gate.enter(hold_s - (began - call.began))
        finally:
            call.owner.held_s += time.monotonic() - began
        try:
            await self._run(call, reply)
        finally:
            supervisor.gate.leave()

    async def _run(self, call: Call, reply: Outgoing) -> None:
        app, route, served = self._replica.app, call.route, self._replica.served
        assert app is not None
        if route.served_by == "vllm" and call.path in routes.FIXED and call.path not in served:
            raise routes.not_served(self._replica.name, call.path, served)
        if call.owner.tokens_left is not None and not self._features.is_on("usage"):
            why = self._features.off["usage"]
            raise RequestError(
                f"This key has a token limit, and tokens cannot be counted: {why}", 503
            )
        if isinstance(call.payload, dict):
            self._note_names(call.payload, call.owner)
            if self._switch and route.served_by == "vllm":
                presets.fill_in(call.payload, self._switch, call.path)
                call.is_edited = True
        if call.path.startswith("/v1/responses"):
            self._responses.check(call, app)
        fastapi, fast = await self._service.paths_for(call.payload)
        if call.path.startswith("/v1/messages") and not fastapi.state.args.tool_call_parser:
            _drop_empty_tools(call)
        if len(call.body) >= validation.SHORT_BODY_BYTES and not (fast and fast.knows(call)):
            body_field = getattr(app.find_route(call.method, call.path), "body_field", None)
            if body_field and validation.has_many_values(call.payload):
                await validation.refuse_if_slow(body_field, call.payload)
        if not (fast and await fast.serve(call, reply)):
            call.body = dumps(call.payload) if call.is_edited else call.body
            await run_asgi(fastapi, call.scope(), call.body, reply)

    def _note_names(self, payload: dict[str, Any], owner: Owner) -> None:
        """Notes the request's conversation and preset, only now since a hook may change either."""
        owner.conversation_wait_s = self._limits.conversation_wait_s
        if type(name := payload.get("prompt_cache_key")) is str:
            owner.conversation = owner.cache_scope + name[:200].encode(errors="replace").decode()
        if self._config.presets:
            model = payload.get("model")
            owner.preset = model if type(model) is str and model in self._config.presets else ""


def _drop_empty_tools(call: Call) -> None:
    """vLLM would ask for a tool parser, though this request gives the model nothing to call."""
    payload = call.payload
    if may_call_tools(payload) and payload.get("tools") in (None, []):
        choice = payload.get("tool_choice")
        if choice is None or (isinstance(choice, dict) and choice.get("type") == "auto"):
            call.payload, call.is_edited = payload | {"tools": None, "tool_choice": None}, True


async def _not_found(scope: Scope, receive: Any, send: Any) -> None:
    raise routes.not_found(scope["path"])
