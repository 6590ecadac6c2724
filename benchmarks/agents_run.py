"""Agents whose conversations outgrow the KV cache, on tsvllm and on vLLM in one run.

A row is AGENTS,TURNS,PEER... The peer `default` is vLLM as it comes. `tuned` also has a host cache
and the admission window. A light user sends a short request now and then beside the agents.

usage: scripts/benchmark agents CONFIG --row 30,450,default,tuned [--row ...] [--json FILE]
"""

import argparse
import asyncio
import json
import random
import sys
from pathlib import Path

from tsvllm.config import load_target
from tsvllm.measure.interrupts import run_interruptibly, stops_as_interrupts
from tsvllm.measure.load import tasks
from tsvllm.measure.load.api import Access
from tsvllm.measure.load.client import Client
from tsvllm.measure.load.driver import drive
from tsvllm.measure.load.stats import summarize
from tsvllm.measure.load.workload import TASKS, Load, Prompt, Workload
from tsvllm.measure.servers.launch import OURS, Launcher

LIGHT = Load(1, 64, 16, 1, endpoint="chat")
FIGURES = ("turns_per_s", "task_p95_ms", "ttft_p50_ms", "ttft_p95_ms", "duration_s", "errors")


async def measure(server, workload, load, draw, args):
    client, rng, light = Client(server.api, args.timeout), random.Random(draw), []

    def encode(body):
        return client.encode({"model": server.model} | body)

    async def light_user():
        while True:
            await asyncio.sleep(rng.uniform(0, 2 * args.light_pause))
            prompt = Prompt(workload.words.text(LIGHT.input_len, rng))
            body = workload.body(prompt, LIGHT, ignore_eos=True)
            light.append(asyncio.ensure_future(client.send(encode(body))))

    requests = list(map(encode, tasks.bodies(workload, load, draw)))
    sending = asyncio.ensure_future(light_user())
    try:
        run = await drive(client.send, requests, load, workload.seed)
        sending.cancel()
        of_light = summarize(await asyncio.gather(*light), 1)
    finally:
        client.close()
    return {
        "cached": run["cached_tokens"] / max(1, run["input_tokens"]),
        **{key: run[key] for key in FIGURES},
        **{f"light_{key}": of_light[key] for key in ("ttft_p50_ms", "ttft_p95_ms", "errors")},
    }


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("config", help="a YAML file that sets kv_cache_memory_bytes")
    add("--row", action="append", required=True, type=lambda text: text.split(","))
    add("--front-end", default="vllm", choices=["vllm", "vllm-rust"], help="of the peers (vllm)")
    add("--host-cache-gb", type=float, help="of `tuned`; give the size that our log names")
    add("--input-len", type=int, default=4000, help="tokens in a task, on average (4000)")
    add("--output-len", type=int, default=48, help="tokens in a reply, on average (48)")
    add("--pause", type=float, default=0.2, help="seconds for a tool, on average (0.2)")
    add("--light-pause", type=float, default=1, help="seconds between the light user's asks (1)")
    add("--warmup", type=int, default=600, help="short requests that go first (600)")
    add("--timeout", type=float, default=300, help="seconds for one request or start (300)")
    add("--json", type=Path, help="a file for the figures, rewritten as they come")
    return parser.parse_args()


@stops_as_interrupts()
def main():
    args = parse_arguments()
    config, results = load_target(args.config, {}, {}), []
    options = {"kv_offloading_size": args.host_cache_gb, "cache_aware_admission_window": 256}
    peers = {peer: f"{args.front_end}+{peer}" for row in args.row for peer in row[2:]}
    own = {f"{args.front_end}+tuned": config.with_engine(**options)}
    with (
        Launcher(Access(), args.timeout) as launcher,
        launcher.running([OURS, *peers.values()], config, own=own) as (started, failures),
    ):
        if failures:
            return 1
        servers = {server.name.rpartition("+")[2]: server for server in started}
        print(*(x for x in started[0].child.log.read_text().splitlines() if "host" in x), sep="\n")
        workload = Workload().fitted_to(started[0].count_tokens)
        for server in started:  # compiles the kernels, and the Java of our front end
            for load in (
                Load(16, 16, 2, args.warmup, endpoint="chat"),
                Load(2, args.input_len, 8, 4),
            ):
                server.apply(load, workload.bodies(load, "warm-up"))
        for number, (agents, turns, *against) in enumerate(args.row, 1):
            shape = (int(agents), args.input_len, args.output_len, int(turns))
            load = Load(*shape, endpoint=TASKS, pause_s=args.pause)
            for name in (OURS, *against):
                measuring = measure(servers[name], workload, load, str(number), args)
                results.append({"row": number, "agents": load.clients, "server": name})
                results[-1] |= run_interruptibly(measuring)
                print(json.dumps(results[-1]), flush=True)
                if args.json:
                    args.json.write_text(json.dumps(results, indent=1))
                if results[-1]["errors"]:
                    launcher.keep_logs = True
                    return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
