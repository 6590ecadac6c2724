"""`--ray`, on machines that are namespaces of this one (`tests/support/cluster.py`).

usage: scripts/benchmark cluster faults [LOSSES] [SEED]   two replicas on three machines
       scripts/benchmark cluster speed [ROUNDS]           a remote engine beside a local one
       scripts/benchmark cluster head [REPLICAS]          what simulated engines cost the head

`speed` runs Ray Serve LLM too, if RAY_SERVE_PYTHON names a Python that has it.
"""

import itertools
import json
import os
import random
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import yaml

from cluster import ADDRESS, Cluster
from models import make_tiny_model
from servers import (
    ROOT,
    START_TIMEOUT_S,
    Process,
    Server,
    assert_all_end,
    endless,
    events,
    free_ports,
    wait_for,
    write_config,
)

OPENING = "Once upon a time, in a town by the sea, there lived an old clockmaker. " * 20
PROMPTS = [OPENING, OPENING, OPENING + "One day", OPENING + "One night"]
LOSSES = ("kill", "freeze", "cut_off")
UNDO = {"freeze": "thaw", "cut_off": "reconnect"}


def serve(folder, model, cluster=None, replicas=1, **engine):
    config = write_config(folder / "c.yaml", model, top={"minWorkers": replicas}, **engine)
    flags = ["--ray", ADDRESS] if cluster else []
    return Server(
        folder, config, *flags, env=cluster.env if cluster else {"VLLM_HOST_IP": "127.0.0.1"}
    )


def hosts(server):
    replicas = server.wait_ready().status()["models"][0]["workers"]
    return [each["host"] for each in replicas if each["state"] == "ready"]


def ask(server, prompt, tokens):
    """The text, or else what went wrong, and the times of the request and of each event."""
    pieces, times = [], [time.monotonic()]
    body = endless(model="tiny", prompt=prompt, max_tokens=tokens)
    try:
        with server.stream("/v1/completions", body) as reply:
            for event in events(reply.raise_for_status()):
                times.append(time.monotonic())
                pieces.append(event if event == "[DONE]" else event["choices"][0]["text"])
    except (httpx.HTTPError, KeyError) as error:
        return f"FAILED: {error!r}", times
    return "".join(pieces), times


def faults(folder, model, cluster, count=21, seed=0):
    rng, finished = random.Random(seed), threading.Event()
    outcomes, gaps, pauses = Counter(), [], defaultdict(list)

    def client(prompt, expected):
        while not finished.is_set():
            text, times = ask(server, prompt, 300)
            outcomes["same" if text == expected else f"DIFFERS: {text[-200:]}"] += 1
            gaps.append(max(b - a for a, b in itertools.pairwise([*times, time.monotonic()])))

    for machine in [cluster.add() for _ in range(3)]:
        machine.wait_until_joined()
    with serve(folder, model, cluster, 2) as server, ThreadPoolExecutor(len(PROMPTS)) as pool:
        wait_for(lambda: len(hosts(server)) == 2, START_TIMEOUT_S)
        expected = [ask(server, prompt, 300)[0] for prompt in PROMPTS]
        assert all(text.endswith("[DONE]") for text in expected), expected
        clients = [pool.submit(client, *each) for each in zip(PROMPTS, expected, strict=True)]
        try:
            for loss in itertools.islice(itertools.cycle(rng.sample(LOSSES, 3)), count):
                time.sleep(rng.uniform(1, 3))
                gaps.clear()
                noticed_s, back_s = lose(server, cluster, rng.choice(hosts(server)), loss)
                pauses[loss].append(max(gaps))
                said = f"noticed in {noticed_s:.1f} s, longest pause {max(gaps):.1f} s"
                print(f"{loss}: {said}, two replicas again after {back_s:.0f} s", flush=True)
        finally:
            finished.set()
        for each in clients:
            each.result()
    print({loss: round(max(values), 1) for loss, values in pauses.items()}, dict(outcomes))
    return int(set(outcomes) != {"same"})


