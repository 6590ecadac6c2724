"""Random kills and hang-ups under steady load. Not part of CI: python tests/fault_run.py [SEED]"""

import random
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx

from models import make_tiny_model
from servers import Server, alive, connect, endless, events, wait_for, write_config

CLIENTS, TOKENS, FAULTS, STALL_S = 8, 100, 20, 5


def client(server, index, finished, open_since):
    """Asks over and over for one token of its own, so that another's would show."""
    token = 5000 + index
    word = server.post("/detokenize", {"tokens": [token]}).json()["prompt"]
    body = endless(max_tokens=TOKENS, logit_bias={str(token): 100}, stream=index % 4 > 0)
    outcomes = Counter()
    while not finished.is_set():
        open_since[index] = time.monotonic()
        try:
            outcome = judge(server.post("/v1/completions", body, timeout=30), word)
        except httpx.TimeoutException:
            outcome = "HUNG"
        open_since[index] = float("inf")
        outcomes[outcome] += 1
        time.sleep(0.2 * (outcome != "whole"))
    return outcomes


def judge(reply, word):
    if reply.status_code != 200:
        return f"refused with {reply.json()['error']['code']}"
    streamed = "event-stream" in reply.headers["content-type"]
    *chunks, last = events(reply) if streamed else (reply.json(), "[DONE]")
    text = "".join(chunk["choices"][0]["text"] for chunk in chunks)
    if text.replace(word, ""):
        return "ANOTHER'S TOKENS"
    if last == "[DONE]":
        return "whole" if text == word * TOKENS else "CUT, BUT LOOKS WHOLE"
    return "cut, with an error event" if "error" in last else "CUT, BUT LOOKS WHOLE"


def seconds_until(condition, since):
    wait_for(condition, 300)
    return time.monotonic() - since


def hang_up(server):
    with ExitStack() as leavers:
        for stream in (True, False) * 10:
            leavers.enter_context(connect(server, endless(stream=stream)))
        wait_for(lambda: server.metric("vllm:num_requests_running") >= 20)
    left = time.monotonic()
    dropped = seconds_until(lambda: server.metric("vllm:num_requests_running") <= CLIENTS, left)
    return {"engine dropped them": dropped}


def kill(server, fault, open_since):
    engine = server.engine
    act = {"kill engine": engine.kill, "freeze engine": engine.suspend}.get(
        fault, server.worker.kill
    )
    at = time.monotonic()
    act()
    times = {"open requests ended": seconds_until(lambda: min(open_since) > at, at)}
    times["old engine gone"] = seconds_until(lambda: not alive(engine), at)
    wait_for(lambda: server.health() == 503)
    return times | {"serving again": seconds_until(lambda: server.health() == 200, at)}


def main(folder, rng):
    model = make_tiny_model(folder / "model", max_length=32768)
    config = write_config(folder / "c.yaml", model, handler={"limits": {"engine_stall_s": STALL_S}})
    finished, open_since = threading.Event(), [float("inf")] * CLIENTS
    figures = defaultdict(list)
    with Server(folder, config) as server, ThreadPoolExecutor(CLIENTS) as pool:
        server.wait_ready()
        clients = [pool.submit(client, server, i, finished, open_since) for i in range(CLIENTS)]
        try:
            faults = ["kill engine", "kill worker", "hang up", "freeze engine"]
            for fault in rng.choices(faults, [3, 3, 3, 1], k=FAULTS):
                time.sleep(rng.uniform(1, 4))
                times = hang_up(server) if fault == "hang up" else kill(server, fault, open_since)
                for name, seconds in times.items():
                    figures[fault, name].append(seconds)
                print(
                    fault, {name: round(seconds, 2) for name, seconds in times.items()}, flush=True
                )
        finally:
            finished.set()
        outcomes = sum((each.result() for each in clients), Counter())
        healthy = server.health() == 200 and server.complete().is_success
    for (fault, name), values in sorted(figures.items()):
        middle = statistics.median(values)
        print(f"{fault} ({len(values)}): {name} after {middle:.2f} s, at worst {max(values):.2f} s")
    print(dict(outcomes), f"healthy at the end: {healthy}")
    return 0 if healthy and not any(map(str.isupper, outcomes)) else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch), random.Random(int(sys.argv[1]) if sys.argv[1:] else 0)))
