"""Who may load and who is evicted: the plan, and the orders that carry it out."""

import random
from dataclasses import replace
from pathlib import Path

import pytest

from tsvllm.config import Config
from tsvllm.controller.models import loader as loader_module
from tsvllm.controller.models.catalog import Catalog
from tsvllm.controller.models.loader import Loader
from tsvllm.controller.models.messages import Load, ModelReport, Report, WorkerReport
from tsvllm.controller.models.model import Model
from tsvllm.controller.models.planner import IDLE_FOR_A_BATCH_S, IDLE_S, Claim, MemoryPlanner, Use
from tsvllm.controller.settings import Settings
from tsvllm.protocol import State, Status

TURN_S = 10


def claim(model, use, share, device="gpu0", **fields):
    return Claim(model, {device: share}, use, turn_s=TURN_S, **fields)


def serving(model, share, idle_s, **fields):
    return claim(model, Use.SERVING, share, idle_s=idle_s, **fields)


def wanting(model, share, age_s=1, **fields):
    return claim(model, Use.WAITING, share, age_s=age_s, **fields)


def plan(*claims, max_loaded=0):
    """The names of those that load, and of those that are evicted."""
    made = MemoryPlanner(claims, max_loaded).plan()
    return tuple(" ".join(sorted(c.model for c in some)) for some in (made.load, made.evict))


def test_what_fits_loads_and_disturbs_nobody():
    assert plan(serving("a", 0.4, 99), wanting("b", 0.3), wanting("c", 0.3)) == ("b c", "")


def test_only_the_least_recently_used_is_evicted():
    loaded = [serving("a", 0.3, 5), serving("b", 0.3, 50), serving("c", 0.3, 0)]
    elsewhere = serving("elsewhere", 0.9, 500, device="gpu1")
    assert plan(*loaded, elsewhere, wanting("d", 0.3)) == ("", "b")


def test_no_second_model_goes_while_the_first_is_leaving():
    assert plan(claim("a", Use.LEAVING, 0.5), serving("b", 0.5, 50), wanting("c", 0.5)) == ("", "")


@pytest.mark.parametrize(("age_s", "aside"), [(TURN_S - 1, ""), (TURN_S, "a")])
def test_a_busy_model_has_its_turn_and_no_more(age_s, aside):
    assert plan(serving("a", 0.9, IDLE_S / 2, age_s=age_s), wanting("b", 0.9)) == ("", aside)


def test_a_small_model_does_not_take_the_room_that_a_large_one_waits_for():
    waiting = [wanting("large", 0.9, 2), wanting("small", 0.2), wanting("far", 0.9, device="gpu1")]
    assert plan(serving("a", 0.5, 0), *waiting) == ("far", "")


def test_max_loaded_counts_models_and_not_replicas():
    claims = [serving("a", 0.1, 9), serving("a", 0.1, 8), wanting("b", 0.1)]
    assert (plan(*claims, max_loaded=2), plan(*claims, max_loaded=1)) == (("b", ""), ("", "a a"))


@pytest.mark.parametrize(
    ("is_new", "share", "loads"), [(True, 0.4, "a"), (True, 0.7, ""), (False, 0.4, "")]
)
def test_a_replica_that_died_comes_back_but_one_that_went_idle_does_not(is_new, share, loads):
    resting = [claim(name, Use.IDLE, share, is_new=is_new) for name in "ab"]
    assert plan(serving("a", 0.4, 0), *resting) == (loads, "")


def test_replicas_load_together_as_far_as_there_is_room():
    resting = [claim(name, Use.IDLE, share) for name, share in [("a", 0.4)] * 2 + [("b", 0.1)]]
    assert plan(wanting("a", 0.4), *resting) == ("a a", "")


def test_a_model_that_can_never_fit_is_told_why_and_blocks_nobody():
    claims = _, large, small = claim("p", Use.PINNED, 0.6), wanting("l", 0.6, 2), wanting("s", 0.3)
    assert plan(*claims) == ("s", "")
    assert "(p) hold the memory" in MemoryPlanner(claims, 0).why_never(large)
    assert not MemoryPlanner(claims, 0).why_never(small)
    assert "--max-loaded" in MemoryPlanner(claims, 1).why_never(small)


@pytest.mark.parametrize(("use", "aside"), [(Use.LOADING, ""), (Use.LOADING_FOR_NOBODY, "a")])
def test_a_load_gives_way_only_if_nobody_waits_for_it(use, aside):
    assert plan(claim("a", use, 0.9), wanting("b", 0.9)) == ("", aside)


def test_a_model_that_is_added_for_good_goes_first():
    assert plan(wanting("a", 0.9, 99), wanting("added", 0.9, will_stay_loaded=True)) == (
        "added",
        "",
    )


@pytest.mark.parametrize(("idle_s", "aside"), [(10, ""), (IDLE_FOR_A_BATCH_S, "a")])
def test_a_batch_takes_no_room_from_a_model_that_people_use(idle_s, aside):
    assert plan(serving("a", 0.9, idle_s, age_s=999), wanting("b", 0.9, for_batch=True))[1] == aside


