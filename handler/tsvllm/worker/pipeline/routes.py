"""The paths that a client may reach. vLLM's admin and development routes are not among them."""

import re
from dataclasses import dataclass
from typing import Literal

from tsvllm.errors import RequestError

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
EMBEDDINGS = "/v1/embeddings"


@dataclass(frozen=True)
class Route:
    name: str
    method: str = "POST"
    body: Literal["json", "multipart", "none"] = "json"
    served_by: Literal["vllm", "triton", "worker"] = "vllm"


def _get(name: str, served_by: Literal["vllm", "triton", "worker"] = "vllm") -> Route:
    return Route(name, "GET", "none", served_by)


_JSON_PATHS = [
    *(CHAT, f"{CHAT}/batch", COMPLETIONS, "/v1/responses", "/v1/messages"),
    *("/v1/messages/count_tokens", "/tokenize", "/detokenize", EMBEDDINGS, "/v2/embed"),
    *("/pooling", "/classify", "/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank"),
    *("/generative_scoring", "/v1/decisions", "/v1/systemone"),
]
FIXED = {
    route.name: route
    for route in (
        *map(Route, _JSON_PATHS),
        Route("/v1/audio/transcriptions", body="multipart"),
        Route("/v1/audio/translations", body="multipart"),
        *map(_get, ("/v1/models", "/version", "/tokenizer_info")),
        *(_get(name, "worker") for name in ("/health", "/live", "/metrics")),
        _get("/v2", "triton"),
    )
}
_RESPONSE = r"/v1/responses/resp_[\w-]+"
_TRITON = r"/v2/models/[\w.-]+(/versions/[\w.]+)?"
_PATTERNS = [
    (re.compile(pattern, re.ASCII), route)
    for pattern, route in (
        (_RESPONSE, _get("/v1/responses/ID")),
        (f"{_RESPONSE}/cancel", Route("/v1/responses/ID/cancel", body="none")),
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


def find(path: str) -> Route:
    if route := FIXED.get(path):
        return route
    for pattern, route in _PATTERNS:
        if pattern.fullmatch(path):
            return route
    raise RequestError(f"There is no route {path[:200]!r}.", 404)


def by_body(payload: object) -> Route:
    if isinstance(payload, dict):
        for field, path in (("messages", CHAT), ("prompt", COMPLETIONS), ("input", EMBEDDINGS)):
            if field in payload:
                return FIXED[path]
    raise RequestError("A request with no path needs a JSON object with 'messages' or 'prompt'.")
