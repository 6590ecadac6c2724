"""`tsvllm status`: what a running server's models are doing, as tables or as JSON."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

import msgspec

from tsvllm.commands.client import add_server_flags, client_of, read_status
from tsvllm.commands.table import plain, table
from tsvllm.controller.models.status import ModelStatus, ReplicaStatus, ServerStatus
from tsvllm.deploy import arguments
from tsvllm.system.machine import GIB

FORMAT_VERSION = 1
_FEATURES = ("fast_path", "resume", "fair_share", "sleep")
_COLUMNS = ["MODEL", "STATE", "DEVICE", "MEMORY", "RUNNING", "WAITING", "CACHED", "IDLE"]


def add_commands(commands: Any) -> None:
    summary = "Show what a server's models are doing."
    add = arguments.add_command(commands, "status", _status, summary, loads_model=False)
    add_server_flags(add)
    add("--json", action="store_true")


def _status(args: argparse.Namespace) -> int:
    with client_of(args, managing=True) as admin:
        status = read_status(admin)
    print(json.dumps(as_document(status), indent=2) if args.json else as_text(status))
    return 0


def as_document(status: ServerStatus) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "healthy": status.healthy,
        "models": [_model(model) for model in status.models],
        "usage": msgspec.to_builtins(status.usage),
    }


def _model(model: ModelStatus) -> dict[str, Any]:
    why_off = "the model is remote" if model.remote else "it is checked when the model loads"
    return {
        "name": model.served_name,
        "names": model.names,
        "state": model.state.value,
        "version": model.version,
        "on_demand": model.on_demand,
        "remote": model.remote,
        "adapters": model.adapters,
        "open_requests": model.open,
        "features": dict.fromkeys(_FEATURES, why_off) | model.features,
        "replicas": [_replica(replica) for replica in model.workers],
    }


def _replica(replica: ReplicaStatus) -> dict[str, Any]:
    running, waiting = replica.running_and_waiting
    return {
        "state": replica.state.value,
        "cause": replica.cause,
        "pid": replica.pid,
        "host": replica.host,
        "devices": list(replica.shares),
        "memory_bytes": replica.memory_bytes,
        "open_requests": replica.open,
        "running": running,
        "waiting": waiting,
        "cache_hit_rate": replica.cache_hit_rate,
        "tokens_per_step": replica.tokens_per_step,
        "conversations_resident": replica.conversations_resident,
        "conversations_waiting": replica.conversations_waiting,
        "idle_s": round(replica.idle_s, 1),
        "last_fault": replica.last_fault,
        "standby": replica.standby,
    }


def as_text(status: ServerStatus) -> str:
    hosts = {replica.host for model in status.models for replica in model.workers}
    has_hosts = len(hosts - {""}) > 1
    rows = [[*_COLUMNS, *["HOST"] * has_hosts]]
    notes: list[str] = []
    for model in status.models:
        name = model.served_name + ("" if model.default else f" (version {model.version})")
        rows += [[name, *_figures(r), *[r.host or "-"] * has_hosts] for r in model.workers]
        notes += dict.fromkeys(map(plain, _notes(name, model)))
    parts = [table(rows), "\n".join(notes)]
    if status.refused_edit:
        parts.append(plain(f"In the server's file, {status.refused_edit}"))
    if status.usage:
        usage = [[u.key, u.model, *map(str, (u.prompt, u.cached, u.output))] for u in status.usage]
        parts.append(table([["KEY", "MODEL", "PROMPT TOKENS", "CACHED", "OUTPUT"], *usage]))
    return "\n\n".join(filter(None, parts))


def _figures(replica: ReplicaStatus) -> list[str]:
    return [
        replica.state.value,
        ",".join(replica.shares) or "-",
        f"{replica.memory_bytes / GIB:.1f} GiB" if replica.memory_bytes else "-",
        *map(str, replica.running_and_waiting),
        "-" if replica.cache_hit_rate is None else f"{replica.cache_hit_rate:.0%}",
        "-" if replica.open else f"{replica.idle_s:.0f} s",
    ]


def _notes(name: str, model: ModelStatus) -> Iterator[str]:
    """What would not fit in a column."""
    if aliases := [other for other in model.names[1:] if other not in model.adapters]:
        yield f"Other names of {name}: {', '.join(aliases)}"
    if model.remote:
        yield f"Remote server of {name}: {model.remote}"
    if model.adapters:
        yield f"Adapters of {name}: {', '.join(model.adapters)}"
    for replica in model.workers:
        if replica.step:
            yield f"{name}: {replica.step}"
        if replica.standby:
            yield f"Standby of {name}: {replica.standby}"
        if replica.tokens_per_step:
            yield f"Drafts of {name}: {replica.tokens_per_step:.1f} tokens a step"
        if replica.conversations_waiting:
            counts = replica.conversations_resident, replica.conversations_waiting
            yield f"Conversations of {name}: {counts[0]} resident, {counts[1]} waiting"
        if fault := replica.cause or replica.last_fault:
            yield f"Last fault of {name}: {fault}"
