"""Kills real processes, idle and mid-stream, and sees the server come back or end cleanly."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from servers import (
    SPAWN,
    Server,
    assert_all_end,
    endless,
    events,
    wait_for,
    wait_for_metric,
    write_config,
)


def start(folder, model, env=None, **limits):
    config = write_config(folder / "tiny.yaml", model, handler={"limits": limits})
    return Server(folder, config, env=env)


@pytest.fixture(scope="module")
def server(tmp_path_factory, long_model):
    with start(tmp_path_factory.mktemp("recovery"), long_model, SPAWN, engine_stall_s=8) as server:
        yield server


def interrupt(server, act):
    """Acts during a fast stream, one on vLLM's path and a whole reply. All must end in errors."""
    with (
        ThreadPoolExecutor(1) as pool,
        server.stream("/v1/completions", endless()) as fast,
        server.stream("/v1/completions", endless(logprobs=1)) as slow,
    ):
        whole = pool.submit(server.complete, **endless())
        wait_for_metric(server, "tsvllm_in_flight", 3)
        act()
        for stream in (list(events(fast)), list(events(slow))):
            assert stream[-1]["error"]["code"] == 503
            assert "[DONE]" not in stream
        assert whole.result().json()["error"]["code"] == 503


def assert_refuses_then_serves(server):
    wait_for(lambda: server.health() == 503, 10)
    refused = server.complete()
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "5")
    assert server.get("/live").status_code == 200
    assert server.get("/ping").status_code == 503

    def served():  # requests keep arriving while it loads
        status = server.complete().status_code
        assert status in (200, 503)
        return status == 200

    wait_for(served, 300)
    assert server.health() == 200


def test_health_is_503_while_loading(server):
    assert wait_for(server.health, 100) == 503
    assert server.get("/live").status_code == 200
    assert server.complete().status_code == 503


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
    assert "no progress for 8 s" in server.log


@pytest.mark.parametrize("busy", [False, True], ids=["idle", "mid-stream"])
def test_a_dead_worker_takes_its_engine_along_and_is_replaced(server, busy):
    worker = server.wait_ready().worker
    [keeper] = server.named("keeper.py")
    if not busy:
        keeper.kill()
        wait_for(lambda: server.named("keeper.py") not in ([], [keeper]))
    family = worker.children(recursive=True)
    interrupt(server, worker.kill) if busy else worker.kill()
    assert_all_end(family)
    if not busy:  # TorchServe on its own would never try again after this
        [successor] = wait_for(lambda: server.named("keeper.py"), 60)
        successor.parent().kill()
    assert_refuses_then_serves(server)


def test_a_model_can_be_unregistered_and_registered_again(server):
    family = [server.wait_ready().worker, *server.worker.children(recursive=True)]
    interrupt(server, lambda: server.admin.http.delete("/models/tiny").raise_for_status())
    assert_all_end(family)
    assert server.health() == 503
    assert server.admin.post("/models?url=tiny").status_code == 200
    assert server.wait_ready().complete().status_code == 200


def test_sigterm_refuses_new_requests_and_lets_open_ones_finish(server):
    family = server.wait_ready().family()
    with server.stream("/v1/completions", endless(max_tokens=3000)) as reply:
        stream = events(reply)
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        wait_for(lambda: server.health() == 503, 10)
        assert "shutting down" in server.complete().json()["error"]["message"]
        assert list(stream)[-1] == "[DONE]"
    assert server.process.wait(30) == 0
    assert_all_end(family)


def test_ctrl_c_cuts_what_outlasts_the_drain_timeout(tmp_path, long_model):
    with start(tmp_path, long_model, drain_timeout_s=1) as server:
        family = server.wait_ready().family()
        interrupt(server, lambda: server.process.send_signal(signal.SIGINT))
        assert server.process.wait(30) == 0
        assert_all_end(family)


def test_serve_exits_when_the_tries_run_out(tmp_path, tiny_model):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    with start(tmp_path, model, engine_retries=2) as server:
        family = server.wait_ready().family()
        (model / "config.json").write_text("{}")
        server.engine.kill()
        assert server.process.wait(200) == 1
        assert "rebuild 2 of 2 failed" in server.output
        assert "tsvllm: gave up" in server.output
        assert_all_end(family)


@pytest.mark.parametrize(("victim", "busy"), [("serve", True), ("java", False)])
def test_sigkill_leaves_no_orphan(tmp_path, long_model, victim, busy):
    with start(tmp_path, long_model) as server:
        family = server.wait_ready().family()
        target = server.process if victim == "serve" else server.named("ModelServer")[0]
        if busy:
            with server.stream("/v1/completions", endless()) as reply:
                target.kill()
                with pytest.raises(httpx.TransportError):
                    reply.read()
        else:
            target.kill()
        assert_all_end(family)
        assert server.process.wait(30) != 0
