"""Random kills and freezes under steady load. Each reply must equal the undisturbed one.

usage: scripts/benchmark fault [engine|replica|worker] [FAULTS] [SEED]
With `replica` there are two replicas, whose engines are killed. With `worker`, their workers are.
The prompts repeat and overlap, as real ones do.
"""

import json
import random
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import httpx
import psutil

from models import make_tiny_model
from servers import Server, alive, endless, events, wait_for, write_config

CLIENTS, TOKENS, STALL_S = 8, 300, 5
SHARED = "The same long start, as of a system prompt. " * 30
CUT = "begun stream cut, with an error event"


def ask(server, index, gaps):
    """The reply's text, and what went wrong if anything did. One client in four asks whole."""
    prompt = f"{SHARED}Story number {index % 3}"
    body = endless(max_tokens=TOKENS, prompt=prompt, stream=index % 4 > 0)
    try:
        with server.http.stream("POST", "/v1/completions", json=body) as reply:
            if reply.status_code != 200:
                return "", f"REFUSED WITH {reply.status_code}"
            whole = None if body["stream"] else (json.loads(reply.read()), "[DONE]")
            *chunks, last = whole or timed(events(reply), gaps)
    except httpx.TransportError:
        return "", "HUNG OR RESET"
    text = "".join(chunk["choices"][0]["text"] for chunk in chunks)
    if last == "[DONE]":
        return text, None
    return text, CUT if chunks and "error" in last else "CUT WITH NO TEXT OR NO ERROR"


def timed(stream, gaps):
    """Notes the longest wait between two events."""
    times = []
    for event in stream:
        times.append(time.monotonic())
        yield event
    gaps.append(max((b - a for a, b in pairwise(times)), default=0))


def client(server, index, expected, finished, gaps):
    outcomes = Counter()
    while not finished.is_set():
        text, problem = ask(server, index, gaps)
        outcomes[problem or ("same" if text == expected else "DIFFERS")] += 1
    return outcomes


def strike(server, fault, replicas, rng):
    """Seconds until every replica serves again."""
    if fault == "kill worker":
        workers = server.admin.get("/models/tiny").json()[0]["workers"]
        victim = psutil.Process(rng.choice(workers)["pid"])
    else:
        victim = rng.choice(server.engines)
    began = time.monotonic()
    victim.suspend() if fault == "freeze engine" else victim.kill()
    wait_for(lambda: not alive(victim) and server.metric("tsvllm_ready_replicas") < replicas)
    wait_for(lambda: server.metric("tsvllm_ready_replicas") == replicas)
    return time.monotonic() - began


def main(folder, target="engine", count=20, seed=0):
    rng, replicas = random.Random(int(seed)), 1 if target == "engine" else 2
    kinds = {"worker": ["kill worker"], "replica": ["kill engine"]}.get(
        target, ["kill engine"] * 3 + ["freeze engine"]
    )
    model = make_tiny_model(folder / "model")
    settings = {"top": {"minWorkers": replicas}, "handler": {"limits": {"engine_stall_s": STALL_S}}}
    config = write_config(folder / "c.yaml", model, **settings)
    finished, pauses, sizes, gaps = threading.Event(), defaultdict(list), [], []
    with Server(folder, config) as server, ThreadPoolExecutor(CLIENTS) as pool:
        wait_for(lambda: server.wait_ready().metric("tsvllm_ready_replicas") == replicas)
        expected = [ask(server, index, [])[0] for index in range(CLIENTS)]
        clients = [
            pool.submit(client, server, *each, finished, gaps) for each in enumerate(expected)
        ]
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
    print(f"the longest pause in a begun stream: {max(gaps):.2f} s")
    print(dict(outcomes))
    return 0 if outcomes.keys() <= ({"same", CUT} if target == "worker" else {"same"}) else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch), *sys.argv[1:]))
