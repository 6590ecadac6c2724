"""What a worker says of itself: to the plugin, and to TorchServe's describe call."""

from dataclasses import asdict
from typing import Any

from tsvllm import __version__
from tsvllm.engine.options.releases import installed_vllm
from tsvllm.protocol import State, Status
from tsvllm.redaction import without_secrets
from tsvllm.worker.pipeline.backend import Backend
from tsvllm.worker.replica import Replica


def status(replica: Replica, backend: Backend, download: str = "") -> Status:
    supervisor, service = replica.supervisor, replica.service
    state, engine = supervisor.state, supervisor.engine
    is_starting = state in (State.LOADING, State.REBUILDING)
    return Status(
        state=state,
        order=supervisor.last_obeyed,
        cause=supervisor.lifecycle.cause[:2000],
        key=list(supervisor.key_at_fault) if state is State.FAILED else [],
        step=(download or replica.launcher.step) if is_starting else "",
        is_downloading=is_starting and bool(download),
        last_fault=supervisor.last_fault[:2000],
        adapters=service.adapters.names,
        routes=list(backend.served),
        admin_routes=backend.app.admin_routes if backend.app else "",
        features=service.features.verdicts,
        ranks=service.ranks,
        running=supervisor.gate.running,
        waiting=supervisor.gate.waiting,
        **asdict(replica.figures),
        idle_s=round(supervisor.idle_s, 2),
        shares=replica.host.shares(),
        host=engine.placement.host_name if engine else "",
        memory_bytes=engine.memory_bytes(state is State.ASLEEP) if engine else 0,
        standby=supervisor.standby.status if supervisor.standby else "",
    )


def describe(replica: Replica, backend: Backend) -> dict[str, Any]:
    now = asdict(status(replica, backend))
    return {
        **{key: now[key] for key in ("state", "cause", "routes", "standby", "features")},
        "names": [*replica.config.served_names, *replica.config.presets, *now["adapters"]],
        "engine_rebuilds": replica.rebuilds,
        "fast_path": backend.fast is not None,
        "tsvllm_version": __version__,
        "vllm_version": installed_vllm(),
        "vllm_engine_config": without_secrets(replica.config.engine),
        "engine": replica.service.settings(),
        "limits": asdict(replica.config.limits),
    }
