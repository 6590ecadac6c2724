"""Forks, devices, sleep and KV connectors, where no real engine is needed or could be had."""

import asyncio
import os
import signal
import subprocess
import sys
from argparse import Namespace
from functools import partial
from types import SimpleNamespace

import pytest

from servers import PATIENCE_S, environment
from tsvllm.config import Config
from tsvllm.engine.features import Features
from tsvllm.engine.hosts.local import device_ids
from tsvllm.engine.hosts.pool import Demand, Pool
from tsvllm.engine.lifecycle import connector, sleep
from tsvllm.system.device_queue import DeviceQueue
from tsvllm.worker.process.fork_server import ForkServer

GIB = 1024**3


def run_python(code, **variables):
    command = [sys.executable, "-c", code]
    options = {"capture_output": True, "text": True, "timeout": PATIENCE_S}
    return subprocess.run(command, env=environment(variables), check=False, **options)


def test_a_fork_gives_its_result_exception_or_death_and_dies_with_its_asker():
    result = run_python("""
import os, pickle, signal
from functools import partial
from tsvllm.system import forks
server = forks.fork_a_server()
for call in (partial(pow, 2, 5), partial(int, "x"), partial(signal.raise_signal, 9)):
    try:
        print(forks.call(server, pickle.dumps(call)))
    except Exception as error:
        print(repr(error))
fork = forks.Fork(server, "select:select", [], [])
os.kill(fork.pid, signal.SIGSTOP)
print(fork.exit_code(0), flush=True)
os.kill(os.getpid(), signal.SIGKILL)
""")
    # The frozen fork holds our pipes, so the command returns only once that is dead too.
    assert result.returncode == -signal.SIGKILL
    assert result.stdout.splitlines() == [
        "32",
        "ValueError(\"invalid literal for int() with base 10: 'x'\")",
        "ChildProcessError('the process ended with code -9')",
        "None",
    ]


def test_where_vllm_does_not_import_a_worker_and_a_call_are_spawned(tmp_path):
    (tmp_path / "vllm.py").write_text("raise RuntimeError('a broken build')")
    (tmp_path / "tsvllm-package.json").touch()
    env = environment({"PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"})
    forks = ForkServer(tmp_path, env, tmp_path / "log")
    try:
        command = [forks.write_stand_in(), "-c", "print('spawned')", "--async"]
        said = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
        assert forks.call(partial(pow, 2, 5)) == 32
    finally:
        forks.stop()
    assert said[0].startswith("tsvllm WARNING the worker is spawned and not forked")
    assert said[0].endswith("the import failed: a broken build")
    assert said[1:] == ["spawned"]


@pytest.mark.imports_vllm
def test_what_makes_a_fork_unsafe_is_noticed():
    result = run_python("""
import os, threading
from tsvllm.engine.lifecycle import preload
preload.import_vllm()
os.environ.update(CUDA_VISIBLE_DEVICES="3", A_HOOKS_OWN="1")
print("=", preload.changed_variables(), repr(preload.why_not_share()))
os.environ["HF_HOME"] = "/elsewhere"
threading.Thread(target=threading.Event().wait, name="mine", daemon=True).start()
print("=", preload.changed_variables(), preload.why_not_fork())
""")
    said = [line for line in result.stdout.splitlines() if line.startswith("=")]
    assert said == ["= [] ''", "= ['HF_HOME'] the thread mine is running"], result.stderr


@pytest.mark.parametrize(
    ("options", "visible", "ids"),
    [
        ({"device_ids": "2,3", "tensor_parallel_size": 2}, "", ["2", "3"]),
        ({"device_ids": [1]}, "4, 6", ["6"]),
        ({"device_ids": 0}, "4,6", ["4"]),
        ({"device_ids": ["GPU-ab"]}, "4,6", ["GPU-ab"]),
        ({"data_parallel_size": 2}, "4,6,7", ["4", "6"]),
        ({}, "", ["0"]),
    ],
)
def test_the_devices_that_are_locked_and_measured_are_the_engines(options, visible, ids):
    assert device_ids(Config({"model": "m", **options}), visible) == ids


class SleepyEngine:
    """Each of its ranks has 10 GiB of weights."""

    def __init__(self, free_bytes=100 * GIB, wakes=True):
        self.client, self.has_slept, self.calls, self._wakes = self, False, [], wakes
        self.placement = SimpleNamespace(devices=["gpu0"], free_ram_bytes=lambda: free_bytes)

    async def unless_lost(self, work, timeout_s):
        return await work

    async def collective_rpc_async(self, name):
        return [10 * GIB]

    async def sleep_async(self, level, **options):
        self.calls.append(options)

    async def wake_up_async(self):
        if not self._wakes:
            raise RuntimeError("out of memory")


