"""`tsvllm upgrade`, `add` and `remove` on a server that is in use, and how `serve` itself ends."""

import os
import re
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from models import make_tiny_model
from servers import (
    BIN,
    PATIENCE_S,
    START_TIMEOUT_S,
    Server,
    assert_all_end,
    environment,
    in_use,
    tsvllm,
    wait_for,
    write_config,
)


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("changes")
    limits = {"max_body_bytes": 100_000}
    config = write_config(folder / "old.yaml", tiny_model, handler={"limits": limits})
    with Server(folder, config) as server:
        yield server.wait_ready()


def run(server, *words):
    return tsvllm(*words, "--port", server.port)


def versions(server):
    return [(model["name"], model["version"]) for model in server.status()["models"]]


def stored(server):
    return sorted(path.name for path in (server.state / "model_store").iterdir())


def test_an_upgrade_under_load_fails_no_request(server, tmp_path):
    new_model = make_tiny_model(tmp_path / "new", seed=1)
    (tmp_path / "broken.py").write_text("import a_missing_module\n")
    broken = write_config(tmp_path / "broken.yaml", new_model, handler={"entry": "broken.py"})
    padded = {"user": "x" * 200_000}
    assert server.complete(**padded).status_code == 413
    old = [server.worker, server.engine]
    with in_use(server) as seen:
        failed = run(server, "upgrade", broken)
        assert failed.returncode == 1
        assert "a_missing_module" in failed.stderr
        assert "1.0 is still serving" in failed.stderr
        done = run(server, "upgrade", write_config(tmp_path / "good.yaml", new_model))
        assert done.stdout == "tiny 2.0 is serving\n", done.stderr
        assert_all_end(old)
    assert all(texts[0] != texts[-1] for texts in seen)
    assert versions(server) == [("tiny", "2.0")]
    assert server.complete(**padded).status_code == 200


@pytest.mark.parametrize(("command", "name"), [("upgrade", "tiny"), ("add", "other")])
def test_sigterm_during_a_load_leaves_nothing(server, tmp_path, tiny_model, command, name):
    before = versions(server), stored(server), set(server.family())
    config = write_config(tmp_path / "c.yaml", tiny_model, name)
    words = [BIN / "tsvllm", command, config, "--port", str(server.port)]
    with subprocess.Popen(words, env=environment({}), stderr=subprocess.PIPE) as process:
        wait_for(lambda: len(server.named("monitor.py")) == 2, START_TIMEOUT_S)
        started = set(server.family()) - before[2]
        process.terminate()
        assert b"interrupted by SIGTERM" in process.communicate()[1]
    assert process.returncode == 128 + signal.SIGTERM
    assert_all_end(started)
    assert (versions(server), stored(server)) == before[:2]


def test_models_come_and_go_beside_one_that_is_in_use(server, tmp_path, tiny_model):
    before = versions(server), stored(server)
    with in_use(server):
        added = run(server, "add", write_config(tmp_path / "c.yaml", tiny_model), "--name", "o/new")
        assert added.stdout == "o/new is serving\n", added.stderr
        assert "loading o-new" in added.stderr
        assert server.openai.models.retrieve("o/new").id == "o/new"
        for name in ("o/new", "tiny"):
            reply = server.post("/invocations", {"model": name, "prompt": "Hi", "max_tokens": 1})
            assert reply.json()["model"] == name
        assert server.post("/v1/completions", content=rb'{"\uZZZZ": 1}').status_code == 400

        clash = write_config(tmp_path / "clash.yaml", tiny_model, ["tiny", "o/new"])
        assert "two models are named 'o/new'" in run(server, "upgrade", clash).stderr

        [new] = [model for model in server.status()["models"] if model["name"] == "o-new"]
        [worker] = [each for each in server.family() if each.pid == new["workers"][0]["pid"]]
        family = [worker, *worker.children(recursive=True)]
        [engine] = set(server.engines) & set(family)
        engine.suspend()  # so that the request is open for as long as we like
        with ThreadPoolExecutor(2) as pool:
            last = pool.submit(server.complete, model="o/new")
            wait_for(lambda: server.status()["models"][1]["open"])
            removed = pool.submit(run, server, "remove", "o/new")
            wait_for(lambda: server.status()["models"][1]["state"] == "draining")
            assert server.complete(model="o/new").status_code == 404
            engine.resume()
            assert last.result().status_code == 200
            assert removed.result().stdout == "o/new is removed\n"
        assert_all_end(family)
    assert (versions(server), stored(server)) == before


