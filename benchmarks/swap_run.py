"""What idle models cost, and three models with room for one, under clients that ask at random.

usage: scripts/benchmark swap [SWAPS]

It fails if a request fails or has another model's text, or if memory grows by over 5%.
"""

import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from models import make_tiny_model
from servers import START_TIMEOUT_S, Server, wait_for, write_config

MODELS, CLIENTS, ALLOWED_GROWTH = "abc", 6, 0.05


def ask(server, name):
    body = {"model": name, "prompt": "Once", "max_tokens": 16, "temperature": 0}
    reply = server.post("/v1/completions", body, timeout=START_TIMEOUT_S)
    return reply.json()["choices"][0]["text"] if reply.is_success else f"{reply} {reply.text}"


def memory_mb(server):
    """Always with the same model loaded."""
    ask(server, MODELS[0])
    return server.memory_mb()


def loads(server):
    return server.log.count("starting the engine")


def swap(server, expected, count, outcomes, waits_s):
    target = loads(server) + count

    def client(seed):
        chance = random.Random(seed)
        while loads(server) < target:
            name, began = chance.choice(MODELS), time.monotonic()
            text = ask(server, name)
            waits_s.append(time.monotonic() - began)
            outcomes["right" if text == expected[name] else text] += 1
            time.sleep(chance.random() / 5)

    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(client, range(target, target + CLIENTS)))


def run(server, swaps):
    expected, alone_s = {}, []
    for name in MODELS * 3:
        began = time.monotonic()
        expected[name] = ask(server, name)
        alone_s.append(round(time.monotonic() - began, 1))
    print(f"one client that asks for each in turn waits {alone_s} s")
    assert len(set(expected.values())) == len(MODELS), expected
    outcomes, waits_s, sizes = Counter(), [], [memory_mb(server)]
    first = loads(server)
    print(f"with each model loaded once: {sizes[0]} MB")
    while (done := loads(server) - first) < swaps:
        swap(server, expected, min(5, swaps - done), outcomes, waits_s)
        sizes.append(memory_mb(server))
        print(f"after {loads(server) - first} swaps: {sizes[-1]} MB", flush=True)
    growth = sizes[-1] / sizes[0] - 1
    print(dict(outcomes), f"memory grew {growth:.1%}", sep="\n")
    print(f"a request took {statistics.median(waits_s):.2f} s at p50, {max(waits_s):.1f} s at most")
    return int(set(outcomes) != {"right"} or growth > ALLOWED_GROWTH)


def many_beside_one(folder, model):
    for count in (1, 50):
        configs = [write_config(folder / f"m{n}.yaml", model, f"m{n}") for n in range(count)]
        began = time.monotonic()
        with Server(folder / str(count), *configs, "--on-demand") as server:
            wait_for(lambda: "Ready: " in server.output, START_TIMEOUT_S)
            seconds = time.monotonic() - began
            print(f"{count} on demand: ready after {seconds:.1f} s, {server.memory_mb()} MB")


def main(folder, swaps):
    configs = [
        write_config(folder / f"{name}.yaml", make_tiny_model(folder / name, seed=seed), name)
        for seed, name in enumerate(MODELS)
    ]
    many_beside_one(folder, folder / MODELS[0])
    with Server(folder, *configs, "--on-demand", "--max-loaded", 1) as server:
        return run(server.wait_ready(), swaps)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 30))
