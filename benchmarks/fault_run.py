"""Random kills and freezes under steady load. Each reply must equal the undisturbed one.

usage: scripts/benchmark fault [engine|worker] [FAULTS] [SEED]
With `worker`, there are two replicas, and their workers are killed.
"""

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
import psutil

from models import make_tiny_model
from servers import SPAWN, Server, alive, endless, events, wait_for, write_config

CLIENTS, TOKENS, STALL_S = 8, 100, 5
CUT = "begun stream cut, with an error event"


def ask(server, index):
    """The reply's text, and what went wrong if anything did. One client in four asks whole."""
    body = endless(max_tokens=TOKENS, prompt=f"Story number {index}", stream=index % 4 > 0)
    try:
        reply = server.post("/v1/completions", body)
    except httpx.TransportError:
        return "", "HUNG OR RESET"
    if reply.status_code != 200:
        return "", f"REFUSED WITH {reply.status_code}"
    *chunks, last = events(reply) if body["stream"] else (reply.json(), "[DONE]")
    text = "".join(chunk["choices"][0]["text"] for chunk in chunks)
    if last == "[DONE]":
        return text, None
    return text, CUT if chunks and "error" in last else "CUT WITH NO TEXT OR NO ERROR"


def client(server, index, expected, finished):
    outcomes = Counter()
    while not finished.is_set():
        text, problem = ask(server, index)
        outcomes[problem or ("same" if text == expected else "DIFFERS")] += 1
    return outcomes


def strike(server, fault, replicas, rng):
    """Seconds until every replica serves again."""
    if fault == "kill worker":
        workers = server.admin.get("/models/tiny").json()[0]["workers"]
        victim = psutil.Process(rng.choice(workers)["pid"])
    else:
        victim = server.engine
    began = time.monotonic()
    victim.suspend() if fault == "freeze engine" else victim.kill()
    wait_for(lambda: not alive(victim) and server.metric("tsvllm_ready_replicas") < replicas)
    wait_for(lambda: server.metric("tsvllm_ready_replicas") == replicas)
    return time.monotonic() - began


def main(folder, target="engine", count=20, seed=0):
    rng, replicas = random.Random(int(seed)), 2 if target == "worker" else 1
    kinds = ["kill worker"] if target == "worker" else ["kill engine"] * 3 + ["freeze engine"]
    model = make_tiny_model(folder / "model")
    settings = {"top": {"minWorkers": replicas}, "handler": {"limits": {"engine_stall_s": STALL_S}}}
    config = write_config(folder / "c.yaml", model, **settings)
    finished, pauses, sizes = threading.Event(), defaultdict(list), []
    with Server(folder, config, env=SPAWN) as server, ThreadPoolExecutor(CLIENTS) as pool:
        wait_for(lambda: server.wait_ready().metric("tsvllm_ready_replicas") == replicas)
        expected = [ask(server, index)[0] for index in range(CLIENTS)]
        clients = [pool.submit(client, server, *each, finished) for each in enumerate(expected)]
        try:
            for fault in rng.choices(kinds, k=int(count)):
                time.sleep(rng.uniform(1, 4))
                pauses[fault].append(strike(server, fault, replicas, rng))
                sizes += [server.worker.memory_info().rss >> 20] if replicas == 1 else []
                print(f"{fault}: back after {pauses[fault][-1]:.1f} s", flush=True)
        finally:
            finished.set()
        outcomes = sum((each.result() for each in clients), Counter())
        print(f"resumed: {server.metric('tsvllm_resumed_total'):.0f}; the worker's MiB: {sizes}")
    for fault, values in pauses.items():
        middle = statistics.median(values)
        print(f"{fault} ({len(values)}): back after {middle:.1f} s, at worst {max(values):.1f} s")
    print(dict(outcomes))
    return 0 if outcomes.keys() <= ({"same", CUT} if target == "worker" else {"same"}) else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch), *sys.argv[1:]))
