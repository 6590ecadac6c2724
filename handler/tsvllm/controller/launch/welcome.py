"""What `tsvllm serve` prints when it is ready: where it listens, and a request to try."""

import json
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from tsvllm.controller.launch.listen import Listen
from tsvllm.controller.models.model import Model

_EXAMPLES: dict[str, dict[str, Any]] = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 32},
    "/v1/embeddings": {"input": "Hello"},
    "/v1/rerank": {"query": "a pet", "documents": ["a cat", "a car"]},
    "/classify": {"input": "Hello"},
}


def port_of(properties: Mapping[str, object], use: str) -> int:
    return int(str(properties[f"{use}_address"]).rpartition(":")[2])


def text(listen: Listen, properties: Mapping[str, object], models: Iterable[Model]) -> str:
    others = ", ".join(f"{use} {port_of(properties, use)}" for use in ("management", "metrics"))
    lines = [f"Ready: {listen.url}/v1 ({others}, gRPC {properties['grpc_inference_port']})"]
    lines += [] if listen.uds else [f"Chat, models and usage in a browser: {listen.url}/ui/"]
    lines += [_example(listen, model) for model in models]
    if on_demand := [model.served_name for model in models if model.config.on_demand]:
        lines.append(f"Each loads with its first request: {', '.join(on_demand)}")
    return "\n".join(dict.fromkeys(lines))


def _example(listen: Listen, model: Model) -> str:
    """What a model on demand can do is known only once it has loaded."""
    for path, fields in _EXAMPLES.items():
        if path in model.last_status.routes:
            body = json.dumps({"model": model.served_name, **fields}, ensure_ascii=False)
            return f"{listen.curl}{path} -H 'Content-Type: application/json' -d {shlex.quote(body)}"
    return f"{listen.curl}/v1/models"
