"""What the plugin is told of a model, so that it can route and answer while there is no worker.

The plugin's side is the Java class `Listing`.
"""

import json
from typing import Any

from tsvllm.controller.model import Model
from tsvllm.protocol import State


def listing_of(model: Model) -> dict[str, Any]:
    config, limits, known = model.config, model.config.limits, model.last_status
    refusal = model.failure or model.no_room
    wakes = not (model.is_pinned or refusal)
    return {
        "status": {
            "names": model.names,
            "adapters": list(model.adapters),
            "routes": known.routes,
            "admin_routes": known.admin_routes,
            "ranks": known.ranks,
            "on_demand": not model.is_pinned and (config.on_demand or model.has_served),
            "max_in_flight": limits.max_in_flight,
            "max_body_bytes": limits.max_body_bytes,
            "retries": limits.engine_retries,
            "hold_s": limits.hold_s,
            "access_log": config.access_log,
        },
        "hidden": not model.takes_requests,
        "replicas": config.workers,
        "wakes": wakes,
        "needs_order": bool(model.adapter_changes),
        "refusal": refusal,
        "refusal_lasts": not model.failure,
        "pages": _pages(model, wakes and model.state is not State.REBUILDING),
    }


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
    probes = ["/live"]
    if is_healthy:
        probes += ["/health", *(f"/v2/models/{name}/ready" for name in model.own_names)]
    return {route: json.dumps(page) for route, page in pages.items()} | dict.fromkeys(probes, "")
