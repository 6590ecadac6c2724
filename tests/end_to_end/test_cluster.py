"""`--ray`, with real Ray and real vLLM on machines that are namespaces. See `cluster.py`."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import zmq
from zmq.utils.monitor import recv_monitor_message

from cluster import ADDRESS, HEAD_IP, Cluster
from quick_start.engine_faults import POISON
from servers import (
    PATIENCE_S,
    START_TIMEOUT_S,
    Server,
    assert_all_end,
    endless,
    events,
    wait_for,
    write_config,
)
from tsvllm.config import Config
from tsvllm.engine.hosts.base import Needs
from tsvllm.engine.hosts.check import Requirements, check_cluster
from tsvllm.engine.hosts.cluster import RemotePlacement
from tsvllm.engine.hosts.messages import PlacementRequest
from tsvllm.engine.hosts.pool import Demand, Pool
from tsvllm.errors import ConfigError

PROMPTS = ["Once upon a time", "Once upon a time", "Once upon a time there was"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster() as cluster, pytest.MonkeyPatch.context() as patch:
        for name, value in cluster.env.items():
            patch.setenv(name, value)
        cluster.faults = tmp_path_factory.mktemp("faults")
        patch.setenv("TSVLLM_TEST_FAULTS", str(cluster.faults))
        # One has two GPUs in name only. The other lacks a folder.
        cluster.only_here = tmp_path_factory.mktemp("only_here")
        (cluster.only_here / "model").mkdir()
        first, second = cluster.add("--num-gpus=2"), cluster.add(hidden=cluster.only_here)
        cluster.first, cluster.second = first.wait_until_joined(), second.wait_until_joined()
        yield cluster


def test_bad_cases_are_named(cluster, monkeypatch):
    lacking = Config({"model": str(cluster.only_here / "model")})
    monkeypatch.setattr("tsvllm.__version__", "7.7")
    with pytest.raises(ConfigError) as refusal:
        check_cluster("auto", [lacking])
    assert re.search(r"machine2 has tsvllm [\d.]+, and the head has 7\.7", str(refusal.value))
    assert re.findall(r"(\w+) lacks (\S+?)(?:;|$)", str(refusal.value)) == [
        ("machine3", lacking.model)
    ]
    with pytest.raises(ConfigError, match=f"Ray is not reachable at {HEAD_IP}:1: Connection ref"):
        check_cluster(f"{HEAD_IP}:1", [])
    monkeypatch.setenv("RAY_AUTH_TOKEN", "mistyped")
    with pytest.raises(ConfigError, match="did not accept our token"):
        check_cluster(ADDRESS, [])


def test_a_sleeper_lends_its_gpu_and_takes_back_only_that_one(cluster, tmp_path):
    """No engine can sleep on a CPU, so this stops short of starting any."""
    demand, needs = Demand("GPU", 0.9), Needs(False, 1, 0.9, False, 0)
    required, pool = Requirements.of([]), Pool(tmp_path)
    order = PlacementRequest(ADDRESS, "m", demand, "CUDA_VISIBLE_DEVICES", required, pool)

    async def run():
        first, second, third = places = [RemotePlacement(order, needs) for _ in range(3)]
        finding = {asyncio.ensure_future(each.wait_until_found()): each for each in places}
        try:
            while len(found := [each for task, each in finding.items() if task.done()]) < 2:
                await asyncio.sleep(0.1)
            (first, second), [third] = found, set(places) - set(found)
            assert first.devices != second.devices
            second.release()
            await asyncio.gather(*finding)
            assert third.devices == second.devices
            first.release()
            assert not await second.reacquire()
            third.close()
            assert await second.reacquire()
        finally:
            for each in places:
                each.close()

    asyncio.run(asyncio.wait_for(run(), START_TIMEOUT_S))


@pytest.fixture(scope="module")
def server(cluster, tmp_path_factory, long_model):
    folder = tmp_path_factory.mktemp("cluster")
    config = write_config(folder / "tiny.yaml", long_model, top={"minWorkers": 2})
    with Server(folder, config, "--ray", ADDRESS) as server:
        wait_for(lambda: len(hosts(server.wait_ready())) == 2, START_TIMEOUT_S)
        yield server


def replicas(server):
    return server.status()["models"][0]["workers"]


def hosts(server):
    return sorted(each["host"] for each in replicas(server) if each["state"] == "ready")


def test_replicas_are_spread_and_their_sockets_take_no_stranger(cluster, server):
    assert hosts(server) == ["machine2", "machine3"]
    assert (len(cluster.first.engines), len(cluster.second.engines), server.engines) == (1, 1, [])
    assert cluster.first.engines[0].nice() == server.workers[0].nice()
    assert server.status()["models"][0]["features"]["resume"] is True
    listening = server.workers[0].net_connections("tcp")
    ports = [each.laddr.port for each in listening if each.status == psutil.CONN_LISTEN]
    assert len(ports) == 2
    for port in ports:
        with zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
            stranger.curve_publickey, stranger.curve_secretkey = zmq.curve_keypair()
            stranger.curve_serverkey, stranger.linger = zmq.curve_keypair()[0], 0
            with stranger.get_monitor_socket(
                zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED
            ) as seen:
                stranger.connect(f"tcp://{HEAD_IP}:{port}")
                assert seen.poll(PATIENCE_S * 1000)
                assert recv_monitor_message(seen)["event"] == zmq.EVENT_DISCONNECTED
    assert server.complete().status_code == 200


def stream(server, prompt, after_a_while=lambda: None):
    pieces = []
    with server.stream("/v1/completions", endless(prompt=prompt, max_tokens=1500)) as reply:
        for event in events(reply):
            pieces.append(event if event == "[DONE]" else event["choices"][0]["text"])
            if len(pieces) == 3:
                after_a_while()
    return "".join(pieces)


def test_a_machine_is_cut_off_and_one_that_joins_takes_its_place(cluster, server):
    expected = [stream(server, prompt) for prompt in PROMPTS]
    lost, joiner = cluster.first, cluster.add()
    engines = lost.engines
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        # Were the machine not to hold a stream when it is lost, the test would prove nothing.
        engines[0].suspend()
        running = [pool.submit(stream, server, prompt) for prompt in PROMPTS]
        wait_for(lambda: any(r["open"] for r in replicas(server) if r["host"] == lost.name))
        engines[0].resume()
        lost.cut_off()
        assert [each.result() for each in running] == expected
    assert f"its machine, {lost.name}, was silent" in server.log
    assert_all_end(engines)
    wait_for(lambda: hosts(server) == [cluster.second.name, joiner.name], START_TIMEOUT_S)


def test_an_engines_fault_reaches_the_head_and_the_rest_end_with_the_server(cluster, server):
    engines = [engine for machine in cluster.machines.values() for engine in machine.engines]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(server.complete, max_tokens=POISON)
        wait_for(lambda: any("ValueError: poisoned" in r["last_fault"] for r in replicas(server)))
        server.process.kill()
    assert len(engines) == 2
    assert_all_end(engines)
