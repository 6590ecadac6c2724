"""The rows of the page's table of models. Each sums up a model's replicas."""

from statistics import fmean
from typing import Any

from tsvllm.controller.http.web import Caller
from tsvllm.controller.models.status import ModelStatus, ServerStatus


def model_rows(status: ServerStatus, caller: Caller) -> list[dict[str, Any]]:
    return [
        _for_everyone(model) | (_for_admins(model) if caller.is_admin else {})
        for model in status.models
        if model.default and caller.may_use([model.name, *model.names])
    ]


def _for_everyone(model: ModelStatus) -> dict[str, Any]:
    replicas = model.workers
    rates = [each.cache_hit_rate for each in replicas if each.cache_hit_rate is not None]
    per_step = [each.tokens_per_step for each in replicas if each.tokens_per_step]
    running = sum(each.running_and_waiting[0] for each in replicas)
    return {
        "name": model.served_name,
        "other_names": model.names[1:],
        "state": model.state,
        "can_chat": model.can_chat,
        "last_load_s": model.last_load_s,
        "running": running,
        "waiting": max(0, model.open - running),
        "cache_hit_rate": fmean(rates) if rates else None,
        "tokens_per_step": fmean(per_step) if per_step else None,
    }


def _for_admins(model: ModelStatus) -> dict[str, Any]:
    """Only admins see these, since they describe the machines, and a fault can quote a request."""
    replicas = model.workers
    return {
        "remote": model.remote,
        "hosts": sorted({each.host for each in replicas if each.host}),
        "devices": sorted({device for each in replicas for device in each.shares}),
        "memory_bytes": sum(each.memory_bytes for each in replicas),
        "step": next((each.step for each in replicas if each.step), ""),
        "cause": next((each.cause for each in replicas if each.cause), ""),
        "last_fault": next((each.last_fault for each in replicas if each.last_fault), ""),
        "last_fault_at": model.last_fault_at,
    }
