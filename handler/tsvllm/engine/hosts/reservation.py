"""Reserves devices from Ray for one engine. This runs in the engine's driver."""

import sys
import uuid
from typing import Any, NamedTuple

import ray
from filelock import FileLock
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tsvllm.engine.hosts.check import MACHINE_TIMEOUT_S
from tsvllm.engine.hosts.messages import PlacementRequest
from tsvllm.engine.hosts.pool import MEMORY, Demand
from tsvllm.errors import TsvllmError

_NODE = "ray.io/node-id"
# Ray answers in milliseconds if the resources are free, and otherwise does not answer.
_RESERVE_TIMEOUT_S = 2
_REACQUIRE_TIMEOUT_S = 10


class _Offer(NamedTuple):
    """A placement group that Ray gave us, and what an inspection of its machine found."""

    group: Any
    node: str
    host_name: str
    problem: str
    device_ids: list[str]


class Reservation:
    """An engine's placement groups. Ray removes them when the driver ends, even if it is killed."""

    def __init__(self, request: PlacementRequest) -> None:
        """Waits until a machine that can run the engine has enough free resources."""
        self._request = request
        self._prefix = f"tsvllm/{request.model}/"
        unfit: dict[str, str] = {}
        while not (offer := self._find(set(unfit))) or offer.problem:
            if offer:
                remove_placement_group(offer.group)
                unfit[offer.node] = offer.problem
                print(f"No engine is placed on {offer.host_name}: {offer.problem}", file=sys.stderr)
            if unfit and not self._large_enough() - set(unfit):
                raise TsvllmError(f"no machine can run the engine: {'; '.join(unfit.values())}")
        self.node, self.host_name, self.device_ids = offer.node, offer.host_name, offer.device_ids
        self._groups = [offer.group]

    def release(self) -> None:
        while self._groups:
            remove_placement_group(self._groups.pop())

    def reacquire(self) -> bool:
        """Reserves the same devices again, so that a sleeping engine can wake.

        Ray cannot be asked for a certain device, so we reserve one after another until we have
        ours, and then release the rest.
        """
        demand, missing = self._request.demand, set(self.device_ids)
        others: list[Any] = []
        one = Demand(demand.resource, min(demand.amount, 1)) if missing else demand
        while missing or not self._groups:
            group = self._reserve(one, self.node, _REACQUIRE_TIMEOUT_S)
            if not (group and (offer := self._inspect(group, one))):
                self.release()
                break
            is_ours = set(offer.device_ids) <= missing
            (self._groups if is_ours else others).append(group)
            missing -= set(offer.device_ids)
        for group in others:
            remove_placement_group(group)
        return bool(self._groups)

    def _large_enough(self) -> set[str]:
        fits = self._request.demand.times_in
        return {node["NodeID"] for node in ray.nodes() if node["Alive"] and fits(node["Resources"])}

    def _find(self, unfit: set[str]) -> _Offer | None:
        """Prefers a machine with no other engine of the model, so that a loss costs only one."""
        pool, demand = self._request.pool, self._request.demand
        with FileLock(pool.folder / f"placing-{self._request.model}.lock"):
            avoided = unfit | pool.lost()
            choices = dict.fromkeys(map(frozenset, (avoided | self._machines_of_model(), avoided)))
            selectors = (f"!in({','.join(nodes or ['none'])})" for nodes in choices)
            tries = (self._reserve(demand, each, _RESERVE_TIMEOUT_S) for each in selectors)
            group = next(filter(None, tries), None)
        return self._inspect(group, demand) if group else None

    def _machines_of_model(self) -> set[str]:
        return {
            group["bundles_to_node_id"][0]
            for group in placement_group_table().values()
            if group["state"] == "CREATED" and group["name"].startswith(self._prefix)
        }

    def _reserve(self, demand: Demand, nodes: str, timeout_s: float) -> Any:
        group = placement_group(
            [{demand.resource: demand.amount}],
            name=self._prefix + uuid.uuid4().hex,
            bundle_label_selector=[{_NODE: nodes}],
        )
        if group.wait(timeout_s):
            return group
        remove_placement_group(group)
        return None

    def _inspect(self, group: Any, demand: Demand) -> _Offer | None:
        """Only a task inside the group learns which devices it has."""
        node = placement_group_table(group)["bundles_to_node_id"][0]
        options: dict[str, Any] = {"resources": {demand.resource: demand.amount}}
        if demand.resource in (MEMORY, "GPU"):
            options = {"memory" if demand.resource == MEMORY else "num_gpus": demand.amount}
        inspect = ray.remote(self._request.requirements.inspector(self._request.devices_variable))
        inside = PlacementGroupSchedulingStrategy(group)
        asked = inspect.options(num_cpus=0, max_retries=0, scheduling_strategy=inside, **options)
        try:
            host_name, problem, ids = ray.get(asked.remote(), timeout=MACHINE_TIMEOUT_S)
        except ray.exceptions.RayError:
            self._request.pool.note_loss(node)
            remove_placement_group(group)
            return None
        device_ids = [] if demand.resource == MEMORY else ids.split(",")
        return _Offer(group, node, host_name, problem, device_ids)
