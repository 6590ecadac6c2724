"""Who may load and who steps aside: the plan, and the orders that carry it out."""

import random
from pathlib import Path

import pytest

from tsvllm.config import Config
from tsvllm.controller import loader as loader_module
from tsvllm.controller.catalog import Catalog
from tsvllm.controller.loader import Loader
from tsvllm.controller.model import Model
from tsvllm.controller.plugin import ModelReport, Report, WorkerReport
from tsvllm.controller.room import IDLE_FOR_A_BATCH_S, IDLE_S, Claim, Room, Use
from tsvllm.controller.settings import Settings
from tsvllm.protocol import Control, Header, State, Status

TURN_S = 10


def claim(model, use, share, device="gpu0", **fields):
    return Claim(model, {device: share}, use, turn_s=TURN_S, **fields)


def serving(model, share, idle_s, **fields):
    return claim(model, Use.SERVING, share, idle_s=idle_s, **fields)


def wanting(model, share, age_s=1, **fields):
    return claim(model, Use.WANTING, share, age_s=age_s, **fields)


def plan(*claims, max_loaded=0):
    """The names of those that load, and of those that step aside."""
    made = Room(claims, max_loaded).plan()
    return tuple(" ".join(sorted(c.model for c in some)) for some in (made.load, made.step_aside))


def test_what_fits_loads_and_disturbs_nobody():
    assert plan(serving("a", 0.4, 99), wanting("b", 0.3), wanting("c", 0.3)) == ("b c", "")


def test_only_the_least_recently_used_steps_aside():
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
    resting = [claim(name, Use.RESTING, share, is_new=is_new) for name in "ab"]
    assert plan(serving("a", 0.4, 0), *resting) == (loads, "")


def test_replicas_load_together_as_far_as_there_is_room():
    resting = [claim(name, Use.RESTING, share) for name, share in [("a", 0.4)] * 2 + [("b", 0.1)]]
    assert plan(wanting("a", 0.4), *resting) == ("a a", "")


def test_a_model_that_can_never_fit_is_told_why_and_blocks_nobody():
    claims = _, large, small = claim("p", Use.PINNED, 0.6), wanting("l", 0.6, 2), wanting("s", 0.3)
    assert plan(*claims) == ("s", "")
    assert "(p) hold the memory" in Room(claims, 0).why_never(large)
    assert not Room(claims, 0).why_never(small)
    assert "--max-loaded" in Room(claims, 1).why_never(small)


@pytest.mark.parametrize(("use", "aside"), [(Use.ARRIVING, ""), (Use.UNWANTED, "a")])
def test_a_load_gives_way_only_if_nobody_waits_for_it(use, aside):
    assert plan(claim("a", use, 0.9), wanting("b", 0.9)) == ("", aside)


def test_a_model_that_is_added_for_good_goes_first():
    assert plan(wanting("a", 0.9, 99), wanting("added", 0.9, will_pin=True)) == ("added", "")


@pytest.mark.parametrize(("idle_s", "aside"), [(10, ""), (IDLE_FOR_A_BATCH_S, "a")])
def test_a_batch_takes_no_room_from_a_model_that_people_use(idle_s, aside):
    assert plan(serving("a", 0.9, idle_s, age_s=999), wanting("b", 0.9, for_batch=True))[1] == aside


class SlowWorkers:
    """In the plugin's place. They always have requests, and obey after any delay."""

    def __init__(self, shares):
        self.statuses = {
            name: Status(State.UNLOADED, wants_room=True, shares={"gpu0": share})
            for name, share in shares.items()
        }
        self.orders = {}

    def send(self, action, name, headers=None, **_):
        if action == "tell":
            assert name not in self.orders, "a second order before the first was obeyed"
            self.orders[name] = headers

    def advance(self, name):
        status = self.statuses[name]
        if order := self.orders.pop(name, None):
            loads = order[Header.CONTROL] == Control.LOAD
            status.state = State.LOADING if loads else State.DRAINING
            status.order = int(order[Header.ORDER])
        else:
            after = {State.LOADING: State.READY, State.DRAINING: State.UNLOADED}
            status.state = after.get(status.state, status.state)

    def report(self):
        def model(name, status):
            said = Status(**vars(status))
            worker = WorkerReport(name, said.state, 1, "", [], name, 1, 0, said)
            return ModelReport(name, "1", "", True, 1, 0, [worker])

        return Report(models=[model(*each) for each in self.statuses.items()])


@pytest.mark.parametrize("seed", range(15))
def test_busy_models_never_overfill_a_device_and_none_starves(seed, monkeypatch):
    rng = random.Random(seed)
    workers = SlowWorkers({name: rng.uniform(0.1, 0.9) for name in "abcde"})
    catalog, max_loaded = Catalog(workers), rng.randint(1, 4)
    for name in workers.statuses:
        catalog.add(Model(name, "1", Config({"model": name}, on_demand=True), is_checked=True))
    loader = Loader(catalog, workers, Settings(Path(), Path(), max_loaded=max_loaded))
    served_at = dict.fromkeys(workers.statuses, 0)
    clock = type("Clock", (), {"monotonic": staticmethod(lambda: now)})
    monkeypatch.setattr(loader_module, "time", clock)
    for now in range(600):
        catalog.take(workers.report())
        for model in catalog:
            model.replicas[0].is_set_up = True
        loader.step()
        for name, status in workers.statuses.items():
            if rng.random() < 0.4:
                workers.advance(name)
            served_at[name] = now if status.state is State.READY else served_at[name]
        loaded = [each for each in workers.statuses.values() if each.state is not State.UNLOADED]
        assert len(loaded) <= max_loaded
        assert sum(each.shares["gpu0"] for each in loaded) <= 1
        assert now - min(served_at.values()) < 200
