"""The routes that the worker must know before vLLM sees a request. It passes any other path on."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from tsvllm.engine.exchange import CHAT, COMPLETIONS
from tsvllm.errors import RequestError

EMBEDDINGS = "/v1/embeddings"
MODELS = "/v1/models"
LOAD_ADAPTER = "/v1/load_lora_adapter"
UNLOAD_ADAPTER = "/v1/unload_lora_adapter"

Server = Literal["vllm", "triton", "worker"]


@dataclass(frozen=True)
class Route:
    name: str
    method: str = "POST"
    body: Literal["json", "as sent", "none"] = "json"
    served_by: Server = "vllm"
    needs_engine: bool = True


def _get(name: str, served_by: Server = "vllm") -> Route:
    return Route(name, "GET", "none", served_by, needs_engine=False)


_JSON_PATHS = [
    *(CHAT, f"{CHAT}/batch", COMPLETIONS, "/v1/responses", "/v1/messages", EMBEDDINGS, "/v2/embed"),
    *("/pooling", "/classify", "/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank"),
    *("/generative_scoring", "/v1/decisions", "/v1/systemone", "/cohere/v2/chat"),
    "/inference/v1/generate",
]
_TOKEN_PATHS = ["/tokenize", "/detokenize", "/v1/messages/count_tokens"]
FIXED = {
    route.name: route
    for route in (
        *map(Route, _JSON_PATHS),
        *(Route(path, needs_engine=False) for path in _TOKEN_PATHS),
        Route("/v1/audio/transcriptions", body="as sent"),
        Route("/v1/audio/translations", body="as sent"),
        *map(_get, (MODELS, "/version", "/tokenizer_info")),
        *(_get(name, "worker") for name in ("/health", "/live", "/metrics", "/load")),
        *(Route(name, served_by="worker") for name in (LOAD_ADAPTER, UNLOAD_ADAPTER)),
        _get("/v2", "triton"),
    )
}
ONE_MODEL = _get(f"{MODELS}/NAME")
STORED_RESPONSE = _get("/v1/responses/ID")
CANCEL_RESPONSE = Route("/v1/responses/ID/cancel", body="none", needs_engine=False)
_RESPONSE = r"/v1/responses/(?!render$)[^/]+"
_TRITON = r"/v2/models/[\w.-]+(/versions/[\w.]+)?"
_PATTERNS = [
    (re.compile(pattern, re.ASCII), route)
    for pattern, route in (
        (rf"{MODELS}/.+", ONE_MODEL),
        (_RESPONSE, STORED_RESPONSE),
        (f"{_RESPONSE}/cancel", CANCEL_RESPONSE),
        (f"{_TRITON}/generate", Route("/v2/models/NAME/generate", served_by="triton")),
        (
            f"{_TRITON}/generate_stream",
            Route("/v2/models/NAME/generate_stream", served_by="triton"),
        ),
        (f"{_TRITON}(/ready|/config)?", _get("/v2/models/NAME", "triton")),
    )
]
# Stands for a request with no path, until its body shows what it is.
BY_BODY = Route("/")
# Whatever else vLLM's app or a user's plugin may have.
OTHER = Route("other", "GET", "as sent")

# In the order in which vLLM's /invocations tries them.
_FIELDS_TO_PATHS = {
    "messages": (CHAT, EMBEDDINGS, "/classify", "/pooling"),
    "prompt": (COMPLETIONS,),
    "input": (EMBEDDINGS, "/classify", "/pooling"),
    "query": ("/rerank",),
    **dict.fromkeys(("queries", "text_1", "data_1"), ("/score",)),
    "data": ("/pooling",),
}
_OLLAMA = {
    "/api/tags": f"GET {MODELS}",
    "/api/ps": f"GET {MODELS}",
    "/api/show": f"GET {MODELS}/NAME",
    "/api/version": "GET /version",
    "/api/chat": f"POST {CHAT}",
    "/api/generate": f"POST {COMPLETIONS}",
    "/api/embed": f"POST {EMBEDDINGS}",
    "/api/embeddings": f"POST {EMBEDDINGS}",
}


def find(path: str) -> Route:
    if route := FIXED.get(path):
        return route
    return next((route for pattern, route in _PATTERNS if pattern.fullmatch(path)), OTHER)


def by_body(payload: object, served: Collection[str]) -> Route:
    """`served` is empty for a model that has never been loaded."""
    for field, paths in _FIELDS_TO_PATHS.items():
        if isinstance(payload, dict) and payload.get(field) is not None:
            return FIXED[next((path for path in paths if path in served), paths[0])]
    raise RequestError("A request with no path needs a JSON object with 'messages' or 'prompt'.")


def not_found(path: str) -> RequestError:
    if path in _OLLAMA:
        advice = f"That is Ollama's API. Use an OpenAI client, or call {_OLLAMA[path]}."
    elif known := next((p for p in (f"/v1{path}", path.removeprefix("/v1")) if p in FIXED), None):
        advice = f"Call {FIXED[known].method} {known}; an OpenAI client's base_url ends in /v1."
    else:
        advice = f"Call POST {CHAT} to chat, or GET {MODELS} for the models. /docs lists the rest."
    return RequestError(f"There is no route {path[:200]!r}. {advice}", 404)


def not_served(model: str, path: str, served: Collection[str]) -> RequestError:
    problem = f"The model {model} cannot serve {path[:200]}."
    return RequestError(f"{problem} It serves: {', '.join(served)}.", 404)


def wrong_method(route: Route) -> RequestError:
    problem = f"{route.name} takes {route.method} requests."
    return RequestError(problem, 405, headers={"allow": route.method})
