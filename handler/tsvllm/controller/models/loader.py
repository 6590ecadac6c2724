"""Decides, after each report, which models have workers, and which workers load or unload."""

import logging
import math
import os
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil

from tsvllm.controller.models.model import NOT_LOADED, Model, Replica
from tsvllm.controller.models.planner import Claim, MemoryPlanner, Use
from tsvllm.controller.settings import Settings
from tsvllm.engine.lifecycle.supervisor import MAX_REST_S, REST_S
from tsvllm.protocol import State

log = logging.getLogger("tsvllm")

_SHORTEST_TURN_S, _LONGEST_TURN_S = 5, 30
# A worker that answers requests with no engine stays this long, since more of them may follow.
_IDLE_BEFORE_ENDING_S = 1
_LONGEST_EXIT_S = 30
_STORE_VARIABLE = "VLLM_ENABLE_RESPONSES_API_STORE"


@dataclass
class _Exiting:
    """A worker that is gone, and whose engine may still hold memory."""

    claim: Claim
    group: int
    since: float


class Loader:
    """It only writes its decisions into the models. The table then takes them to the plugin."""

    def __init__(self, settings: Settings) -> None:
        self.planner = MemoryPlanner([], 0)
        self._settings = settings
        self._claims: dict[Replica, Claim] = {}
        self._exiting: list[_Exiting] = []

    def step(self, models: list[Model]) -> None:
        now = time.monotonic()
        for model in models:
            _note_failure(model, now)
            _note_demand(model, now)
        before = self._claims
        self._claims = {each: _claim(each, now) for model in models for each in model.replicas}
        self._note_exits(before, now)
        claims = [*self._claims.values(), *(each.claim for each in self._exiting)]
        # A model that has been loaded before has a known size, so others can be evicted for it
        # before its worker starts.
        claims += [_early_claim(model, now) for model in models if _waits_for_a_worker(model)]
        self.planner = MemoryPlanner(claims, self._settings.max_loaded)
        moves, abandoned = self.planner.plan(), set()
        for replica, claim in self._claims.items():
            model = replica.model
            must_go = claim in moves.evict or model.is_unloading
            if claim.use is Use.LOADING_FOR_NOBODY and must_go:
                log.info("%s stops loading, since no client is waiting", model.served_name)
                abandoned.add(model)
            elif claim.use is Use.SERVING and (must_go or _has_expired(replica)):
                log.info("%s finishes its requests, and frees its memory", model.served_name)
                _order(replica, load=False)
            elif not model.is_unloading and (claim in moves.load or _is_called_back(replica)):
                _order(replica, load=True)
            elif not replica.order:  # the plugin gives a worker requests only after its first order
                _order(replica, load=replica.state not in NOT_LOADED)
        for model in models:
            could_wait = (
                model.config.on_demand and model.state in NOT_LOADED and not model.is_unloading
            )
            wanted = _early_claim(model, now)
            model.why_it_cannot_fit = self.planner.why_never(wanted) if could_wait else ""
            model.has_workers = model not in abandoned and _needs_workers(model)

    def _note_exits(self, before: dict[Replica, Claim], now: float) -> None:
        for replica, claim in before.items():
            had_memory = replica.report.status and replica.state not in NOT_LOADED
            if had_memory and replica not in self._claims:
                leaving = Claim(claim.model, claim.shares, Use.LEAVING, is_remote=claim.is_remote)
                self._exiting.append(_Exiting(leaving, replica.report.pid, now))
        self._exiting = [
            each
            for each in self._exiting
            if now - each.since < _LONGEST_EXIT_S and _has_members(each.group)
        ]


def _has_members(group: int) -> bool:
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if os.getpgid(pid) == group and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                return True
    return False


def _order(replica: Replica, load: bool) -> None:
    if replica.report.status:
        if not replica.has_loaded:
            replica.first_adapters = dict(replica.model.adapter_changes)
        # Under `torchserve`, a worker may have had orders from a controller before this one.
        replica.order, replica.is_to_load = max(replica.order, replica.status.order) + 1, load


def _is_called_back(replica: Replica) -> bool:
    """Whether a draining replica should serve again, for a load command or an undone upgrade."""
    return bool(replica.model.loads_asked) and replica.state_once_obeyed is State.DRAINING


def _has_expired(replica: Replica) -> bool:
    model = replica.model
    is_idle = not (replica.report.open or model.waiting.total or model.loads_asked)
    return is_idle and model.config.on_demand and replica.status.idle_s > model.config.keep_alive_s


def _needs_workers(model: Model) -> bool:
    states = [replica.state_once_obeyed for replica in model.replicas if replica.report.status]
    if model.failure or model.is_unloading:
        return any(state not in NOT_LOADED for state in states)
    if model.is_pinned or model.keeps_workers or model.loads_asked:
        return True
    if (model.open or model.had_a_timeout) and not model.why_it_cannot_fit:
        return True
    # vLLM keeps stored Responses in the worker.
    holds_responses = model.has_served and os.environ.get(_STORE_VARIABLE, "0") != "0"
    is_in_use = holds_responses or model.idle_s < _IDLE_BEFORE_ENDING_S
    return any(is_in_use or state not in (State.UNLOADED, State.FAILED) for state in states)


