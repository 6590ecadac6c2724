"""One model's row in the table, by which the plugin routes, holds, refuses and answers."""

import json
import re
from functools import cache
from typing import Any

from tsvllm.controller.models.messages import Listing
from tsvllm.controller.models.model import Model
from tsvllm.protocol import Order, State
from tsvllm.worker.pipeline import routes

_WHY_NOT_READY = {
    State.READY: "is ready only on another replica",
    State.LOADING: "is loading",
    State.REBUILDING: "is being rebuilt",
    State.DRAINING: "is finishing its requests before it unloads",
    State.ASLEEP: "is waiting for memory",
    State.UNLOADED: "is waiting for memory",
}


def listing_of(model: Model) -> Listing:
    config, limits, state = model.config, model.config.limits, model.state
    has_failed = state is State.FAILED and not model.is_being_replaced
    refusal = (
        model.failure or model.why_it_cannot_fit or (model.replicas[0].cause if has_failed else "")
    )
    why = f"cannot be loaded: {refusal}" if refusal else _WHY_NOT_READY.get(state, "is loading")
    on_demand = not model.is_pinned and (config.on_demand or model.has_served)
    is_healthy = on_demand and not refusal and state is not State.REBUILDING
    is_downloading = any(replica.status.is_downloading for replica in model.replicas)
    return Listing(
        name=model.name,
        version=model.version,
        names=model.names,
        own_names=model.own_names,
        routes=model.last_status.routes,
        admin_routes=model.last_status.admin_routes,
        engine_routes=_engine_routes(model.has_app, model.version),
        # A worker that has vLLM's app answers for itself, through the model's hooks.
        pages={} if model.has_app else _pages(model, is_healthy),
        hidden=not model.takes_requests,
        on_demand=on_demand,
        workers=config.workers,
        has_workers=model.has_workers,
        orders={
            replica.report.id: Order(replica.order, replica.is_to_load, dict(model.adapter_changes))
            for replica in model.replicas
            if replica.order
        },
        max_in_flight=limits.max_in_flight,
        worker_stall_s=limits.worker_stall_s,
        hold_s=limits.hold_s,
        hold_is_paused=model.is_being_replaced or (is_downloading and limits.hold_s > 0),
        why_not_ready=f"The model {model.served_name} {why.removesuffix('.')}.",
        refuses=bool(refusal),
        refusal_lasts=bool(model.why_it_cannot_fit and not model.failure),
        fallbacks=list(config.fallbacks),
        is_rebuilding=state is State.REBUILDING,
    )


@cache
def _engine_routes(has_app: bool, version: str) -> str:
    """Any other path goes to a worker in any state, so that a stray request loads no model."""
    posts = [r for r in routes.FIXED.values() if r.method == "POST" and r.served_by == "vllm"]
    # A worker can tokenize with no engine, but only after its first load, which builds the
    # tokenizer.
    paths = [re.escape(route.name) for route in posts if route.needs_engine or not has_app]
    if version == "v1":  # the path /predictions/NAME/v1 then stands for OpenAI's prefix too
        paths += [path.removeprefix("/v1") for path in paths if path.startswith("/v1/")]
    return "|".join([*paths, "/", "/v2/models/.*/generate(_stream)?"])


def cards(model: Model) -> list[dict[str, Any]]:
    """The model's entries in `/v1/models`, as its worker gives them once it has loaded."""
    config, card = model.config, model.description.card
    adapter = card | {"parent": model.served_name, "max_model_len": None}
    return [
        *(card | {"id": name} for name in (*config.served_names, *config.presets)),
        *(adapter | {"id": name, "root": path} for name, path in model.adapters.items()),
    ]


def _pages(model: Model, is_healthy: bool) -> dict[str, str]:
    listed = cards(model)
    pages = {
        "/v1/models": {"object": "list", "data": listed},
        **{f"/v1/models/{card['id']}": card for card in listed},
        "/version": {"version": model.description.vllm_version},
    }
    if model.version == "v1":
        pages |= {route.removeprefix("/v1"): page for route, page in pages.items()}
    probes = ["/live"]
    if is_healthy:
        probes += ["/health", *(f"/v2/models/{name}/ready" for name in model.own_names)]
    return {route: json.dumps(page) for route, page in pages.items()} | dict.fromkeys(probes, "")
