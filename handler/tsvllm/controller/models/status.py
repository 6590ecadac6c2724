"""The reply of `GET /tsvllm/status`, which the commands and the page show."""

from urllib.parse import urlsplit

from msgspec import Struct

from tsvllm.controller.models.model import Model, Replica
from tsvllm.protocol import State, Status


class ReplicaStatus(Struct):
    state: State
    pid: int | None = None  # None while it has no process
    open: int = 0
    waiting: int = 0  # of the open requests, those that wait for `ready`
    running: int = 0
    max_in_flight: int = 0
    queued: int = 0  # of the running requests, those that wait in the engine's own queue
    idle_s: float = 0
    cause: str = ""
    step: str = ""
    last_fault: str = ""
    shares: dict[str, float] = {}
    memory_bytes: int = 0
    standby: str = ""
    host: str = ""
    cache_hit_rate: float | None = None
    tokens_per_step: float | None = None
    conversations_resident: int = 0
    conversations_waiting: int = 0

    @property
    def running_and_waiting(self) -> tuple[int, int]:
        """The worker's figures are up to a second older than the count of open requests."""
        has_engine = self.state in (State.READY, State.DRAINING)
        waiting = min(self.waiting + self.queued, self.open) if has_engine else self.open
        return self.open - waiting, waiting


class ModelStatus(Struct):
    """One version of one model."""

    name: str  # as TorchServe has it
    version: str
    default: bool
    state: State
    on_demand: bool
    names: list[str]  # as requests have them, with those of its adapters last
    adapters: list[str]
    routes: list[str]
    open: int
    workers: list[ReplicaStatus]
    features: dict[str, bool | str] = {}  # empty until its first load
    remote: str = ""  # the host of the server that answers for it, if it has no engine
    can_chat: bool = True
    last_fault_at: float = 0
    last_load_s: float = 0

    @property
    def served_name(self) -> str:
        return self.names[0] if self.names else self.name


class KeyUsage(Struct):
    key: str
    model: str
    prompt: int
    cached: int
    output: int


class ServerStatus(Struct):
    healthy: bool
    unsent: int  # requests whose replies have not yet left
    models: list[ModelStatus]
    usage: list[KeyUsage]
    # Where a command leaves a config, and where it finds the log.
    private_folder: str = ""
    log: str = ""
    refused_edit: str = ""

    def versions(self, name: str) -> list[ModelStatus]:
        """Those of the model that has this name, with the one that serves last."""
        having = {model.name for model in self.models if name in (model.name, *model.names)}
        return sorted((m for m in self.models if m.name in having), key=lambda m: m.default)


def model_status(model: Model) -> ModelStatus:
    assert model.report is not None
    replicas = [_replica_status(model, each) for each in model.replicas]
    replicas = replicas or [_replica_status(model, None)]
    replicas[0].open += model.waiting.total
    replicas[0].waiting += model.waiting.total
    routes = model.last_status.routes
    return ModelStatus(
        name=model.name,
        version=model.version,
        default=model.report.default,
        state=State.DRAINING if model.is_leaving else model.state,
        on_demand=model.config.on_demand,
        names=model.names,
        adapters=list(model.adapters),
        routes=routes,
        open=model.open,
        workers=replicas,
        features=model.last_status.features,
        remote=urlsplit(model.config.remote.url).netloc if model.config.remote else "",
        # A model has no routes until its first load.
        can_chat="/v1/chat/completions" in routes if routes else model.description.generates_text,
        last_fault_at=model.last_fault_at,
        last_load_s=model.last_load_s,
    )


def _replica_status(model: Model, replica: Replica | None) -> ReplicaStatus:
    """A model with no worker is shown with one replica."""
    now = replica.status if replica else Status(model.state)
    has_process = replica is not None and replica.report.status is not None
    return ReplicaStatus(
        state=replica.state if replica else model.state,
        pid=replica.report.pid if replica and has_process else None,
        open=replica.report.open if replica else 0,
        waiting=now.waiting,
        running=now.running,
        queued=now.queued,
        max_in_flight=model.config.limits.max_in_flight,
        idle_s=now.idle_s if has_process else model.idle_s,
        cause=model.failure or model.why_it_cannot_fit or (replica.cause if replica else ""),
        step=now.step,
        last_fault=(now.last_fault or replica.last_death) if replica else model.last_fault,
        shares=now.shares or model.last_status.shares,
        memory_bytes=now.memory_bytes,
        standby=now.standby,
        host=now.host,
        cache_hit_rate=now.cache_hit_rate,
        tokens_per_step=now.tokens_per_step,
        conversations_resident=now.conversations_resident,
        conversations_waiting=now.conversations_waiting,
    )