def _note_failure(model: Model, now: float) -> None:
    """A model on demand that did not load loses its workers, and is refused for a while."""
    if model.failure and now > model.rests_until and not model.replicas:
        model.failure = ""
    failed = [each for each in model.replicas if each.state is State.FAILED]
    is_down = failed and all(each.state in NOT_LOADED for each in model.replicas)
    is_kept = model.is_pinned or model.keeps_workers or model.is_being_replaced
    if is_down and not (is_kept or model.failure):
        model.failure = model.last_fault = failed[0].cause or "its worker did not start"
        model.rests_until = now + min(REST_S * 2**model.failures_in_a_row, MAX_REST_S)
        model.failures_in_a_row += 1


def _note_demand(model: Model, now: float) -> None:
    # An interactive request pins a model again after `tsvllm unload`. A batch request does not,
    # since a pinned model would evict those that interactive requests are using.
    is_in_use = model.state is State.READY and model.is_in_interactive_use
    is_needed = model.waiting.interactive or model.had_a_timeout or is_in_use
    if model.has_served and is_needed and not model.config.on_demand:
        model.is_pinned = not model.is_unloading
    is_asked = model.is_checked and (model.waiting.total or model.had_a_timeout)
    is_wanted = is_asked or model.is_pinned or model.loads_asked
    if not is_wanted or model.is_unloading or model.failure:
        model.wanted_since = None
    elif model.wanted_since is None:
        model.wanted_since = now


def _waits_for_a_worker(model: Model) -> bool:
    has_process = any(replica.report.status for replica in model.replicas)
    is_known = model.last_status.shares and not model.is_pinned
    return bool(model.wanted_since is not None and is_known and not has_process)


def _early_claim(model: Model, now: float) -> Claim:
    waited_s = 0 if model.wanted_since is None else now - model.wanted_since
    for_batch = bool(model.open) and not (model.is_in_interactive_use or model.had_a_timeout)
    claim = Claim(model.name, model.last_status.shares, Use.WAITING, waited_s, for_batch=for_batch)
    claim.will_stay_loaded, claim.is_remote = model.is_pinned, bool(model.config.remote)
    return claim


def _claim(replica: Replica, now: float) -> Claim:
    model = replica.model
    if (use := _use(replica)) is not replica.use:
        if use is Use.SERVING:
            replica.load_s = now - replica.use_since
        replica.use, replica.use_since = use, now
    claim = _early_claim(model, now)
    claim.use, claim.shares = use, (replica.report.status or model.last_status).shares
    if use is not Use.WAITING:
        claim.age_s = now - replica.use_since
    # A model that is about to unload anyway is the first choice for an eviction.
    claim.idle_s = math.inf if model.is_unloading else min(model.idle_s, now - replica.use_since)
    # A model may serve for as long as it took to load before it is evicted, so that the device
    # spends at least half of its time serving.
    claim.turn_s = max(_SHORTEST_TURN_S, min(replica.load_s, _LONGEST_TURN_S))
    is_up = replica.report.status is not None
    claim.is_new = is_up and replica.state is State.UNLOADED and not replica.has_loaded
    return claim


def _use(replica: Replica) -> Use:
    model, state = replica.model, replica.state_once_obeyed
    if replica.report.status is None or state is State.FAILED:
        return Use.PINNED if model.is_pinned and model.has_served else Use.IDLE
    if state in NOT_LOADED:
        return Use.WAITING if _is_wanted(replica) else Use.IDLE
    if state is State.DRAINING:
        return Use.LEAVING
    if model.is_pinned:
        return Use.PINNED
    if state is State.READY:
        return Use.SERVING
    # Only a first load can be stopped, since that is done by ending the model's workers.
    is_first_load = not any(each.has_loaded for each in model.replicas)
    return (
        Use.LOADING_FOR_NOBODY if is_first_load and not model.is_in_interactive_use else Use.LOADING
    )


def _is_wanted(replica: Replica) -> bool:
    """Whether this replica is to load.

    Held requests need only one replica. The others load with it if they evict no other model.
    """
    model = replica.model
    # A request for a route that we do not know may turn out, in the worker, to need an engine.
    needs_this_one = replica.report.is_awaited or replica.status.waiting
    if model.is_checked and needs_this_one and not model.is_unloading:
        return True
    if model.wanted_since is None:
        return False
    if model.is_pinned or model.loads_asked:
        return True
    nearest_first = (State.READY, State.LOADING, State.REBUILDING, State.ASLEEP, State.UNLOADED)
    up = [each for each in model.replicas if each.report.status]
    able = [each for state in nearest_first for each in up if each.state_once_obeyed is state]
    return replica is able[0]
