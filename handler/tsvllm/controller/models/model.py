"""One version of one model: what is wanted of it, what is known, and so what state it is in.

This is the one place that derives a state. A worker reports only the state of its own engine.
"""

import logging
import time
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from tsvllm.config import Config
from tsvllm.controller.models.messages import Load, ModelReport, Version, WorkerReport
from tsvllm.controller.models.planner import Use
from tsvllm.engine.options.description import Description
from tsvllm.protocol import State, Status

log = logging.getLogger("tsvllm")

# In these states a replica holds no memory on its devices.
NOT_LOADED = (State.UNLOADED, State.ASLEEP, State.FAILED)
# A model's state is that of the replica which is nearest to serving.
_NEAREST = [State.READY, State.LOADING, State.REBUILDING, State.DRAINING, State.ASLEEP]
_NEAREST += [State.UNLOADED, State.FAILED]


@dataclass(eq=False)
class Replica:
    """One worker's process, or the wait for one. The process that replaces it is a new Replica."""

    model: "Model"
    report: WorkerReport
    # The number of the last order that it was given, and whether that was to load or to unload.
    order: int = 0
    is_to_load: bool = False
    # The adapters that it was ordered to have before its first load.
    first_adapters: dict[str, dict[str, Any] | None] = field(default_factory=dict)
    has_loaded: bool = False
    use: Use = Use.IDLE
    use_since: float = field(default_factory=time.monotonic)
    load_s: float = 0

    @property
    def state(self) -> State:
        report, model = self.report, self.model
        if report.status:
            return report.status.state
        # A worker that is killed as it starts is retried only for an on-demand model. For any
        # other, a command is waiting to report the kill, since memory has most likely run out and
        # would again.
        cannot_start = report.failure or (report.failures and not model.config.on_demand)
        is_out_of_tries = report.failures > model.config.limits.engine_retries
        if is_out_of_tries or (cannot_start and not report.has_started):
            return State.FAILED
        if report.has_started:
            return State.REBUILDING
        return State.LOADING if model.is_pinned else State.UNLOADED

    @property
    def state_once_obeyed(self) -> State:
        """The state that it will have once it has obeyed its latest order.

        Memory is planned from this, so that an order on its way is never given twice.
        """
        state = self.state
        if self.order <= self.status.order:
            return state
        if self.is_to_load:
            return State.LOADING if state in (*NOT_LOADED, State.DRAINING) else state
        return state if state in NOT_LOADED else State.DRAINING

    @property
    def status(self) -> Status:
        return self.report.status or self.report.failure or Status(self.state)

    @property
    def cause(self) -> str:
        """Why it is not ready, or nothing."""
        return self.status.cause if self.report.status else self.last_death

    @property
    def last_death(self) -> str:
        """Why its last process ended, if one has."""
        failure, ended = self.report.failure, self.report.last_exit
        if failure or not ended:
            return failure.cause if failure else ""
        if ended.hung:
            silent = f"the worker was silent for {self.model.config.limits.worker_stall_s:g} s"
            return f"{silent} (limits.worker_stall_s), and was killed"
        if ended.code == 137:  # TorchServe kills a worker whose socket closes, so this says little
            return "the worker crashed, or was killed (as when memory runs out)"
        return f"the worker exited with code {ended.code}"


