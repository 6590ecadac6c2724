"""Carries out the plan for room: orders workers to load and to step aside, and ends idle ones."""

import logging
import os
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil

from tsvllm.controller.catalog import Catalog
from tsvllm.controller.model import AWAY, Model, Replica
from tsvllm.controller.plugin import Plugin
from tsvllm.controller.room import Claim, Room, Use
from tsvllm.controller.settings import Settings
from tsvllm.engine.lifecycle.host_cache import Sharers
from tsvllm.engine.lifecycle.supervisor import MAX_REST_S, REST_S
from tsvllm.protocol import Control, Header, State

log = logging.getLogger("tsvllm")

_SHORTEST_TURN_S, _LONGEST_TURN_S = 5, 30
# A worker that a request has just started may not have that request yet.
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
    def __init__(self, catalog: Catalog, plugin: Plugin, settings: Settings) -> None:
        self.room = Room([], 0)
        self._catalog = catalog
        self._plugin = plugin
        self._settings = settings
        self._claims: dict[Replica, Claim] = {}
        self._exiting: list[_Exiting] = []

    def step(self) -> None:
        """Call this after each report."""
        now = time.monotonic()
        models = {replica: model for model in self._catalog for replica in model.replicas}
        for model in self._catalog:
            self._note_demand(model, now)
            _note_failure(model, now)
        self._note_exits(models, now)
        self._claims = {replica: _claim(model, replica, now) for replica, model in models.items()}
        claims = [*self._claims.values(), *(each.claim for each in self._exiting)]
        self.room = Room(claims, self._settings.max_loaded)
        plan = self.room.plan()
        for replica, claim in self._claims.items():
            model = models[replica]
            if claim in plan.load and replica.is_set_up and not model.is_unloading:
                self._order(model, replica, Control.LOAD)
            elif claim.use is Use.UNWANTED and (claim in plan.step_aside or model.is_unloading):
                log.info("%s stops loading, since nobody waits for it", model.served_name)
                self._plugin.send("stop_workers", **model.address)
            elif claim.use is Use.SERVING and (claim in plan.step_aside or model.is_unloading):
                log.info("%s steps aside", model.served_name)
                self._order(model, replica, Control.STEP_ASIDE)
        for model in self._catalog:
            self._manage_workers(model)

    def greet(self, model: Model, replica: Replica) -> None:
        """The plugin gives a worker requests after its first order. This one changes nothing."""
        is_away = replica.state in AWAY
        self._order(model, replica, Control.STEP_ASIDE if is_away else Control.LOAD)

    def _order(self, model: Model, replica: Replica, kind: str) -> None:
        replica.order, replica.order_kind = max(replica.order, replica.status.order) + 1, kind
        headers = {Header.CONTROL: kind, Header.ORDER: str(replica.order)}
        sharers = [Sharers.of(each.config, each.weight_bytes) for each in self._catalog]
        headers[Header.SHARERS] = str([sum(figure) for figure in zip(*sharers, strict=True)])
        self._plugin.send("tell", **model.address_of(replica), headers=headers)

    def _note_demand(self, model: Model, now: float) -> None:
        if model.open > model.spare_lines:
            model.used_at = now
        elif model.replicas and not model.spare_lines and model.state is State.READY:
            model.used_at = now - min(replica.report.idle_s for replica in model.replicas)
        # A request brings back for good a model that `tsvllm unload` took away.
        if model.has_served and model.open and not (model.config.on_demand or model.is_unloading):
            model.is_pinned = True

    def _note_exits(self, present: dict[Replica, Model], now: float) -> None:
        for replica, claim in self._claims.items():
            if replica not in present and replica.state not in (State.UNLOADED, State.FAILED):
                shares = claim.shares if replica.state is not State.ASLEEP else {}
                leaving = Claim(claim.model, shares, Use.LEAVING)
                if replica.report.status and shares:
                    self._exiting.append(_Exiting(leaving, replica.report.pid, now))
        self._exiting = [
            each
            for each in self._exiting
            if now - each.since < _LONGEST_EXIT_S and _has_members(each.group)
        ]

    def _manage_workers(self, model: Model) -> None:
        if model.report is None:
            return
        wanted = Claim(model.name, model.last_status.shares, Use.WANTING)
        is_out = not model.is_pinned and model.config.on_demand and model.state in AWAY
        model.no_room = self.room.why_never(wanted) if is_out else ""
        needs_workers = model.is_pinned or model.keeps_workers or model.loads_asked
        if needs_workers and not model.replicas:
            self._plugin.send("start_workers", **model.address)
        elif model.replicas and (
            model.failure or not (needs_workers or _has_use_for_workers(model))
        ):
            self._plugin.send("stop_workers", **model.address)


