"""The supervisor, its gate and its standby, over engines that are only pretended."""

import asyncio
import functools

import pytest

from tsvllm.config import Config, Limits
from tsvllm.engine.lifecycle import standby, supervisor
from tsvllm.engine.lifecycle.process import EngineLost
from tsvllm.engine.lifecycle.states import MOVES, IllegalMove, Lifecycle
from tsvllm.errors import RequestError, TsvllmError
from tsvllm.protocol import State
from tsvllm.system.device_queue import DeviceQueue


class Engine:
    def __init__(self):
        self.problem, self.stopped, self.asleep = None, False, False

    def fault(self, stall_s):
        return self.problem

    async def last_exception(self):
        return ""

    async def stop(self):
        self.stopped = True


class Machine:
    """Makes engines, puts them to sleep and keeps requests."""

    def __init__(self, sleeps=False, room=True):
        self.sleeps, self.room = sleeps, room
        self.made, self.failures, self.failed_with = [], [], []
        self.open, self.attached = 0, None
        self.may_start = asyncio.Event()
        self.may_start.set()

    async def start(self):
        await self.may_start.wait()
        if self.failures:
            raise self.failures.pop(0)
        self.made.append(Engine())
        return self.made[-1]

    async def sleep(self, engine):
        engine.asleep = self.sleeps
        return self.sleeps

    async def wake(self, engine):
        engine.asleep = False
        return not engine.problem

    def is_possible(self):
        return self.sleeps

    async def has_memory_for_another(self):
        return self.room

    async def attach(self, engine):
        self.attached = engine

    def detach(self):
        self.attached = None

    async def engine_died(self):
        self.detach()

    async def fail_all(self, error):
        self.failed_with += [error] * self.open
        self.open = 0


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    for name, value in {"POLL_S": 0.001, "MAX_BACKOFF_S": 0, "REST_S": 0.05}.items():
        monkeypatch.setattr(supervisor, name, value)


def on_a_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), 60))

    return run


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


async def supervise(machine, limits=None, **settings):
    config = Config({"model": "m"}, limits=Limits(**limits or {}), **settings)
    made = supervisor.Supervisor(config, machine, machine, machine)
    made.seen = []
    made.lifecycle.listeners.append(lambda: made.seen.append(made.state.value))
    if not config.on_demand:
        await made.load()
    made.task = asyncio.ensure_future(made.run())
    return made


def reachable(start, avoiding=()):
    found, new = set(), {start}
    while new := {end for each in new for end in MOVES[each]} - found - set(avoiding):
        found |= new
    return found


@pytest.mark.parametrize("state", State)
def test_a_replica_can_come_to_serve_and_to_be_unloaded_from_any_state(state):
    assert {State.READY, State.UNLOADED} <= reachable(state)


def test_an_illegal_move_changes_nothing_and_tells_nobody():
    lifecycle, told = Lifecycle(), []
    lifecycle.listeners.append(lambda: told.append(lifecycle.state))
    with pytest.raises(IllegalMove, match="unloaded cannot become ready"):
        lifecycle.move(State.READY)
    lifecycle.move(State.LOADING)
    assert told == [State.LOADING]


@on_a_loop
async def test_requests_wait_through_a_rebuild_unless_they_leave_or_run_out_of_time():
    machine = Machine()
    replica = await supervise(machine)
    machine.may_start.clear()
    machine.made[0].problem = "killed"
    await until(lambda: machine.made[0].stopped)
    stays, leaves = (asyncio.ensure_future(replica.gate.enter(60)) for _ in "ab")
    with pytest.raises(RequestError, match="is being rebuilt"):
        await replica.gate.enter(0)
    leaves.cancel()
    machine.may_start.set()
    await stays
    assert (replica.gate.running, replica.gate.waiting) == (1, 0)
    assert replica.seen == ["loading", "ready", "rebuilding", "ready"]
    assert machine.attached is machine.made[1]


@pytest.mark.parametrize(("hold_s", "failed"), [(0, 2), (60, 0)])
@on_a_loop
async def test_open_requests_wait_no_longer_than_hold_s(hold_s, failed):
    machine = Machine()
    replica = await supervise(machine, {"hold_s": hold_s})
    machine.open, machine.made[0].problem = 2, "killed"
    await until(lambda: replica.seen[-2:] == ["rebuilding", "ready"])
    assert [error.status for error in machine.failed_with] == [503] * failed


@on_a_loop
async def test_a_replica_that_gave_up_tells_the_cause_and_is_tried_again():
    machine = Machine()
    replica = await supervise(machine, {"engine_retries": 2})
    machine.failures = [TsvllmError("no memory")] * 3
    machine.open, machine.made[0].problem = 1, "killed"
    await until(lambda: len(replica.seen) == 8)
    assert replica.seen[2:] == ["rebuilding", "failed"] * 2 + ["rebuilding", "ready"]
    assert "gave up: no memory" in str(machine.failed_with[0])


