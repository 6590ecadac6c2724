"""Kills real processes, idle and mid-stream, and sees the server come back or end cleanly.

Here `hold_s` is 0, so nothing waits or resumes; `test_resume.py` has the default.
For a killed `serve` or JVM, see the users of `servers.assert_sigkill_leaves_no_orphan`.
"""

import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from servers import (
    PATIENCE_S,
    START_TIMEOUT_S,
    Server,
    assert_all_end,
    endless,
    events,
    tsvllm,
    wait_for,
    wait_for_metric,
    write_config,
)

STALL_S = 20  # a healthy engine's first step must not come near it


def start(folder, model, env=None, **limits):
    handler = {"limits": limits | {"hold_s": 0}}
    config = write_config(folder / "tiny.yaml", model, handler=handler, max_num_seqs=3)
    return Server(folder, config, env=env)


@pytest.fixture(scope="module")
def server(tmp_path_factory, long_model):
    limits = {"engine_stall_s": STALL_S}
    with start(tmp_path_factory.mktemp("recovery"), long_model, **limits) as server:
        yield server.wait_ready()


def interrupt(server, act, cause=""):
    """Acts during a fast stream, one on vLLM's path and a whole reply. All must end in errors."""
    with (
        ThreadPoolExecutor(1) as pool,
        server.stream("/v1/completions", endless()) as fast,
        server.stream("/v1/completions", endless(logprobs=1)) as slow,
    ):
        whole = pool.submit(server.complete, **endless())
        wait_for_metric(server, "tsvllm_in_flight", 3)
        # A stop ends the JVM once this is 0, so it must count a request all along, and only once.
        wait_for(lambda: server.status()["unsent"] == 3)
        act()
        for stream in (list(events(fast)), list(events(slow))):
            assert stream[-1]["error"]["code"] == 503
            assert cause in stream[-1]["error"]["message"]
            assert "[DONE]" not in stream
        assert whole.result().json()["error"]["code"] == 503


def assert_refuses_then_serves(server):
    wait_for(lambda: server.health() == 503)
    refused = server.complete()
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "5")
    assert server.get("/live").status_code == 200
    assert server.get("/ping").status_code == 503

    def served():  # requests keep arriving while it loads
        status = server.complete().status_code
        assert status in (200, 503)
        return status == 200

    wait_for(served, START_TIMEOUT_S)
    assert server.health() == 200


@pytest.mark.parametrize("busy", [False, True], ids=["idle", "mid-stream"])
def test_a_dead_engine_is_rebuilt(server, busy):
    worker = server.wait_ready().worker
    deaths, rebuilds = (
        server.log.count("engine died"),
        server.metric("tsvllm_engine_rebuilds_total"),
    )
    interrupt(server, server.engine.kill) if busy else server.engine.kill()
    assert_refuses_then_serves(server)
    assert server.worker == worker
    assert server.log.count("engine died") == deaths + 1
    assert server.metric("tsvllm_engine_rebuilds_total") == rebuilds + 1


def test_a_hung_engine_counts_as_dead(server):
    engine = server.wait_ready().engine
    interrupt(server, engine.suspend)
    assert_refuses_then_serves(server)
    assert_all_end([engine])
    assert f"no progress for {STALL_S} s" in server.log


@pytest.mark.parametrize("busy", [False, True], ids=["idle", "mid-stream"])
def test_a_dead_worker_takes_its_engine_along_and_is_replaced(server, busy):
    worker = server.wait_ready().worker
    [monitor] = server.named("monitor.py")
    if not busy:
        monitor.kill()
        wait_for(lambda: server.named("monitor.py") not in ([], [monitor]))
    family = worker.children(recursive=True)
    interrupt(server, worker.kill, "worker stopped") if busy else worker.kill()
    assert_all_end(family)
    if not busy:  # TorchServe on its own would never try again after this
        [successor] = wait_for(lambda: server.named("monitor.py"))
        successor.parent().kill()
    assert_refuses_then_serves(server)


def test_a_model_can_be_unregistered_and_registered_again(server):
    family = [server.wait_ready().worker, *server.worker.children(recursive=True)]
    interrupt(server, lambda: server.admin.http.delete("/models/tiny").raise_for_status())
    assert_all_end(family)
    assert server.health() == 503
    assert server.admin.post("/models?url=tiny").status_code == 200
    assert server.wait_ready().complete().status_code == 200


def test_from_loading_to_a_sigterm_that_lets_open_requests_finish(tmp_path, long_model):
    with start(tmp_path, long_model, drain_timeout_s=START_TIMEOUT_S) as server:
        assert wait_for(server.health) == 503
        assert server.get("/live").status_code == 200
        assert server.complete().status_code == 503
        assert_drains(server)


def assert_drains(server):
    family = server.wait_ready().family()
    with ThreadPoolExecutor(2) as pool:
        # It fills the batch, so the short ones stay open until it leaves, whatever the speed.
        with server.stream("/v1/completions", endless(n=3, temperature=1)) as blocker:
            blocking = events(blocker)
            next(blocking)
            streamed, whole = (
                pool.submit(server.complete, **endless(max_tokens=50, stream=stream))
                for stream in (True, False)
            )
            wait_for_metric(server, "vllm:num_requests_waiting", 2)
            server.process.send_signal(signal.SIGTERM)
            wait_for(lambda: "Stopping: 3 requests" in server.output)
            assert server.health() == 503
            assert "shutting down" in server.complete().json()["error"]["message"]
            time.sleep(2)  # long enough for a stop that does not wait to cut them
            assert not streamed.done()
            assert not whole.done()
        assert list(events(streamed.result()))[-1] == "[DONE]"
        assert whole.result().json()["usage"]["completion_tokens"] == 50
    assert server.process.wait(PATIENCE_S) == 0
    assert_all_end(family)


def test_ctrl_c_cuts_what_outlasts_the_drain_timeout(tmp_path, long_model):
    with start(tmp_path, long_model, drain_timeout_s=1) as server:
        family = server.wait_ready().family()
        interrupt(server, lambda: server.process.send_signal(signal.SIGINT), "server shut down")
        assert server.process.wait(PATIENCE_S) == 0
        assert_all_end(family)
    assert tsvllm("requests", "--state-dir", server.state).stdout.count("server shut down") == 3


def test_serve_exits_when_the_tries_run_out(tmp_path, tiny_model):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    with start(tmp_path, model, engine_retries=2) as server:
        family = server.wait_ready().family()
        (model / "config.json").write_text("{}")
        server.engine.kill()
        assert server.process.wait(START_TIMEOUT_S) == 1
        assert "rebuild 2 of 2 failed" in server.output
        assert "tsvllm: gave up" in server.output
        assert_all_end(family)
