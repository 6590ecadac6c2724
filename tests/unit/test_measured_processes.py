"""The processes that a measurement starts."""

import os
import sys

import psutil
import pytest

from tsvllm.config import Config
from tsvllm.engine.options import vllm_args
from tsvllm.measure.servers.child import Child, ChildFailed, out_of_memory, stop
from tsvllm.measure.servers.launch import sharing_device


def run(code, folder):
    return Child([sys.executable, "-uc", code], os.environ, folder / "log", "front end")


def test_the_cause_of_a_failed_start_is_the_engines_and_not_the_last_line(tmp_path):
    log = """(EngineCore pid=7) torch.OutOfMemoryError: CUDA out of memory.
    (APIServer pid=6) RuntimeError: Engine core initialization failed. See root cause above.
    UserWarning: resource_tracker: There appear to be 1 leaked semaphore objects"""
    child = run(f"raise SystemExit({log!r})", tmp_path)
    with pytest.raises(ChildFailed, match=r"^OutOfMemoryError: CUDA .*exit code 1") as failure:
        child.call()
    stop([child])
    assert out_of_memory(str(failure.value))
    assert not out_of_memory("ValueError: no such model (exit code 1)")


def test_an_engine_is_measured_apart_and_stopped_after_its_parent_has_died(tmp_path):
    ready = "import multiprocessing.connection as c, time; c.Connection(0).send(None)"
    engine = f"x = b'1' * 10**8; {ready}; time.sleep(600)  # VLLM::EngineCore"
    (tmp_path / "engine").write_text(engine)
    start = f"subprocess.run([sys.executable, '-uc', open({str(tmp_path / 'engine')!r}).read()])"
    child = run(f"import subprocess, sys; {start}", tmp_path)
    try:
        child.call()
        memory = child.tree.memory_mb()
        (orphan,) = psutil.Process(child.process.pid).children()
        child.process.kill()
    finally:
        stop([child])
    assert memory["engine"] > 100 > memory["front end"]
    assert not orphan.is_running() or orphan.status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    ("options", "engines", "share"),
    [
        ({}, 1, None),
        ({}, 3, 0.3),
        ({"kv_cache_memory_bytes": 10**9}, 2, 0.45),
        ({"gpu_memory_utilization": 0.8}, 2, 0.4),
        ({"gpu_memory_utilization": 0.24}, 4, 0.24),
    ],
)
def test_engines_side_by_side_share_a_gpu(options, engines, share, monkeypatch):
    monkeypatch.setattr(vllm_args, "effective_options", lambda config: config.engine)  # as on a GPU
    shared = sharing_device(Config({"model": "m"} | options), engines)
    assert shared.engine.get("gpu_memory_utilization") == share
