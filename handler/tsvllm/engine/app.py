"""vLLM's own FastAPI app, and which of its routes are for whom."""

import argparse
import re
from contextlib import AsyncExitStack
from types import SimpleNamespace
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.routing import Match, Route

from tsvllm.engine.cache_scopes import scope_media
from tsvllm.engine.exchange import CHAT, COMPLETIONS, AsgiApp, InsideVllm
from tsvllm.engine.requests.owner import OWNER

# Routes that change the engine or run code in it, by the package that defines them. We serve the
# two routes for adapters ourselves, since an adapter must outlast the engine that loaded it.
_ADMIN_PACKAGES = (
    *(
        f"vllm.entrypoints.serve.{name}"
        for name in ("dev", "profile", "elastic_ep", "fault_tolerance", "checkpoint", "lora")
    ),
    "vllm.entrypoints.rl",
    "model_hosting_container_standards",
)
# The routes of vLLM that we know to be for any client. A release may add one that changes the
# engine, so any other needs an admin's key.
_FOR_CLIENTS = re.compile(
    r"""/v1/(chat/completions|completions|messages|responses)(/(render|derender))?
    |/v1/chat/completions/batch|/v1/messages/count_tokens|/v1/responses/{\w+}(/cancel)?
    |/v1/(models|embeddings|decisions|systemone|realtime|audio/(transcriptions|translations))
    |(/v1)?/score|(/v[12])?/rerank|/v2/embed|/cohere/v2/chat|/(classify|pooling|generative_scoring)
    |/inference/v1/(generate|render_fingerprint)|(/inference/v1)?/abort_requests|/kv_event_sources
    |/(tokenize|detokenize|tokenizer_info|health|health_generate|ping|invocations|load|version)
    |/(metrics|docs|docs/oauth2-redirect|redoc)""",
    re.VERBOSE,
)
# The plugin does CORS, and our own series replace `http_*`, which would miss the fast path.
_DONE_BY_US = ("CORSMiddleware", "PrometheusInstrumentatorMiddleware")
# These change the form of a chat's reply, from which vLLM could then make no Anthropic message.
_ONLY_IN_CHATS = {"n", "stream_options", "logprobs", "top_logprobs", "echo", "use_beam_search"}


class App:
    def __init__(self, args: argparse.Namespace, llm: Any, tasks: tuple[str, ...]) -> None:
        from vllm.entrypoints.launchers.app import build_app

        self.tasks = tasks
        self.fastapi = app = build_app(args, tasks, llm.model_config)
        self._llm = llm
        self._lifespan = AsyncExitStack()
        app.router.routes[:] = [r for r in app.routes if not _home(r).startswith(_ADMIN_PACKAGES)]
        app.user_middleware[:] = [
            each
            for each in app.user_middleware
            if not (each.cls.__name__ in _DONE_BY_US and _is_stock(each, args))
        ]
        # The paths that need an admin's key, as one regular expression that the plugin reads too.
        self.admin_routes: str = "|".join(
            re.sub(r"\?P<\w+>", "", route.path_regex.pattern)
            for route in app.routes
            if _home(route).startswith("vllm.") and not _FOR_CLIENTS.fullmatch(route.path)
        )
        # True if a user's code may want to see every request.
        self.is_extended = bool(
            getattr(app.state, "endpoint_plugins", None)
            or app.router.dependencies
            or any(not each.cls.__module__.startswith("vllm.") for each in app.user_middleware)
            or args.middleware
            or any(
                not _home(route).startswith("vllm.")
                for path in (CHAT, COMPLETIONS)
                if (route := self.find_route("POST", path))
            )
        )

    async def start(self) -> None:
        from vllm.entrypoints.launchers.api_server.app_state import init_app_state

        app = self.fastapi
        if self._llm.model_config.is_multimodal_model:
            scope_media(self._llm.renderer)
        await init_app_state(self._llm, app.state, app.state.args, self.tasks)
        # vLLM's error handler tells uvicorn to exit when the engine dies.
        app.state.server = SimpleNamespace(should_exit=False)
        app.middleware_stack = app.build_middleware_stack()
        await self._lifespan.enter_async_context(app.router.lifespan_context(app))

    @property
    def models(self) -> Any:
        """vLLM's list of the names that a request's `model` may have."""
        return self.fastapi.state.openai_serving_models

    def honour_presets(self) -> None:
        """Applies the parts of a preset that the worker cannot write into the request's body."""
        from vllm.entrypoints.anthropic.serving import AnthropicServingMessages as Messages

        usual_name, to_chat = self.models.model_name, Messages.to_chat_completion_request

        def model_name(*args: Any, **kwargs: Any) -> str:
            """vLLM takes a preset for an alias, and would reply with the model's first name."""
            owner = OWNER.get()
            return owner.preset if owner and owner.preset else usual_name(*args, **kwargs)

        def to_chat_with_preset(request: Any, *args: Any, **kwargs: Any) -> Any:
            """Anthropic's API lacks many fields, so they go into the chat that vLLM makes of it."""
            chat, owner = to_chat(request, *args, **kwargs), OWNER.get()
            preset = owner.preset_fields if owner else {}
            names = type(chat).model_fields.keys() - type(request).model_fields - _ONLY_IN_CHATS
            if fields := {name: preset[name] for name in names & preset.keys()}:
                validated = vars(chat.model_validate({"messages": [], **fields}))
                return chat.model_copy(update={name: validated[name] for name in fields})
            return chat

        self.models.model_name = model_name
        Messages.to_chat_completion_request = staticmethod(to_chat_with_preset)

    def is_for_admins(self, path: str) -> bool:
        return bool(re.fullmatch(self.admin_routes, path))

    def add_routes(self, paths: list[str], app: AsgiApp) -> None:
        """Adds our routes to vLLM's app, so that a user's middleware sees their requests too."""
        self.fastapi.router.routes += [
            Route(path, InsideVllm(app), include_in_schema=False) for path in paths
        ]

    def answer_unknown_paths(self, app: AsgiApp) -> None:
        self.fastapi.router.default = InsideVllm(app)

    def find_route(self, method: str, path: str) -> Any:
        """FastAPI's route, or None: vLLM adds only those that the model can serve."""
        scope = {"type": "http", "method": method, "path": path, "root_path": "", "headers": []}
        routes = self.fastapi.routes
        return next((each for each in routes if each.matches(dict(scope))[0] is Match.FULL), None)


def _home(route: Any) -> str:
    return getattr(getattr(route, "endpoint", None), "__module__", "")


def _is_stock(middleware: Any, args: argparse.Namespace) -> bool:
    """False for a CORS policy that a user's plugin has added."""
    return middleware.kwargs.get("allow_origins", args.allowed_origins) is args.allowed_origins


def metrics_page(has_vllm: bool) -> tuple[str, bytes]:
    """The content type and the text of vLLM's series and ours."""
    if not has_vllm:
        return CONTENT_TYPE_LATEST, generate_latest()
    from vllm.v1.metrics.prometheus import get_prometheus_registry

    return CONTENT_TYPE_LATEST, generate_latest(get_prometheus_registry())
