"""How long a swap takes, with three models and memory for one.

One client asks for each model in turn, and then several ask at random for --seconds. It fails if a
request fails or has another model's text, or if memory grows by over 5%. A --config must leave room
for only one engine. Its three models have the same weights, so their texts are not compared.
"""

import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from common import run, seconds_of

from models import make_tiny_model

MODELS, CLIENTS, ALLOWED_GROWTH = "abc", 6, 0.05


def main(lab, swaps=12, seconds=60):
    def ask(name, tokens=16):
        reply = server.post("/v1/completions", body | {"model": name, "max_tokens": tokens})
        return reply.raise_for_status().json()["choices"][0]["text"]

    def ask_at_random(seed):
        rng, waits = random.Random(seed), []
        while (began := time.monotonic()) < deadline:
            name = rng.choice(MODELS)
            assert ask(name) == expected[name] or not lab.is_tiny
            waits.append(time.monotonic() - began)
            time.sleep(rng.random() / 5)
        return waits

    configs = [lab.config.with_engine(served_model_name=[name]) for name in MODELS]
    for seed, name in enumerate(MODELS if lab.is_tiny else ""):
        model = make_tiny_model(lab.folder / name, seed=seed)
        configs[seed] = configs[seed].with_engine(model=str(model))
    server = lab.serve(*configs, flags=["--on-demand", *["--max-loaded=1"] * lab.is_tiny])
    body = {"prompt": "Once", "temperature": 0}
    expected = {name: ask(name) for name in MODELS}
    assert len(set(expected.values())) == len(MODELS) or not lab.is_tiny
    before_mb = server.memory_mb()
    waits = [seconds_of(ask, name, 1) for name in (MODELS * swaps)[:swaps]]
    print(f"a swap takes {statistics.median(waits):.2f} s, at worst {max(waits):.2f} s", flush=True)
    deadline = time.monotonic() + seconds
    with ThreadPoolExecutor(CLIENTS) as pool:
        waits = [wait for each in pool.map(ask_at_random, range(CLIENTS)) for wait in each]
    if waits:
        print(
            f"{len(waits)} requests: {statistics.median(waits):.2f} s, at worst {max(waits):.1f} s"
        )
    ask(MODELS[-1])  # memory is read with the same model loaded each time
    print(f"memory went from {before_mb} to {(after_mb := server.memory_mb())} MB")
    assert after_mb <= before_mb * (1 + ALLOWED_GROWTH)


if __name__ == "__main__":
    run(main)
