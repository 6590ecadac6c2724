"""`tsvllm status`: what a running server's models are doing, as tables or as JSON."""

from typing import Any

import msgspec

from tsvllm.controller.status import ModelStatus, ReplicaStatus, ServerStatus

FORMAT_VERSION = 1
_GIB = 1024**3


def as_document(status: ServerStatus) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "healthy": status.healthy,
        "models": [_model(model) for model in status.models],
        "usage": msgspec.to_builtins(status.usage),
    }


def _model(model: ModelStatus) -> dict[str, Any]:
    return {
        "name": model.served_name,
        "state": model.state.value,
        "version": model.version,
        "on_demand": model.on_demand,
        "adapters": model.adapters,
        "open_requests": model.open,
        "replicas": [_replica(replica) for replica in model.workers],
    }


def _replica(replica: ReplicaStatus) -> dict[str, Any]:
    return {
        "state": replica.state.value,
        "cause": replica.cause,
        "pid": replica.pid,
        "devices": list(replica.shares),
        "memory_bytes": replica.memory_bytes,
        "open_requests": replica.open,
        "idle_s": round(replica.idle_s, 1),
        "last_fault": replica.last_fault,
        "standby": replica.standby,
    }


def as_text(status: ServerStatus) -> str:
    rows = [["MODEL", "STATE", "DEVICE", "MEMORY", "OPEN", "IDLE", "LAST FAULT"]]
    notes = []
    for model in status.models:
        name = model.served_name + ("" if model.default else f" (version {model.version})")
        for replica in model.workers:
            rows.append([name, replica.state.value, *_figures(replica)])
            notes += [f"{name}: {replica.step}"] if replica.step else []
            notes += [f"Standby of {name}: {replica.standby}"] if replica.standby else []
        rows += [] if model.workers else [[name, "no workers", *"-----"]]
        notes += [f"Adapters of {name}: {', '.join(model.adapters)}"] if model.adapters else []
    parts = [_table(rows), "\n".join(map(_plain, notes))]
    if status.usage:
        usage = [[u.key, u.model, *map(str, (u.prompt, u.cached, u.output))] for u in status.usage]
        parts.append(_table([["KEY", "MODEL", "PROMPT TOKENS", "CACHED", "OUTPUT"], *usage]))
    return "\n\n".join(filter(None, parts))


def _figures(replica: ReplicaStatus) -> list[str]:
    return [
        ",".join(replica.shares) or "-",
        f"{replica.memory_bytes / _GIB:.1f} GiB" if replica.memory_bytes else "-",
        str(replica.open),
        "-" if replica.open else f"{replica.idle_s:.0f} s",
        replica.cause or replica.last_fault or "-",
    ]


def _table(rows: list[list[str]]) -> str:
    rows = [list(map(_plain, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _plain(text: str) -> str:
    """A fault can quote anything, and a terminal obeys control characters."""
    return "".join(each if each.isprintable() else " " for each in text)