def _has_members(group: int) -> bool:
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if os.getpgid(pid) == group and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                return True
    return False


def _has_use_for_workers(model: Model) -> bool:
    # vLLM keeps stored Responses in the worker.
    holds_responses = model.has_served and os.environ.get(_STORE_VARIABLE, "0") != "0"
    ends = (State.UNLOADED, State.FAILED, *([State.ASLEEP] if model.is_unloading else []))
    if any(each.state not in ends or each.owes_order for each in model.replicas):
        return True
    return not model.is_unloading and any(
        holds_responses
        or (each.status.wants_room and not model.no_room)
        or (each.report.status and each.report.idle_s < _IDLE_BEFORE_ENDING_S)
        for each in model.replicas
    )


def _note_failure(model: Model, now: float) -> None:
    """A model on demand that did not load loses its workers, and is refused for a while."""
    if model.failure and now > model.rests_until and not model.replicas:
        model.failure = ""
    failed = [each for each in model.replicas if each.state is State.FAILED]
    is_down = failed and all(each.state in AWAY for each in model.replicas)
    if is_down and not (model.is_pinned or model.keeps_workers or model.failure):
        model.failure = model.last_fault = failed[0].cause or "its worker did not start"
        model.rests_until = now + min(REST_S * 2**model.failures_in_a_row, MAX_REST_S)
        model.failures_in_a_row += 1
    elif model.state is State.READY:
        model.has_served, model.failures_in_a_row = True, 0


def _claim(model: Model, replica: Replica, now: float) -> Claim:
    replica.has_loaded |= replica.state is State.READY
    if (use := _use(model, replica)) is not replica.use:
        if use is Use.SERVING:
            replica.load_s = now - replica.use_since
        replica.use, replica.use_since = use, now
    return Claim(
        model.name,
        (replica.report.status or model.last_status).shares,
        use,
        age_s=now - replica.use_since,
        idle_s=min(now - model.used_at, now - replica.use_since),
        # A turn as long as the load keeps a device at work for at least half of the time.
        turn_s=max(_SHORTEST_TURN_S, min(replica.load_s, _LONGEST_TURN_S)),
        will_pin=model.is_pinned,
        for_batch=0 < model.open <= model.spare_lines and not model.loads_asked,
        is_new=replica.is_set_up and replica.state is State.UNLOADED and not replica.has_loaded,
    )


def _use(model: Model, replica: Replica) -> Use:
    state = replica.state
    if replica.owes_order:
        state = State.LOADING if replica.order_kind == Control.LOAD else State.DRAINING
    if replica.report.status is None or state is State.FAILED:
        return Use.PINNED if model.is_pinned and model.has_served else Use.RESTING
    if state in AWAY:
        is_asked = replica.status.wants_room and model.is_checked
        is_wanted = model.is_pinned or model.loads_asked or is_asked
        return Use.WANTING if is_wanted and not model.is_unloading else Use.RESTING
    if state is State.DRAINING:
        return Use.LEAVING
    if model.is_pinned:
        return Use.PINNED
    if state is State.READY:
        return Use.SERVING
    is_first_load = not any(each.has_loaded for each in model.replicas)
    return Use.UNWANTED if is_first_load and not (model.open or model.loads_asked) else Use.ARRIVING