@pytest.mark.parametrize(
    ("sleeps", "away", "engines"), [(True, "asleep", 1), (False, "unloaded", 2)]
)
@on_a_loop
async def test_an_eviction_lets_open_requests_finish_and_only_an_order_loads(sleeps, away, engines):
    machine = Machine(sleeps)
    replica = await supervise(machine, on_demand=True)
    replica.has_plugin = True
    first = asyncio.ensure_future(replica.gate.enter(60))
    await asyncio.sleep(0.02)
    assert not machine.made
    replica.obey(1, load=True)
    await first
    replica.admitted = ["a request that is still in a hook"]
    replica.obey(2, load=False)
    await until(lambda: replica.state is State.DRAINING)
    replica.gate.leave()
    await asyncio.sleep(0.02)
    await replica.gate.enter(0)
    replica.admitted.clear()
    await asyncio.sleep(0.02)
    assert machine.attached
    replica.gate.leave()
    await until(lambda: replica.state.value == away)
    second = asyncio.ensure_future(replica.gate.enter(60))
    await asyncio.sleep(0.02)
    assert not second.done()
    replica.obey(3, load=True)
    await second
    assert replica.seen == ["loading", "ready", "draining", away, "loading", "ready"]
    assert len(machine.made) == engines


@on_a_loop
async def test_with_no_plugin_an_idle_model_sleeps_and_a_dead_sleeper_is_unloaded():
    machine = Machine(sleeps=True)
    replica = await supervise(machine, on_demand=True, keep_alive_s=0.01)
    await replica.gate.enter(60)
    await asyncio.sleep(0.05)
    assert replica.state is State.READY
    replica.gate.leave()
    await until(lambda: replica.state is State.ASLEEP)
    machine.made[0].problem = "killed"
    await until(lambda: replica.state is State.UNLOADED)
    assert machine.made[0].stopped


@on_a_loop
async def test_a_killed_load_is_tried_again_and_a_failed_one_is_not():
    machine = Machine()
    replica = await supervise(machine, on_demand=True)
    machine.failures = [EngineLost("killed"), TsvllmError("bad weights"), TsvllmError("unused")]
    for _ in range(3):
        with pytest.raises(RequestError, match="bad weights"):
            await replica.gate.enter(60)
    assert len(machine.failures) == 1
    await until(lambda: replica.state is State.UNLOADED)


@on_a_loop
async def test_a_death_during_an_eviction_does_not_call_it_off():
    machine = Machine()
    replica = await supervise(machine, on_demand=True)
    await replica.gate.enter(60)
    replica.obey(1, load=False)
    await until(lambda: replica.state is State.DRAINING)
    machine.made[0].problem = "killed"
    await until(lambda: machine.attached is not None and len(machine.made) == 2)
    replica.gate.leave()
    await until(lambda: replica.state is State.UNLOADED)
    assert replica.seen[2:] == ["draining", "rebuilding", "draining", "unloaded"]


@on_a_loop
async def test_an_order_to_load_calls_an_eviction_off():
    machine = Machine()
    replica = await supervise(machine)
    await replica.gate.enter(0)
    replica.obey(1, load=False)
    await until(lambda: replica.state is State.DRAINING)
    replica.obey(2, load=True)
    await until(lambda: replica.last_obeyed == 2)
    replica.gate.leave()
    await asyncio.sleep(0.02)
    assert (replica.seen[1:], len(machine.made)) == (["ready", "draining", "ready"], 1)


@on_a_loop
async def test_a_standby_that_fits_only_asleep_is_made_first_and_not_replaced():
    machine = Machine(sleeps=True, room=False)
    replica = await supervise(machine, standby=True)
    sleeper, serving = machine.made
    assert (sleeper.asleep, machine.attached, replica.standby.status) == (True, serving, "ready")
    serving.problem = "killed"
    await until(lambda: replica.standby.status == standby.NO_MEMORY)
    assert (sleeper.asleep, machine.attached, len(machine.made)) == (False, sleeper, 2)
    sleeper.problem = "killed"
    await until(lambda: len(machine.made) == 3 and replica.state is State.READY)


@on_a_loop
async def test_a_standby_that_dies_is_replaced_beside_the_engine_that_serves():
    machine = Machine()
    replica = await supervise(machine, standby=True)
    await until(lambda: replica.standby.status == "ready")
    machine.made[1].problem = "killed"
    await until(lambda: len(machine.made) == 3)
    assert (machine.attached, replica.seen) == (machine.made[0], ["loading", "ready"])


@on_a_loop
async def test_turns_are_taken_by_device(tmp_path):
    async def visit(*devices):
        async with DeviceQueue(tmp_path).lock(devices):
            pass

    async with DeviceQueue(tmp_path).lock(["gpu0"]):
        shares = asyncio.ensure_future(visit("gpu1", "gpu0"))
        await visit("gpu1")
        await asyncio.sleep(0.05)
        assert not shares.done()
    await shares
