"""Replicas, ranks and upgrades."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import psutil
import pytest

from conversations import hit_rates
from models import make_tiny_model
from servers import (
    START_TIMEOUT_S,
    Follower,
    Server,
    assert_all_end,
    assert_sigkill_leaves_no_orphan,
    endless,
    events,
    free_ports,
    tsvllm,
    wait_for,
    wait_for_metric,
    write_config,
)


@pytest.fixture(scope="module")
def replicas(tmp_path_factory, long_model):
    folder = tmp_path_factory.mktemp("replicas")
    config = write_config(
        folder / "tiny.yaml", long_model, top={"minWorkers": 2, "deviceIds": [0, 0]}
    )
    with Server(folder, config) as server:
        wait_for(lambda: "Ready: " in server.wait_ready().output, START_TIMEOUT_S)
        yield server


def assert_conversations_keep_their_cache(server):
    rates = hit_rates(server)
    print(rates)
    assert rates["by conversation"] >= 0.9 * rates["one replica"] > rates["taking turns"]


def by_label(server, name, label):
    totals = {}
    for sample in server.samples():
        if sample.name == name:
            totals[sample.labels[label]] = totals.get(sample.labels[label], 0) + sample.value
    return sorted(totals.values())


def test_replicas_that_share_a_card_start_in_turn(replicas):
    steps = re.findall("starting the engine|KV cache size", replicas.log)
    assert steps == ["starting the engine", "KV cache size"] * 2


def test_a_conversation_stays_on_its_replica(replicas):
    assert_conversations_keep_their_cache(replicas)
    assert all(by_label(replicas, "vllm:prefix_cache_hits_total", "worker"))
    assert replicas.get("/metrics").text.count("# TYPE vllm:num_requests_running ") == 1


@pytest.mark.parametrize(("key", "spread"), [(None, [6, 6]), ("one", [3, 9])])
def test_requests_go_to_the_least_busy_and_leave_an_overloaded_home(replicas, key, spread):
    with ExitStack() as stack:
        for _ in range(12):
            stack.enter_context(replicas.stream("/v1/completions", endless(prompt_cache_key=key)))
        assert by_label(replicas, "tsvllm_in_flight", "worker") == spread
    wait_for_metric(replicas, "tsvllm_in_flight", 0)


def test_a_conversation_moves_when_its_replica_is_down(replicas):
    keys = ["a", "b"]
    assert all(replicas.complete(prompt_cache_key=key).is_success for key in keys)
    psutil.Process(replicas.admin.get("/models/tiny").json()[0]["workers"][0]["pid"]).kill()
    wait_for_metric(replicas, "tsvllm_ready_replicas", 1)
    assert replicas.health() == 200
    assert all(replicas.complete(prompt_cache_key=key).is_success for key in keys)


def test_data_parallel_ranks_count_as_replicas(tmp_path, long_model):
    config = write_config(tmp_path / "tiny.yaml", long_model, data_parallel_size=2)
    with Server(tmp_path, config) as server:
        assert_conversations_keep_their_cache(server.wait_ready())
        hits = by_label(server, "vllm:prefix_cache_hits_total", "engine")
        assert len(hits) == 2
        assert all(hits)
        assert_sigkill_leaves_no_orphan(server, *server.named("ModelServer"))


def test_two_tensor_parallel_ranks_give_one_ranks_text(tmp_path, long_model, tiny):
    config = write_config(tmp_path / "tiny.yaml", long_model, tensor_parallel_size=2)
    with Server(tmp_path, config) as server:
        texts = [s.complete(max_tokens=20).json()["choices"] for s in (server.wait_ready(), tiny)]
        assert texts[0] == texts[1]
        [described] = server.admin.get("/models/tiny").json()
        assert (described["parallelType"], described["parallelLevel"]) == ("custom", 2)
        assert len(server.named("VLLM::Worker")) == 2
        with server.stream("/v1/completions", endless()) as reply:
            assert_sigkill_leaves_no_orphan(server, server.process)
            with pytest.raises(httpx.TransportError):
                reply.read()


def test_two_nodes_on_one_machine_give_one_ranks_text(tmp_path, long_model, tiny):
    cluster = {"tensor_parallel_size": 2, "nnodes": 2, "master_addr": "127.0.0.1"}
    cluster["master_port"] = free_ports(1)
    config = write_config(tmp_path / "tiny.yaml", long_model, **cluster)
    env = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    with Server(tmp_path, config, env=env) as server, Follower(tmp_path / "second", config, env):
        texts = [s.complete(max_tokens=20).json()["choices"] for s in (server.wait_ready(), tiny)]
        assert texts[0] == texts[1]
        assert len(server.named("VLLM::Worker")) == 1


def test_an_upgrade_under_load_fails_no_request(tmp_path, tiny_model):
    new_model = make_tiny_model(tmp_path / "new", seed=1)
    (tmp_path / "broken.py").write_text("import a_missing_module\n")
    broken = write_config(tmp_path / "broken.yaml", new_model, handler={"entry": "broken.py"})
    good = write_config(tmp_path / "good.yaml", new_model)
    finished = threading.Event()

    def load():
        texts, last = [], False
        while not last:
            last = finished.wait(0.5)  # one request surely begins after the switch
            with server.stream("/v1/completions", endless(max_tokens=50)) as reply:
                *chunks, done = events(reply)
            assert (reply.status_code, done) == (200, "[DONE]")
            texts.append(chunks[0]["choices"][0]["text"][:2])
        return texts

    config = write_config(tmp_path / "old.yaml", tiny_model)
    with Server(tmp_path, config) as server, ThreadPoolExecutor(2) as pool:
        old = [server.wait_ready().worker, server.engine]
        clients = [pool.submit(load) for _ in range(2)]
        try:
            failed = tsvllm("upgrade", broken, "--port", server.port)
            assert failed.returncode == 1
            assert "a_missing_module" in failed.stderr
            assert "1.0 is still serving" in failed.stderr
            done = tsvllm("upgrade", good, "--port", server.port)
            assert done.stdout == "tiny 2.0 is serving\n", done.stderr
            assert_all_end(old)
        finally:
            finished.set()
        for client in clients:
            assert client.result()[0] != client.result()[-1]
        assert [m["modelVersion"] for m in server.admin.get("/models/tiny/all").json()] == ["2.0"]
