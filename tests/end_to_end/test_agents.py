"""Agents whose conversations outgrow the KV cache and then the host cache, on a real engine."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from servers import Server, tsvllm, wait_for, write_config


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("agents")
    caches = {"kv_cache_memory_bytes": 4 * 1024**2, "kv_offloading_size": 8 / 1024}
    config = write_config(folder / "tiny.yaml", tiny_model, **caches)
    with Server(folder, config) as server:
        yield server.wait_ready()


def test_they_stay_cached_through_a_kill_and_status_shows_it(server):
    load = ["--load", "18,1000,8,360,tasks", "--pause", 0.01, "--extra-body", '{"temperature": 0}']
    with ThreadPoolExecutor(1) as pool:
        bench = pool.submit(tsvllm, "bench", "--url", server.url, *load, cwd=server.folder)
        wait_for(lambda: server.metric("tsvllm_conversations", state="resident"))
        assert server.complete().status_code == 200
        server.engine.kill()
        assert bench.result().returncode == 0, bench.result().stderr
    [run] = json.loads((server.folder / "tsvllm-bench.json").read_text())["runs"]
    assert run["completed"] == 360 and run["turns_per_s"] and run["ttft_p95_ms"]
    assert run["cached_tokens"] > 0.5 * run["input_tokens"]
    [model] = json.loads(tsvllm("status", "--json", "--port", server.port).stdout)["models"]
    assert model["replicas"][0]["cache_hit_rate"] > 0.5 < server.metric("tsvllm_cache_hit_rate")
    assert "handler.drafts" in model["features"]["drafts"]


def test_once_both_caches_are_full_they_take_turns(server):
    load = ["--load", "48,1000,1,300,tasks", "--pause", 0.01, "--seed", 1]
    with ThreadPoolExecutor(1) as pool:
        bench = pool.submit(tsvllm, "bench", "--url", server.url, *load, cwd=server.folder)
        wait_for(lambda: server.metric("tsvllm_conversations", state="waiting"))
        assert server.complete().status_code == 200
        assert bench.result().returncode == 0, bench.result().stderr