def test_a_model_that_can_never_fit_is_told_so(server, tmp_path, tiny_model):
    config = write_config(tmp_path / "c.yaml", tiny_model, "large", gpu_memory_utilization=0.99)
    assert run(server, "add", config, "--on-demand").stdout == "large loads on demand\n"
    refused = server.complete(model="large")
    assert refused.status_code == 503
    assert "not on demand (tiny) hold the memory" in refused.text
    assert "hold the memory" in run(server, "status").stdout
    assert server.complete(model="tiny").status_code == 200
    assert run(server, "remove", "large").returncode == 0


@pytest.mark.parametrize(
    ("command", "name", "said"),
    [
        ("upgrade", "other", "Add a new model with `tsvllm add`"),
        ("add", "tiny", "Replace it with `tsvllm upgrade`"),
        ("remove", None, "no model 'other'; it has: tiny"),
    ],
)
def test_the_wrong_command_names_the_right_one(server, tmp_path, tiny_model, command, name, said):
    target = write_config(tmp_path / "c.yaml", tiny_model, name) if name else "other"
    result = run(server, command, target)
    assert result.returncode == 2
    assert said in result.stderr


def test_serve_outlives_its_terminal_and_warns_of_a_log_it_cannot_write(tmp_path, tiny_model):
    log = tmp_path / "state" / "logs" / "tsvllm.log"
    log.parent.mkdir(parents=True)
    log.symlink_to("/dev/full")
    into_head = ["bash", "-c", 'exec "$0" serve "$@" > >(head -2) 2>&1', BIN / "tsvllm"]
    config = write_config(tmp_path / "c.yaml", tiny_model)
    with Server(tmp_path, config, "--on-demand", command=into_head) as server:
        assert server.wait_ready().complete().status_code == 200
        assert "tsvllm.log cannot be written (No space left on device)" in server.output
        server.process.terminate()
        assert server.process.wait(PATIENCE_S) == 0


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGHUP])
def test_serve_in_a_terminal_says_that_it_stops_and_why(tmp_path, tiny_model, stop):
    keyboard, terminal = os.openpty()
    command = ["bash", "-c", f'exec "$0" serve "$@" <{os.ttyname(terminal)}', BIN / "tsvllm"]
    with Server(tmp_path, write_config(tmp_path / "c.yaml", tiny_model), command=command) as server:
        wait_for(server.health)
        server.process.send_signal(stop)
        assert server.process.wait(PATIENCE_S) == 0
        assert server.output.endswith(f"Stopping on {stop.name}.\nStopped.\n")
        assert f"serve: Stopping on {stop.name}." in server.log
    os.close(keyboard)
    os.close(terminal)


def test_sighup_does_not_stop_a_server_with_no_terminal(server):
    with in_use(server):
        server.process.send_signal(signal.SIGHUP)
        wait_for(lambda: "SIGHUP: the server reads its files again" in server.output)
    assert server.health() == 200


def test_with_its_state_folder_gone_serve_exits_when_it_needs_a_worker(server):
    """This ends the server, so it comes last."""
    family = server.family()
    shutil.rmtree(server.state)
    assert server.complete().status_code == 200
    server.worker.kill()
    assert server.process.wait(PATIENCE_S) == 1
    assert re.search(f"tsvllm: no worker .* {server.state}.* has been deleted", server.output)
    assert_all_end(family)