def lose(server, cluster, name, loss):
    """Seconds until the loss is noticed, and until it is made good. A new machine then joins."""
    machine = cluster.machines[name]
    engines, began = machine.engines, time.monotonic()
    getattr(machine, loss)()
    wait_for(lambda: name not in hosts(server))
    noticed_s = time.monotonic() - began
    if loss in UNDO:  # whatever it still has to say must be ignored
        getattr(machine, UNDO[loss])()
    assert_all_end(engines)
    machine.kill()
    wait_for(lambda: len(hosts(server)) == 2, START_TIMEOUT_S)
    back_s = time.monotonic() - began
    cluster.add().wait_until_joined()
    return noticed_s, back_s


def tokens_per_s(server, streams, tokens):
    """The replies are not parsed, so that the client takes little from the server."""

    def read(number):
        body = endless(model="tiny", prompt=f"Story {number}", max_tokens=tokens)
        with server.stream("/v1/completions", body) as reply:
            assert reply.read().endswith(b"[DONE]\n\n")

    began = time.monotonic()
    with ThreadPoolExecutor(streams) as pool:
        list(pool.map(read, range(streams)))
    return streams * tokens / (time.monotonic() - began)


def ray_serve(python, folder, model, cluster):
    config = yaml.safe_load(write_config(folder / "c.yaml", model).read_text())
    options, port = json.dumps(config["handler"]["vllm_engine_config"]), free_ports()
    env = {"RAY_worker_niceness": "0", "RAY_USAGE_STATS_ENABLED": "0", "VLLM_PLUGINS": ""}
    command = [python, ROOT / "benchmarks/ray_serve_peer.py", port, options]
    peer = cluster.enter_context(Process(command, folder, port, cluster.env | env))
    wait_for(lambda: "The peer serves." in peer.output, what=lambda: peer.output[-3000:])
    return peer


def speed(folder, model, cluster, rounds=6):
    cluster.add().wait_until_joined()
    with serve(folder / "a", model) as local, serve(folder / "b", model, cluster) as remote:
        servers = {"local": local.wait_ready(), "remote": remote.wait_ready()}
        if python := os.environ.get("RAY_SERVE_PYTHON"):
            servers["Ray Serve LLM"] = ray_serve(python, folder / "c", model, cluster)
        speeds, firsts = defaultdict(list), defaultdict(list)
        for _, (name, server) in itertools.product(range(rounds + 1), servers.items()):
            speeds[name].append(tokens_per_s(server, 32, 128))
            starts = (ask(server, "Once", 1)[1] for _ in range(30))
            firsts[name].append(statistics.median(1000 * (t[1] - t[0]) for t in starts))
    for name in servers:  # the first round is for warming up
        rates, ttft = speeds[name][1:], statistics.median(firsts[name][1:])
        spread = f"{min(rates):.0f} to {max(rates):.0f}"
        print(f"{name}: {statistics.median(rates):.0f} tokens/s ({spread}), TTFT {ttft:.1f} ms")


def head(folder, model, cluster, replicas=4, streams=64, tokens=400):
    cluster.env["PYTHONPATH"] = f"{ROOT / 'tests/support'}:{ROOT / 'handler'}"
    cluster.add(engines=replicas).wait_until_joined()
    with serve(folder, model, cluster, replicas, worker_cls="idle_worker.IdleWorker") as server:
        wait_for(lambda: len(hosts(server)) == replicas, START_TIMEOUT_S)
        tokens_per_s(server, streams, 10)
        before = server.cpu_s()
        time.sleep(10)
        idle, before = (server.cpu_s() - before) / 10, server.cpu_s()
        rate = tokens_per_s(server, streams * replicas, tokens)
        each_us = 1e6 * (server.cpu_s() - before) / (streams * replicas * tokens)
        memory_mb = server.memory_mb()
    print(f"{replicas} replicas: {memory_mb:.0f} MB and {idle:.1%} of a core when idle")
    print(f"{rate:.0f} tokens/s, at {each_us:.0f} microseconds of the head's CPU each")


if __name__ == "__main__":
    run = {each.__name__: each for each in (faults, speed, head)}[sys.argv[1]]
    scratch = Path(tempfile.mkdtemp(prefix="tsvllm-cluster-"))
    print(f"logs: {scratch}")
    tiny = make_tiny_model(scratch / "model")
    with Cluster() as machines:
        sys.exit(run(scratch, tiny, machines, *map(int, sys.argv[2:])))
