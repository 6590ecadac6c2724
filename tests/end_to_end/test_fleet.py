"""Replicas and ranks: which gets a request, and how they cover for each other."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import httpx
import psutil
import pytest

import grpc_client
from conversations import hit_rates
from models import make_adapter
from servers import (
    START_TIMEOUT_S,
    Follower,
    Server,
    assert_sigkill_leaves_no_orphan,
    endless,
    free_ports,
    tsvllm,
    wait_for,
    wait_for_metric,
    write_config,
)

STALL_S = 20


@pytest.fixture(scope="module")
def pair(tmp_path_factory, long_model):
    folder = tmp_path_factory.mktemp("replicas")
    top = {"minWorkers": 2, "deviceIds": [0, 0], "maxRetryTimeoutInSec": 5}
    handler = {"entry": str(Path(__file__).with_name("faulty_handler.py"))}
    handler["limits"] = {"worker_stall_s": STALL_S, "hold_s": START_TIMEOUT_S}
    config = write_config(folder / "tiny.yaml", long_model, "tiny", top, handler, enable_lora=True)
    env = {"VLLM_ENABLE_RESPONSES_API_STORE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    env |= {"SWITCHES": str(folder), "TSVLLM_TEST_FAULTS": str(folder)}
    with Server(folder, config, env=env) as server:
        wait_for(lambda: "Ready: " in server.wait_ready().output, START_TIMEOUT_S)
        server.start_log = server.log
        yield server


@pytest.fixture
def replicas(pair):
    wait_for(lambda: pair.metric("tsvllm_ready_replicas") == 2, START_TIMEOUT_S)
    return pair


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    return make_adapter(tmp_path_factory.mktemp("adapters") / "one", width=64, layers=1)


def workers(server):
    return server.status()["models"][0]["workers"]


def text_of(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]["text"]


def on_each_replica(server, **fields):
    """The least busy replica gets a request, so an open stream steers it to the other."""
    replies = []
    with ExitStack() as one, ExitStack() as other:
        for stack in (one, other):
            stack.enter_context(server.stream("/v1/completions", endless()))
        assert [worker["open"] for worker in workers(server)] == [1, 1]
        other.close()
        wait_for_metric(server, "tsvllm_in_flight", 1)
        replies.append(server.complete(**fields))
        other.enter_context(server.stream("/v1/completions", endless()))
        one.close()
        wait_for_metric(server, "tsvllm_in_flight", 1)
        replies.append(server.complete(**fields))
    wait_for_metric(server, "tsvllm_in_flight", 0)
    return replies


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
    steps = re.findall("starting the engine|KV cache size", replicas.start_log)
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


def test_the_curl_line_that_serve_prints_works(replicas):
    [line] = re.findall("^curl .*", replicas.output, re.MULTILINE)
    assert b'"chat.completion"' in subprocess.check_output(line, shell=True)


def test_a_stored_response_is_found_on_the_replica_that_made_it(replicas):
    responses = replicas.openai.responses
    short = {"model": "tiny", "max_output_tokens": 2}
    ids = [responses.create(input=f"Hi {n}", **short).id for n in range(2)]
    ids += [
        list(responses.create(input=word, stream=True, **short))[-1].response.id for word in "ab"
    ]
    for each in ids:
        for turn in range(2):
            assert responses.retrieve(each).id == each
            later = responses.create(input=f"{each} {turn}", previous_response_id=each, **short)
            assert later.previous_response_id == each


def test_vllms_own_routes_change_the_adapters_of_every_replica(replicas, adapter):
    base = text_of(replicas.complete())
    body = {"lora_name": "tuned", "lora_path": str(adapter)}
    assert replicas.post("/v1/load_lora_adapter", body).status_code == 200
    [text] = set(map(text_of, on_each_replica(replicas, model="tuned")))
    assert text != base
    again = replicas.post("/v1/load_lora_adapter", body)
    assert again.status_code == 400 and "already been loaded" in again.text
    assert replicas.post("/v1/unload_lora_adapter", {"lora_name": "tuned"}).status_code == 200
    assert [reply.status_code for reply in on_each_replica(replicas, model="tuned")] == [404, 404]


def test_a_bad_adapter_is_refused_with_the_cause(replicas, adapter, tmp_path):
    for given, said in [(f"x={tmp_path}", "No adapter found"), (f"tiny={adapter}", "in use")]:
        result = tsvllm("add", "--adapter", given, "--port", replicas.port)
        assert result.returncode == 1
        assert said in result.stderr
    assert [model.id for model in replicas.openai.models.list()] == ["tiny"]


@pytest.mark.parametrize("victim", ["engine", "worker"])
def test_a_request_goes_on_at_once_when_its_replica_goes_down(replicas, victim):
    """The plugin moves a dead worker's requests. A worker that lives borrows the other's engine."""
    folder = replicas.folder
    expected = text_of(replicas.complete())
    moved = replicas.metric("tsvllm_frontend_moved_total")
    worker = psutil.Process(workers(replicas)[0]["pid"])
    (folder / "hold requests").touch()
    (folder / "refuse to start").touch()
    (folder / "hold").touch()  # so the replica that is down cannot come back meanwhile
    with ThreadPoolExecutor(4) as pool, no_worker_starts(replicas):
        body = {"prompt": "Once", "max_tokens": 4, "temperature": 0, "user": "held"}
        calls = [pool.submit(grpc_client.predict, replicas.grpc_port, "tiny", body) for _ in "ab"]
        wait_for(lambda: [each["open"] for each in workers(replicas)] == [1, 1])
        posts = [pool.submit(replicas.complete, user="held", prompt_cache_key=key) for key in "ab"]
        wait_for(lambda: [each["open"] for each in workers(replicas)] == [2, 2])
        [engine] = set(replicas.engines) & set(worker.children(recursive=True))
        (engine if victim == "engine" else worker).kill()
        spread = [2, 2] if victim == "engine" else [0, 4]
        wait_for(lambda: workers(replicas)[0]["state"] == "rebuilding")
        wait_for(lambda: [each["open"] for each in workers(replicas)] == spread)
        (folder / "hold requests").unlink()
        assert [text_of(post.result()) for post in posts] == [expected] * 2
        assert [json.loads(call.result())["choices"][0]["text"] for call in calls] == [expected] * 2
        assert replicas.metric("tsvllm_frontend_moved_total") == moved + 2 - spread[0]
        assert replicas.health() == 200
    if victim == "worker":  # past maxRetryTimeoutInSec, TorchServe alone would stop trying
        wait_for(lambda: replicas.log.count("did not load: SystemExit('told to") >= 3)
    (folder / "refuse to start").unlink()
    (folder / "hold").unlink()
    wait_for(lambda: replicas.metric("tsvllm_ready_replicas") == 2, START_TIMEOUT_S)


@contextmanager
def no_worker_starts(server):
    [fork_server] = server.named("fork server for workers")
    fork_server.suspend()
    try:
        yield
    finally:
        fork_server.resume()


def test_a_request_that_kills_and_hangs_workers_is_found_and_no_other_fails(replicas, adapter):
    port = ("--port", replicas.port)
    assert tsvllm("add", "--adapter", f"kept={adapter}", "--name", "tiny", *port).returncode == 0
    expected = text_of(replicas.complete(model="kept"))
    deaths = replicas.metric("tsvllm_worker_deaths_total")
    (replicas.folder / "hold requests").touch()
    held = {"model": "kept", "prompt": "Once", "max_tokens": 4, "temperature": 0, "user": "held"}
    with ThreadPoolExecutor(5) as pool:
        neighbours = [
            pool.submit(
                replicas.post, "/v1/completions", held | {"seed": n}, timeout=START_TIMEOUT_S
            )
            for n in range(4)
        ]
        wait_for_metric(replicas, "tsvllm_in_flight", 4)
        with no_worker_starts(replicas):
            body = {"prompt": "A secret", "user": "fatal"}
            headers = {"x-request-id": "the-fatal-one"}
            post = partial(replicas.post, "/v1/completions", body, headers=headers)
            fatal = pool.submit(post, timeout=START_TIMEOUT_S)
            wait_for_metric(replicas, "tsvllm_frontend_waiting", 5)
            assert replicas.health() == 503
            assert replicas.get("/predictions/tiny/1.0/health").status_code == 503
            with replicas.stream("/v1/completions", endless()) as waiting:
                assert next(waiting.iter_lines()).startswith(":")
            wait_for_metric(replicas, "tsvllm_frontend_waiting", 5)
            (replicas.folder / "hold requests").unlink()
        for reply in (fatal.result(), post()):
            assert (reply.status_code, reply.headers["x-should-retry"]) == (500, "false")
            assert "kills the model's worker" in reply.text
        assert [text_of(each.result()) for each in neighbours] == [expected] * 4
    wait_for_metric(replicas, "tsvllm_worker_deaths_total", deaths + 3)
    assert replicas.metric("tsvllm_frontend_given_up_total") == 1
    assert f"silent for {STALL_S} s (limits.worker_stall_s)" in replicas.log
    assert re.search(r"tsvllm_hooks.py.* in preprocess", replicas.log)
    assert "request the-fatal-one is refused" in replicas.log
    assert "A secret" not in replicas.log
    wait_for(lambda: replicas.metric("tsvllm_ready_replicas") == 2, START_TIMEOUT_S)
    assert list(map(text_of, on_each_replica(replicas, model="kept"))) == [expected] * 2
    assert tsvllm("remove", "kept", *port).stdout == "kept is removed\n"
    assert [reply.status_code for reply in on_each_replica(replicas, model="kept")] == [404, 404]


def test_requests_that_kill_each_worker_before_it_has_loaded_do_not_fail_the_model(replicas):
    """Together they end more workers in a row than `limits.engine_retries` allows a replica.

    Their route needs no engine, so they are sent to workers that are not ready.
    """
    expected = text_of(replicas.complete())
    for seed in range(5):
        reply = replicas.post("/v1/completions/render", {"user": "always fatal", "seed": seed})
        assert reply.status_code == 500 and "kills the model's worker" in reply.text
    assert text_of(replicas.complete()) == expected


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