class Server:
    """The real loader and catalog, with a pretended plugin and workers that obey when we say."""

    def __init__(self, monkeypatch, shares, max_loaded):
        self.now, self.table, self.tables = 0, {}, 0
        monkeypatch.setattr(loader_module, "time", self)
        self.statuses = {n: Status(State.UNLOADED, shares={"gpu0": s}) for n, s in shares.items()}
        self.requests = {name: Load() for name in shares}
        self.has_process = dict.fromkeys(shares, True)
        self.catalog = Catalog(self)
        for name in shares:
            config = Config({"model": name}, on_demand=True)
            self.catalog.add(Model(name, "1", config, is_checked=True))
        self.loader = Loader(Settings(Path(), Path(), max_loaded=max_loaded))

    def monotonic(self):
        return self.now

    def send(self, call):
        self.table = {listing.name: listing for listing in call.table.models}
        self.tables += 1

    def report(self):
        self.now += 1
        self.catalog.take(Report(models=list(map(self._report_of, self.statuses))))
        self.loader.step(list(self.catalog))
        self.catalog.publish()

    def _report_of(self, name):
        status, requests = replace(self.statuses[name]), self.requests[name]
        workers = [WorkerReport(name, 0, id=name, status=status)] * self.has_process[name]
        waiting = Load() if status.state is State.READY else requests
        idle_s = 0 if requests.interactive else 99
        return ModelReport(name, "1", "", True, workers, requests, waiting, idle_s=idle_s)

    def advance(self, name):
        status, order = self.statuses[name], self.table[name].orders[name]
        if order.number > status.order:
            status.order = order.number
            if order.load != (status.state is not State.UNLOADED):
                status.state = State.LOADING if order.load else State.DRAINING
        else:
            after = {State.LOADING: State.READY, State.DRAINING: State.UNLOADED}
            status.state = after.get(status.state, status.state)

    def is_to_load(self, name):
        return self.table[name].orders[name].load


@pytest.mark.parametrize("seed", range(15))
def test_busy_models_never_overfill_a_device_and_none_starves(seed, monkeypatch):
    rng = random.Random(seed)
    shares, max_loaded = {name: rng.uniform(0.1, 0.9) for name in "abcde"}, rng.randint(1, 4)
    server = Server(monkeypatch, shares, max_loaded)
    server.requests = {name: Load(interactive=1) for name in shares}
    served_at = dict.fromkeys(shares, 0)
    for now in range(600):
        server.report()
        for name, status in server.statuses.items():
            if rng.random() < 0.4:
                server.advance(name)
            served_at[name] = now if status.state is State.READY else served_at[name]
        loaded = [each for each in server.statuses.values() if each.state is not State.UNLOADED]
        assert len(loaded) <= max_loaded
        assert sum(each.shares["gpu0"] for each in loaded) <= 1
        assert now - min(served_at.values()) < 200


@pytest.mark.parametrize("has_process", [True, False])
def test_a_swap_takes_two_reports_and_two_tables(monkeypatch, has_process):
    server = Server(monkeypatch, {"a": 0.9, "b": 0.9}, 0)
    server.statuses["a"].state = State.READY
    server.report()
    server.advance("a")
    server.has_process["b"] = has_process
    server.report()
    server.requests["b"], before = Load(interactive=1), server.tables
    server.report()
    assert not server.is_to_load("a") and server.table["b"].has_workers
    server.advance("a")
    server.advance("a")
    server.has_process["b"] = True
    server.report()
    assert server.is_to_load("b") and server.tables == before + 2


def test_a_load_for_a_batch_stops_for_a_person_and_not_for_another_batch(monkeypatch):
    server = Server(monkeypatch, dict.fromkeys("ab", 0.1), max_loaded=1)
    server.requests["a"] = Load(batch=400)
    server.report()
    server.advance("a")
    for demand, goes_on in [(Load(batch=1), True), (Load(interactive=1), False)]:
        server.requests["b"] = demand
        server.report()
        assert server.table["a"].has_workers == goes_on


def test_a_model_that_only_a_batch_uses_is_evicted_for_a_person_at_once(monkeypatch):
    server = Server(monkeypatch, dict.fromkeys("ab", 0.1), max_loaded=1)
    server.statuses["a"].state, server.requests["a"] = State.READY, Load(batch=400)
    server.report()
    server.requests["b"] = Load(interactive=1)
    server.report()
    assert not server.is_to_load("a")


@pytest.mark.parametrize(
    ("demand", "evicts"), [(Load(batch=1), False), (Load(interactive=1), True)]
)
def test_only_a_person_brings_an_unloaded_model_back_for_good(monkeypatch, demand, evicts):
    server = Server(monkeypatch, dict.fromkeys("ab", 0.1), max_loaded=1)
    server.statuses["a"].state, server.requests["a"] = State.READY, Load(interactive=1)
    unloaded = server.catalog.find("b")
    unloaded.config, unloaded.has_served = Config({"model": "b"}), True
    server.requests["b"] = demand
    for _ in range(40):
        server.report()
    assert (unloaded.is_pinned, not server.is_to_load("a")) == (evicts, evicts)