def first_sleep(engine, folder, monkeypatch, **options):
    monkeypatch.setattr(sleep, "_can_keep_connector", lambda: True)
    features = Features()
    features.turn_on("sleep")
    config, args = Config({"model": "m", **options}), Namespace(enable_sleep_mode=True)
    sleeper = sleep.Sleep(config, args, features, DeviceQueue(folder))
    return asyncio.run(sleeper.first_sleep(engine)), features.verdicts["sleep"]


def test_a_sleep_keeps_the_connectors_store_and_counts_every_rank(tmp_path, monkeypatch):
    one, four = SleepyEngine(40 * GIB), SleepyEngine(40 * GIB)
    assert first_sleep(one, tmp_path, monkeypatch) == (True, True)
    assert first_sleep(four, tmp_path, monkeypatch, data_parallel_size=4) == (True, True)
    assert (one.calls, four.calls) == ([{"reset_connector": False}], [])


def test_a_failed_trial_turns_sleep_off(tmp_path, monkeypatch):
    outcome = first_sleep(SleepyEngine(wakes=False), tmp_path, monkeypatch)
    assert outcome == (False, "a trial sleep failed: RuntimeError: out of memory")


@pytest.mark.imports_vllm
@pytest.mark.parametrize(
    ("name", "can_keep", "reason"),
    [
        (None, False, None),
        ("ExampleConnector", False, "would empty the KV connector's store"),
        ("ExampleConnector", True, "ExampleConnector does not support sleep mode"),
    ],
)
def test_sleep_mode_is_not_turned_on_for_a_connector(monkeypatch, name, can_keep, reason):
    from vllm import platforms
    from vllm.config import KVTransferConfig
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    transfer = name and KVTransferConfig(kv_connector=name, kv_role="kv_both")
    if transfer:
        kind = KVConnectorFactory.get_connector_class(transfer)
        monkeypatch.setattr(kind, "supports_sleep_mode", lambda settings: False, raising=False)
    monkeypatch.setattr(platforms.current_platform, "is_cpu", lambda: False)
    monkeypatch.setattr(platforms.current_platform, "is_sleep_mode_available", lambda: True)
    monkeypatch.setattr(sleep, "_can_keep_connector", lambda: can_keep)
    args, features = Namespace(kv_transfer_config=transfer, enable_sleep_mode=False), Features()
    sleep.choose_sleep_mode(Config({"model": "m"}, on_demand=True), args, features)
    assert args.enable_sleep_mode is (reason is None)
    assert reason in features.off["sleep"] if reason else not features.off


def test_each_engine_has_an_id_of_its_own_and_leaves_no_file(tmp_path, monkeypatch):
    config = Config({"model": "m", "kv_transfer_config": {"engine_id": "mine"}})
    args = Namespace(kv_transfer_config=SimpleNamespace(engine_id="mine"))
    ids = connector.EngineIds(config, args)
    first, second, third = ids.next(), ids.next(), ids.next()
    assert (first, args.kv_engine_id, len({first, second, third})) == ("mine", third, 3)
    monkeypatch.setattr(connector, "_SHARED_MEMORY", tmp_path)
    for name in (f"{first}.mmap", f"{first}.mmap.1", f"{first}_dp1.mmap", f"{second}.mmap"):
        (tmp_path / f"vllm_offload_{name}").touch()
    connector.remove_files(first)
    assert [file.name for file in tmp_path.iterdir()] == [f"vllm_offload_{second}.mmap"]


@pytest.mark.parametrize(
    ("demand", "fit"),
    [
        (Demand("GPU", 0.9), 5),
        (Demand("GPU", 0.4), 10),
        (Demand("GPU", 2), 2),
        (Demand("memory", 4 * GIB), 3),
    ],
)
def test_shares_of_the_cluster_add_up_to_one_when_it_is_full(tmp_path, demand, fit):
    pool = Pool(tmp_path)
    machines = {"a": {"GPU": 2, "memory": 7 * GIB}, "b": {"GPU": 3, "memory": 11 * GIB}}
    pool.write(machines | {"lost": machines["b"]}, {"a": {"GPU": 0.3}, "lost": machines["b"]})
    pool.note_loss("lost")
    assert fit * pool.share_of(demand) <= 1 < (fit + 1) * pool.share_of(demand)
    assert not pool.has_memory_for(demand)
