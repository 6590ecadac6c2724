"""The reply of `GET /tsvllm/status`. The plugin's side is the Java class `StatusReport`."""

from msgspec import Struct

from tsvllm.protocol import State


class ReplicaStatus(Struct):
    state: State
    started: bool  # a worker of it has answered
    pid: int
    open: int
    waiting: int  # of the open requests, those that wait for `ready`
    idle_s: float
    cause: str
    key: list[str]  # the YAML key at fault, if one is
    step: str
    last_fault: str
    shares: dict[str, float]
    memory_bytes: int
    standby: str
    host: str = ""
    running: int = 0
    queued: int = 0  # of the running requests, those that wait in the engine's own queue
    cache_hit_rate: float | None = None


class ModelStatus(Struct):
    """One version of one model."""

    name: str  # as TorchServe has it
    version: str
    url: str  # its folder in the model store
    default: bool
    state: State
    on_demand: bool
    names: list[str]  # as requests have them, with those of its adapters last
    adapters: list[str]
    routes: list[str]
    open: int
    drain_timeout_s: float
    workers: list[ReplicaStatus]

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
    model_store: str
    on_demand: bool
    max_loaded: int  # 0 is no limit
    models: list[ModelStatus]
    usage: list[KeyUsage]

    def versions(self, name: str) -> list[ModelStatus]:
        """Those of the model that has this name, with the one that serves last."""
        having = {model.name for model in self.models if name in (model.name, *model.names)}
        found = [model for model in self.models if model.name in having]
        return sorted(found, key=lambda model: model.default)

    def listing(self) -> str:
        return ", ".join(model.served_name for model in self.models if model.default) or "none"
