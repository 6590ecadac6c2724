"""Fair share between two keys, on tsvllm and on `vllm serve` in one run.

The heavy key keeps ten times max_num_seqs requests open. The light key sends one now and then.
Both servers run side by side, take turns, and get the same requests at the same times.

usage: scripts/benchmark fair CONFIG [--seconds 20] [--rounds 3] [--json FILE]
"""

import argparse
import asyncio
import json
import random
import secrets
import sys
from bisect import bisect_left
from dataclasses import replace
from pathlib import Path
from time import perf_counter

from tsvllm.config import load_target
from tsvllm.measure.interrupts import run_interruptibly, stops_as_interrupts
from tsvllm.measure.load.api import Access, Api
from tsvllm.measure.load.client import Client
from tsvllm.measure.load.driver import arrival_times
from tsvllm.measure.load.stats import middle, summarize
from tsvllm.measure.load.workload import Load, Prompt, Workload
from tsvllm.measure.servers.launch import OURS, Launcher, sharing_device

HEAVY_KEY, LIGHT_KEY = secrets.token_hex(16), secrets.token_hex(16)
BATCHES_OPEN = 10


def requests(client, model, workload, args, seed):
    """Without end. Their lengths vary, or all places in the batch would come free at once."""
    rng = random.Random(seed)
    load = Load(1, args.input_len, args.output_len, 1, endpoint="chat")
    while True:
        length = rng.randint(args.output_len // 2, args.output_len * 3 // 2)
        prompt = Prompt(workload.words.text(args.input_len, rng), length)
        yield client.encode({"model": model} | workload.body(prompt, load, ignore_eos=True))


def tokens_between(samples, start, end):
    """An event may hold several tokens, so each gets an equal share of its request's."""
    return sum(
        (bisect_left(x.arrivals, end) - bisect_left(x.arrivals, start))
        * (x.output_tokens / len(x.arrivals))
        for x in samples
        if x.error is None
    )


async def one_round(server, workload, batch, args, number):
    # vLLM treats all keys alike, and was given only the one.
    keys = (HEAVY_KEY, LIGHT_KEY if server.name == OURS else HEAVY_KEY)
    heavy, light = (Client(Api(server.api.url, key), args.timeout) for key in keys)
    heavy_requests = requests(heavy, server.model, workload, args, f"heavy {number}")
    light_requests = requests(light, server.model, workload, args, f"light {number}")
    heavy_samples, steady, over = [], asyncio.Event(), asyncio.Event()

    async def keep_one_open():
        while not over.is_set():
            heavy_samples.append(sample := await heavy.send(next(heavy_requests)))
            if len(heavy_samples) >= batch:
                steady.set()
            if sample.error:
                return

    async def send_at(due_s, request):
        await asyncio.sleep(due_s)
        return await light.send(request)

    try:
        await heavy.connect(BATCHES_OPEN * batch)
        load = asyncio.gather(*(keep_one_open() for _ in range(BATCHES_OPEN * batch)))
        await steady.wait()
        start = perf_counter()
        times = arrival_times(args.light, args.light / args.seconds, number)
        probes = asyncio.gather(*(send_at(due, next(light_requests)) for due in times))
        await asyncio.sleep(args.seconds)
        end = perf_counter()
        over.set()
        light_samples, _ = await asyncio.gather(probes, load)
    finally:
        heavy.close()
        light.close()
    everyone = heavy_samples + light_samples
    figures = summarize(light_samples, end - start)
    return {
        "server": server.name,
        "round": number,
        "light_ttft_p50_ms": figures["ttft_p50_ms"],
        "light_ttft_p95_ms": figures["ttft_p95_ms"],
        "tokens_per_s": tokens_between(everyone, start, end) / (end - start),
        "errors": summarize(everyone, end - start)["errors"],
    }


def compare(runs):
    def of(server, key):
        return middle((run for run in runs if run["server"] == server), key)

    ours, theirs = (of(server, "light_ttft_p95_ms") for server in (OURS, "vllm"))
    print(f"The light key's TTFT p95: {ours:,.0f} ms against vllm serve's {theirs:,.0f} ms,")
    print(f"  which is {theirs / ours:.1f} times ours.")
    ours, theirs = (of(server, "tokens_per_s") for server in (OURS, "vllm"))
    print(f"Total tokens/s: {ours:,.0f} against {theirs:,.0f}, a ratio of {ours / theirs:.3f}.")


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("config", help="a YAML file; max_num_seqs is 16 unless it sets one")
    add("--seconds", type=float, default=20, help="measured in each round (20)")
    add("--rounds", type=int, default=3, help="for each server; medians are compared (3)")
    add("--light", type=int, default=20, help="the light key's requests in a round (20)")
    add("--input-len", type=int, default=64, help="tokens in a prompt (64)")
    add("--output-len", type=int, default=128, help="tokens in a reply, give or take half (128)")
    add("--timeout", type=float, default=300, help="seconds for one request or start (300)")
    add("--json", type=Path, help="a file for each round's figures, rewritten as they come")
    return parser.parse_args()


@stops_as_interrupts()
def main():
    args = parse_arguments()
    config = load_target(args.config, {}, {})
    batch = int(config.engine.get("max_num_seqs", 16))
    room = max(config.limits.max_in_flight, 2 * (BATCHES_OPEN * batch + args.light))
    config = replace(config, limits=replace(config.limits, max_in_flight=room))
    config = sharing_device(config.with_engine(max_num_seqs=batch), 2)
    runs = []
    with (
        Launcher(Access(HEAVY_KEY), args.timeout, more_keys=[LIGHT_KEY]) as launcher,
        launcher.running([OURS, "vllm"], config) as (servers, failures),
    ):
        if failures:
            return 1
        workload = Workload().fitted_to(servers[0].count_tokens)
        for number in range(args.rounds):
            for server in servers[:: -1 if number % 2 else 1]:
                runs.append(run_interruptibly(one_round(server, workload, batch, args, number)))
                print(json.dumps(runs[-1]), flush=True)
                if args.json:
                    args.json.write_text(json.dumps(runs, indent=1))
                if runs[-1]["errors"]:
                    launcher.keep_logs = True
                    return 1
        compare(runs)
    return 0


if __name__ == "__main__":
    sys.exit(main())
