"""What a heavy load does to a light user, on tsvllm and then on `vllm serve`.

The heavy load is another key that keeps ten times max_num_seqs requests open. With --batch it is a
batch, and `vllm serve` gets those requests from twice max_num_seqs clients, as a thread pool would
send them. The light user sends --light requests at random times within --seconds.
"""

import asyncio
import random
import secrets
import time
from contextlib import closing
from dataclasses import replace
from functools import partial

from common import run, submit_batch

from tsvllm.measure.interrupts import run_interruptibly
from tsvllm.measure.load.client import Access, Client
from tsvllm.measure.load.driver import drive
from tsvllm.measure.load.workload import Load, Prompt, Workload
from tsvllm.measure.report.page import run_line

HEAVY_KEY, LIGHT_KEY = secrets.token_hex(16), secrets.token_hex(16)


def bodies(load, seed):
    """Their lengths vary, or all requests in the engine would end at once."""
    rng, workload, tokens = random.Random(seed), Workload(), load.output_len
    texts = (workload.words.text(load.input_len, rng) for _ in range(load.requests))
    prompts = (Prompt(text, rng.randint(tokens // 2, tokens * 3 // 2)) for text in texts)
    return [workload.body(prompt, load, ignore_eos=True) for prompt in prompts]


async def measure(server, model, light, heavy, as_batch, seconds):
    async def apply(load, key, seed):
        with closing(Client(server.url, Access(key, model))) as client:
            return await drive(client, bodies(load, seed), load, seed=0)

    async def beside(work):
        """What the work returns, and the server's tokens a second while it runs."""
        count = partial(asyncio.to_thread, server.metric, "vllm:generation_tokens_total")
        before, began, result = await count(), time.monotonic(), await work
        return result, (await count() - before) / (time.monotonic() - began)

    await apply(light, LIGHT_KEY, "warm-up")
    alone = await apply(light, LIGHT_KEY, "alone")
    if as_batch:
        whole = {"model": model, "stream": False, "stream_options": None}
        submit_batch(server, [body | whole for body in bodies(heavy, "heavy")])
    sending = asyncio.ensure_future(
        asyncio.Event().wait() if as_batch else apply(heavy, HEAVY_KEY, "")
    )
    await asyncio.sleep(seconds)  # a batch holds back for a while after any user's request
    _, own_speed = await beside(asyncio.sleep(seconds / 2))
    shared, speed = await beside(apply(light, LIGHT_KEY, "beside"))
    assert sending.cancel(), "the heavy load ended too soon; raise --heavy"
    assert not (alone["errors"] or shared["errors"]), (alone["errors"], shared["errors"])
    print(f"  the light user alone: {run_line(alone)}\n  beside the load: {run_line(shared)}")
    print(f"  all tokens/s: {own_speed:,.0f} without the light user, {speed:,.0f} with", flush=True)


def main(lab, batch=False, seconds=10, light=20, heavy=20_000, input_len=64, output_len=128):
    slots = int(lab.config.engine.get("max_num_seqs", 16))
    config = replace(lab.config, limits=replace(lab.config.limits, max_in_flight=2**20))
    config = config.with_engine(max_num_seqs=slots)
    light_load = Load(None, input_len, output_len, light, light / seconds, "chat")
    heavy_load = Load(slots * (2 if batch else 10), input_len, output_len, heavy, None, "chat")
    loads = config.served_names[0], light_load, heavy_load
    with lab.serve(config, env={"VLLM_API_KEY": f"{HEAVY_KEY},{LIGHT_KEY}"}, key=HEAVY_KEY) as ours:
        print("tsvllm")
        run_interruptibly(measure(ours, *loads, batch, seconds))
    print("vllm serve")
    run_interruptibly(measure(lab.vllm_serve(config), *loads, False, seconds))


if __name__ == "__main__":
    run(main)
