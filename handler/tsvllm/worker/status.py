"""What a worker says of itself: to the plugin, and to TorchServe's describe call."""

from dataclasses import asdict
from typing import Any

from tsvllm import __version__
from tsvllm.engine.releases import installed_vllm
from tsvllm.protocol import State, Status
from tsvllm.redaction import without_secrets
from tsvllm.worker.pipeline.backend import Backend
from tsvllm.worker.replica import Replica


def status(replica: Replica, backend: Backend) -> Status:
    config, supervisor, service = replica.config, replica.supervisor, replica.service
    limits, state, engine = config.limits, supervisor.state, supervisor.engine
    adapters = service.adapters.names
    return Status(
        state=state,
        order=supervisor.last_obeyed,
        cause=supervisor.lifecycle.cause[:2000],
        key=list(supervisor.key_at_fault) if state is State.FAILED else [],
        step=replica.launcher.step if state in (State.LOADING, State.REBUILDING) else "",
        last_fault=supervisor.last_fault[:2000],
        names=[*config.served_names, *config.presets, *adapters],
        adapters=adapters,
        routes=list(backend.served),
        admin_routes=backend.app.admin_routes if backend.app else "",
        features=service.features.verdicts,
        ranks=service.ranks,
        running=supervisor.gate.running,
        waiting=supervisor.gate.waiting,
        **asdict(replica.figures),
        idle_s=round(supervisor.idle_s, 2),
        engine_deaths=supervisor.deaths,
        wants_room=supervisor.wants_room,
        shares=replica.host.shares(),
        host=engine.place.host_name if engine else "",
        memory_bytes=engine.memory_bytes(state is State.ASLEEP) if engine else 0,
        standby=supervisor.standby.status if supervisor.standby else "",
        on_demand=config.on_demand,
        max_in_flight=limits.max_in_flight,
        max_body_bytes=limits.max_body_bytes,
        retries=limits.engine_retries,
        drain_timeout_s=limits.drain_timeout_s,
        hold_s=limits.hold_s,
        worker_stall_s=limits.worker_stall_s,
        access_log=config.access_log,
    )


def describe(replica: Replica, backend: Backend) -> dict[str, Any]:
    now = asdict(status(replica, backend))
    return {
        **{key: now[key] for key in ("state", "cause", "names", "routes", "standby", "features")},
        "engine_rebuilds": replica.rebuilds,
        "fast_path": backend.fast is not None,
        "tsvllm_version": __version__,
        "vllm_version": installed_vllm(),
        "vllm_engine_config": without_secrets(replica.config.engine),
        "engine": replica.service.settings(),
        "limits": asdict(replica.config.limits),
    }
