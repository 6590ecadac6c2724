"""The cluster's resources and lost machines, in files that drivers write and workers read."""

import json
import math
import os
import time
from dataclasses import dataclass
from pathlib import Path

MEMORY = "memory"
# A lost machine gets no engine for this long, since Ray can take a minute to notice the loss.
_AVOID_S = 90


@dataclass(frozen=True)
class Demand:
    """One engine's part of a machine, as one of Ray's resources."""

    resource: str
    amount: float

    def times_in(self, resources: dict[str, float]) -> int:
        """How many such engines fit a machine. A fraction of a GPU cannot come from two GPUs."""
        there = resources.get(self.resource, 0)
        if self.resource == MEMORY or self.amount >= 1:
            return int(there // self.amount)
        return int(there) * int(1 / self.amount) + int(there % 1 / self.amount + 1e-6)


class Pool:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._file = folder / "cluster.json"

    @property
    def is_known(self) -> bool:
        return self._file.exists()

    def refresh(self) -> None:
        """Call this in a process that has joined the cluster."""
        import ray
        from ray._private.state import available_resources_per_node

        total = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        self.write(total, available_resources_per_node())

    def write(self, total: dict[str, dict[str, float]], free: dict[str, dict[str, float]]) -> None:
        """Both give the resources of each living machine, by its id."""
        draft = self._file.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps({"total": total, "free": free}))
        draft.replace(self._file)

    def note_loss(self, node: str) -> None:
        (self.folder / f"lost-{node}").touch()

    def lost(self) -> set[str]:
        recent = (
            f for f in self.folder.glob("lost-*") if time.time() - f.stat().st_mtime < _AVOID_S
        )
        return {file.name.removeprefix("lost-") for file in recent}

    def share_of(self, demand: Demand) -> float:
        """One engine's share of the cluster. Before the first refresh it is 0, so Ray decides."""
        if not self.is_known:
            return 0
        return math.floor(1e6 / max(1, self._count(demand, "total"))) / 1e6

    def has_memory_for(self, demand: Demand) -> bool:
        return self.is_known and self._count(demand, "free") > 0

    def _count(self, demand: Demand, kind: str) -> int:
        machines, lost = json.loads(self._file.read_text())[kind], self.lost()
        return sum(demand.times_in(each) for node, each in machines.items() if node not in lost)