@dataclass(eq=False)
class Model:
    name: str  # as TorchServe has it
    version: str
    config: Config
    package: Path | None = None  # if we made it, and so are to delete it

    # What is wanted.
    takes_requests: bool = False
    is_leaving: bool = False  # it finishes its requests, and is then removed
    is_checked: bool = False  # until then, no request loads it and no model is evicted for it
    # It is to stay loaded: it is not on demand, and its turn to load has come.
    is_pinned: bool = False
    keeps_workers: bool = False  # its workers stay up even with no engine
    is_unloading: bool = False
    is_being_replaced: bool = False  # by a version that needs its memory
    # It was loaded when its replacement began, so it is to load again if the upgrade fails.
    was_loaded: bool = False
    loads_asked: int = 0  # how many commands are waiting for it to load
    # Each is the body of vLLM's request that loads the adapter, or None for one that was removed.
    adapter_changes: dict[str, dict[str, Any] | None] = field(default_factory=dict)

    # What is known.
    description: Description = field(default_factory=Description)
    report: ModelReport | None = None  # None until TorchServe has it
    replicas: list[Replica] = field(default_factory=list)
    last_status: Status = field(default_factory=lambda: Status(State.UNLOADED))
    last_fault: str = ""
    last_fault_at: float = 0  # in seconds since 1970
    last_load_s: float = 0
    has_served: bool = False
    # An interactive request timed out waiting for it. It loads all the same, so that a retry finds
    # it ready.
    had_a_timeout: bool = False

    # What the loader has decided.
    has_workers: bool = False
    wanted_since: float | None = None
    # Why it cannot be loaded: a failed load, which is not retried until `rests_until`, or pinned
    # models that hold the memory (`why_it_cannot_fit`).
    failure: str = ""
    failures_in_a_row: int = 0
    rests_until: float = 0
    why_it_cannot_fit: str = ""

    def take(self, report: ModelReport) -> None:
        known = {(each.report.torchserve_id, each.report.id): each for each in self.replicas}
        exits = [each.report.last_exit for each in self.replicas]
        were_down, old_fault = self._replicas_down, self.last_fault
        self.had_a_timeout |= report.timed_out_at != (
            self.report.timed_out_at if self.report else 0
        )
        self.report, self.replicas = report, []
        for worker in report.workers:
            replica = known.get((worker.torchserve_id, worker.id)) or Replica(self, worker)
            replica.report = worker
            replica.has_loaded |= replica.state is State.READY
            self.replicas.append(replica)
            if worker.last_exit and worker.last_exit not in exits and not worker.failure:
                log.warning("%s: %s", self.name, replica.last_death)
            self.last_fault = replica.status.last_fault or replica.last_death or self.last_fault
            # Only a worker that has loaded the model knows its routes and its features.
            if worker.status and (worker.status.routes or not self.last_status.routes):
                self.last_status = worker.status
        # The same fault may come again, so its words alone do not show that one is new.
        if self._replicas_down > were_down or self.last_fault != old_fault:
            self.last_fault_at = time.time()
        if self.state is State.READY:
            self.has_served, self.failures_in_a_row = True, 0
        self.had_a_timeout &= self.state not in (State.READY, State.FAILED)

    @property
    def state(self) -> State:
        if self.failure:
            return State.FAILED
        states = [replica.state for replica in self.replicas]
        state = min(states, key=_NEAREST.index, default=State.UNLOADED)
        return State.LOADING if self.is_pinned and state is State.UNLOADED else state

    @property
    def _replicas_down(self) -> int:
        return sum(each.state in (State.REBUILDING, State.FAILED) for each in self.replicas)

    @property
    def served_name(self) -> str:
        return self.config.served_names[0]

    @property
    def is_serving(self) -> bool:
        """Whether new requests for its names come to this version."""
        return self.takes_requests and self.report is not None and self.report.default

    @property
    def open(self) -> int:
        return self.report.open.total + self.report.queued if self.report else 0

    @property
    def waiting(self) -> Load:
        """The requests that the plugin holds until a replica is ready."""
        return self.report.waiting if self.report else Load()

    @property
    def is_in_interactive_use(self) -> bool:
        return bool(self.loads_asked or (self.report and self.open > self.report.open.batch))

    @property
    def idle_s(self) -> float:
        return self.report.idle_s if self.report else 0

    @property
    def has_app(self) -> bool:
        """Whether a worker has vLLM's app, which serves some routes with no engine."""
        return any(replica.status.routes for replica in self.replicas)

    @property
    def adapters(self) -> dict[str, str]:
        """Each one's path, by its name."""
        changed = {name: body and body["lora_path"] for name, body in self.adapter_changes.items()}
        return {name: path for name, path in (self._configured_adapters | changed).items() if path}

    @property
    def takes_adapters(self) -> bool:
        return bool(self.config.engine.get("enable_lora") or self.config.adapters)

    @cached_property
    def _configured_adapters(self) -> dict[str, Any]:
        return adapters_of(self.config)

    @property
    def own_names(self) -> list[str]:
        """The names by which an API key can be given access to this model."""
        return [self.name, *self.config.served_names, *self.config.presets]

    @property
    def names(self) -> list[str]:
        """All that a request's `model` may be."""
        return [*self.config.served_names, *self.config.presets, *self.adapters]

    @property
    def address(self) -> Version:
        """How a call to the plugin names it."""
        return Version(self.name, self.version)


def adapters_of(config: Config) -> dict[str, str]:
    """The paths of a config's adapters by their names, whether it has our key or vLLM's."""
    config = config.with_full_paths()
    modules = config.engine.get("lora_modules", [])
    pairs = [(m["name"], m["path"]) if isinstance(m, dict) else m.split("=", 1) for m in modules]
    return {pair[0]: pair[-1] for pair in pairs} | config.adapters
