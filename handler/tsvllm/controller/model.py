"""One version of one model: what is wanted of it, and what is known, with or without a worker."""

import time
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from tsvllm.config import Config
from tsvllm.controller.plugin import ModelReport, WorkerReport
from tsvllm.controller.room import Use
from tsvllm.engine.description import Description
from tsvllm.protocol import State, Status

AWAY = (State.UNLOADED, State.ASLEEP, State.FAILED)
# A model's state is that of the replica which is nearest to serving.
_NEAREST = [State.READY, State.LOADING, State.REBUILDING, State.DRAINING, State.ASLEEP]
_NEAREST += [State.UNLOADED, State.FAILED]


@dataclass(eq=False)
class Replica:
    """One worker's process. The one that replaces it is another Replica."""

    report: WorkerReport
    # It has been given the model's adapters.
    is_set_up: bool = False
    # The number and the kind of the last order that it was sent.
    order: int = 0
    order_kind: str = ""
    use: Use = Use.RESTING
    use_since: float = field(default_factory=time.monotonic)
    load_s: float = 0
    has_loaded: bool = False

    @property
    def state(self) -> State:
        return self.report.state

    @property
    def status(self) -> Status:
        return self.report.status or Status(self.state)

    @property
    def owes_order(self) -> bool:
        return self.order > self.status.order

    @property
    def cause(self) -> str:
        """Why it is not ready, or nothing."""
        return self.status.cause if self.report.status else self.report.death


@dataclass(eq=False)
class Model:
    name: str  # as TorchServe has it
    version: str
    config: Config
    package: Path | None = None  # if we made it, and so are to delete it

    # What is wanted.
    takes_requests: bool = False
    is_leaving: bool = False
    is_checked: bool = False  # until then, no request loads it and no model steps aside for it
    is_pinned: bool = False  # it is not on demand, and its turn to load has come
    keeps_workers: bool = False  # while it has no engine
    is_unloading: bool = False
    loads_asked: int = 0  # by commands that are waiting
    # Each is the body of vLLM's request that loads the adapter, or None for one that was removed.
    adapter_changes: dict[str, dict[str, Any] | None] = field(default_factory=dict)

    # What is known.
    description: Description = field(default_factory=Description)
    weight_bytes: int = 0
    report: ModelReport | None = None  # None until TorchServe has it
    replicas: list[Replica] = field(default_factory=list)
    last_status: Status = field(default_factory=lambda: Status(State.UNLOADED))
    last_fault: str = ""
    has_served: bool = False
    killers: list[str] = field(default_factory=list)  # digests of requests that kill its engines
    spare_lines: int = 0  # open lines of batches that have time
    used_at: float = field(default_factory=time.monotonic)  # by anyone else
    # Why it cannot be loaded: a failure that it rests from, or models that never give way.
    failure: str = ""
    failures_in_a_row: int = 0
    rests_until: float = 0
    no_room: str = ""

    @property
    def served_name(self) -> str:
        return self.config.served_names[0]

    @property
    def is_serving(self) -> bool:
        """Whether new requests for its names come to this version."""
        return self.takes_requests and self.report is not None and self.report.default

    @property
    def open(self) -> int:
        return self.report.open if self.report else 0

    @property
    def state(self) -> State:
        if self.failure:
            return State.FAILED
        is_coming = self.is_pinned or (self.open and not self.no_room)
        states = [replica.state for replica in self.replicas]
        state = min(states, key=_NEAREST.index, default=State.UNLOADED)
        return State.LOADING if is_coming and not states else state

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
        """Those by which a key can be given this model."""
        return [self.name, *self.config.served_names, *self.config.presets]

    @property
    def names(self) -> list[str]:
        """All that a request's `model` may be."""
        return [*self.config.served_names, *self.config.presets, *self.adapters]

    @property
    def address(self) -> dict[str, str]:
        """How a call to the plugin names it."""
        return {"name": self.name, "version": self.version}

    def address_of(self, replica: Replica) -> dict[str, str]:
        return self.address | {"worker": replica.report.id}


def adapters_of(config: Config) -> dict[str, str]:
    """The paths of a config's adapters by their names, whether it has our key or vLLM's."""
    config = config.with_full_paths()
    modules = config.engine.get("lora_modules", [])
    pairs = [(m["name"], m["path"]) if isinstance(m, dict) else m.split("=", 1) for m in modules]
    return {pair[0]: pair[-1] for pair in pairs} | config.adapters
