"""Takes one request past the guards and the hooks to whatever serves its route."""

from dataclasses import dataclass
from typing import Any

from tsvllm import guards
from tsvllm.config import Config
from tsvllm.engine.build import Service
from tsvllm.engine.fast_path.service import make_fast_path
from tsvllm.errors import RequestError
from tsvllm.worker.pipeline import asgi, hooks, routes
from tsvllm.worker.pipeline import validation as trial
from tsvllm.worker.pipeline.call import Call
from tsvllm.worker.pipeline.metrics import Metrics


@dataclass(frozen=True)
class Model:
    """What stays the same through every life of the engine."""

    name: str
    version: str
    config: Config
    metrics: Metrics
    preprocess: hooks.Preprocess | None
    postprocess: hooks.Postprocess | None


def engine_died() -> RequestError:
    problem = "The engine stopped during this request. It is being rebuilt; try again."
    return RequestError(problem, 503, headers={"retry-after": "5"})


class Dispatcher:
    """Serves requests from one life of the engine."""

    def __init__(self, model: Model, service: Service) -> None:
        from tsvllm.triton.app import build_app

        self._model = model
        self._engine, self._app = service.engine, service.app
        config = model.config
        self._triton = build_app(self._app.state, model.name, model.version, config.limits)
        self._vllm_routes = {
            path: found
            for path, route in routes.FIXED.items()
            if route.served_by == "vllm" and (found := service.find_route(route.method, path))
        }
        self.paths = list(self._vllm_routes)
        self._trial = trial.Trial()
        self.fast = (
            make_fast_path(self._app, self._engine, config.served_names[0])
            if config.fast_path
            else None
        )

    def _veto(self) -> RequestError | None:
        return engine_died() if self._engine.errored else None

    async def serve(self, call: Call, route: routes.Route) -> None:
        route = self._read(call, route)
        call.reply.veto = self._veto
        edit = await self._apply_hooks(call, route) if route.body != "none" else None
        if trial.has_many_values(call.body, call.payload) and (
            body_field := getattr(self._vllm_routes.get(call.path), "body_field", None)
        ):
            await self._trial.check(body_field, call.payload)
        if self.fast and not edit and await self.fast.serve(call, call.reply):
            return
        app = self._triton if route.served_by == "triton" else self._app
        await asgi.run(app, call.scope(), call.body, call.reply, edit)

    def _read(self, call: Call, route: routes.Route) -> routes.Route:
        limits = self._model.config.limits
        call.read_body(route)
        guards.check_size(call.body, limits)
        if route.body == "json":
            call.payload = guards.parse_json(call.body, limits)
        if route is routes.BY_BODY:
            route = routes.by_body(call.payload)
            call.take_route(route, route.name)
        if route.served_by == "vllm" and call.path in routes.FIXED and call.path not in self.paths:
            served = ", ".join(self.paths)
            problem = f"The model {self._model.name} cannot serve {call.path}. It serves: {served}."
            raise RequestError(problem, 404)
        if isinstance(call.payload, dict) and route.served_by == "vllm":
            guards.check_work(call.payload, call.path, limits)
        return route

    async def _apply_hooks(self, call: Call, route: routes.Route) -> asgi.Editor | None:
        """Runs `preprocess`, and returns what runs `postprocess`."""
        preprocess, postprocess = self._model.preprocess, self._model.postprocess
        if not (preprocess or postprocess):
            return None
        payload: Any = call.payload if route.body == "json" else {}
        if not isinstance(payload, dict):
            # Not left to vLLM: what we failed to parse must not slip past a user's filter.
            raise RequestError("The body must be a JSON object.")
        request = hooks.Request(payload, call.path, call.headers, call.id)
        if preprocess:
            body = await hooks.edit_request(preprocess, request)
            if route.body == "json":
                call.body, call.payload = body, dict(request)
        return hooks.ReplyEditor(postprocess, request) if postprocess else None
