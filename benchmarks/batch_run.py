"""A batch's speed beside `vllm run-batch`, and what it does to a light user beside `vllm serve`.

alone:    lines that share nothing.
prefixes: a shuffled file of questions on documents that are three times the cache together.
light:    a light user with nobody else, and beside endless such lines. `vllm serve` gets those
          from as many clients as twice max_num_seqs, as a thread pool would send them.

Our time runs from the upload to the download. The peer's leaves out its start and reading its file.

usage: scripts/benchmark batch CONFIG [--parts alone,prefixes,light] [--json FILE]
"""

import argparse
import asyncio
import json
import os
import random
import sys
import tempfile
import time
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

import httpx

from tsvllm.config import load_target
from tsvllm.config.shape import read_shape
from tsvllm.config.text import size
from tsvllm.measure.interrupts import run_interruptibly, stops_as_interrupts
from tsvllm.measure.load.api import Access
from tsvllm.measure.load.client import Client
from tsvllm.measure.load.driver import arrival_times
from tsvllm.measure.load.stats import summarize
from tsvllm.measure.load.workload import Words
from tsvllm.measure.servers import pipe
from tsvllm.measure.servers.launch import OURS, Launcher, sharing_device, stop

CHAT = "/v1/chat/completions"
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
QUESTIONS = 4  # on each document


def body(args, text, tokens):
    messages = [{"role": "user", "content": text}]
    return {"model": args.model, "messages": messages, "max_tokens": tokens, "ignore_eos": True}


def unshared(args, count, seed):
    """Their lengths vary, or all places in the engine would come free at once."""
    rng, output = random.Random(seed), args.output_len
    lengths = (rng.randint(output // 2, output * 3 // 2) for _ in range(count))
    return [body(args, args.words.text(args.input_len, rng), tokens) for tokens in lengths]


def on_documents(args, seed):
    rng = random.Random(seed)
    count = 3 * args.cache_tokens // args.document_len
    documents = [args.words.text(args.document_len, rng) for _ in range(count)]
    bodies = [body(args, text + args.words.text(16, rng), 8) for text in documents * QUESTIONS]
    return rng.sample(bodies, len(bodies))


def as_file(bodies):
    lines = (
        {"custom_id": str(n), "method": "POST", "url": CHAT, "body": b}
        for n, b in enumerate(bodies)
    )
    return "".join(json.dumps(line) + "\n" for line in lines)


def call(server, method, path, **options):
    return server.http.request(method, path, **options).raise_for_status()


def submit(server, text):
    file = call(
        server, "POST", "/v1/files", data={"purpose": "batch"}, files={"file": text.encode()}
    )
    asked = {"input_file_id": file.json()["id"], "endpoint": CHAT, "completion_window": "24h"}
    return call(server, "POST", "/v1/batches", json=asked).json()["id"]


def wait_for_end(server, id):
    while True:
        batch = call(server, "GET", f"/v1/batches/{id}").json()
        if batch["status"] in ("completed", "failed", "cancelled"):
            return batch
        time.sleep(0.1)


def run_ours(server, text):
    began = time.perf_counter()
    batch = wait_for_end(server, submit(server, text))
    output = call(server, "GET", f"/v1/files/{batch['output_file_id']}/content").content
    return time.perf_counter() - began, output


def run_peer(peer, text):
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        source.write_text(text)
        pipe.send(peer.process.stdin, [str(source), str(output)])
        return pipe.receive(peer, "vllm run-batch"), output.read_bytes()


def race(ours, peer, bodies, number=0):
    figures, text = {"lines": len(bodies)}, as_file(bodies)
    runs = [(OURS, run_ours, ours), ("run-batch", run_peer, peer)]
    for name, run, server in runs[:: -1 if number % 2 else 1]:
        seconds, output = run(server, text)
        usage = [json.loads(line)["response"]["body"]["usage"] for line in output.splitlines()]
        assert sum(u["completion_tokens"] for u in usage) == sum(b["max_tokens"] for b in bodies)
        cached = sum((u["prompt_tokens_details"] or {}).get("cached_tokens", 0) for u in usage)
        share = cached / sum(u["prompt_tokens"] for u in usage)
        figures[name] = {"seconds": round(seconds, 2), "cached": round(share, 3)}
    return figures | {"speed_ratio": figures["run-batch"]["seconds"] / figures[OURS]["seconds"]}


@asynccontextmanager
async def as_batch(server, bodies, _):
    id = submit(server, as_file(bodies))
    yield
    call(server, "POST", f"/v1/batches/{id}/cancel")  # refused if the lines ran out too soon
    wait_for_end(server, id)


@asynccontextmanager
async def from_thread_pool(server, bodies, clients):
    limits, left = httpx.Limits(max_connections=None), iter(bodies)
    async with httpx.AsyncClient(base_url=server.api.url, limits=limits, timeout=None) as http:

        async def keep_one_open():
            for each in left:
                (await http.post(CHAT, json=each)).raise_for_status()

        load = asyncio.gather(*(keep_one_open() for _ in range(clients)))
        yield
        assert not load.done() and next(left, None), "the lines ran out too soon, or one failed"
        load.cancel()
        await asyncio.gather(load, return_exceptions=True)


async def tokens_so_far(server):
    lines = (await asyncio.to_thread(call, server, "GET", "/metrics")).text.splitlines()
    counters = [line for line in lines if line.startswith("vllm:generation_tokens_total")]
    return sum(float(line.split()[-1]) for line in counters), time.perf_counter()


async def light_user(server, args, seed):
    client, rng = Client(server.api, args.timeout), random.Random(seed)

    async def send_at(due_s):
        asked = body(args, args.words.text(args.input_len, rng), args.light_output_len)
        await asyncio.sleep(due_s)
        return await client.send(client.encode(asked | STREAMED))

    try:
        times = arrival_times(args.light, args.light / args.seconds, 1)
        return summarize(await asyncio.gather(*map(send_at, times)), args.seconds)
    finally:
        client.close()


async def beside(server, args):
    """The work's own speed comes first, since a batch holds back for a while after any user."""
    load = as_batch if server.name == OURS else from_thread_pool
    async with load(server, unshared(args, 20 * args.lines, "load"), 2 * args.max_num_seqs):
        await asyncio.sleep(args.seconds / 2)
        first, start = await tokens_so_far(server)
        await asyncio.sleep(args.seconds / 2)
        second, middle = await tokens_so_far(server)
        shared = await light_user(server, args, "beside")
        third, end = await tokens_so_far(server)
    await asyncio.sleep(1)
    alone = await light_user(server, args, "alone")
    assert not (shared["errors"] or alone["errors"]), (shared["errors"], alone["errors"])
    own_speed = (second - first) / (middle - start)
    speed = (third - second - shared["output_tokens"]) / (end - middle)
    figures = {
        "server": server.name,
        "own_tokens_per_s": own_speed,
        "speed_kept": speed / own_speed,
    }
    for name in ("ttft_p95_ms", "tpot_p95_ms"):
        ratio = shared[name] / alone[name]
        figures[name] = {"alone": alone[name], "beside": shared[name], "ratio": ratio}
    return figures


def measure(args, servers, peer):
    ours = servers[0]
    if peer:
        race(ours, peer, unshared(args, args.max_num_seqs // 4, "warm-up"))
    for number in range(args.rounds):
        if "alone" in args.parts:
            yield {"part": "alone"} | race(ours, peer, unshared(args, args.lines, number), number)
        if "prefixes" in args.parts:
            yield {"part": "prefixes"} | race(ours, peer, on_documents(args, number), number)
    for server in servers if "light" in args.parts else ():
        yield {"part": "light"} | run_interruptibly(beside(server, args))


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("config", help="a YAML file that sets max_num_seqs and kv_cache_memory_bytes")
    add("--parts", default="alone,prefixes,light")
    add("--rounds", type=int, default=1, help="of alone and prefixes (1)")
    add("--lines", type=int, default=512, help="in the file of `alone` (512)")
    add("--input-len", type=int, default=128, help="tokens in a prompt (128)")
    add("--output-len", type=int, default=128, help="tokens in a reply, give or take half (128)")
    add("--document-len", type=int, default=2048, help="tokens in a shared prefix (2048)")
    add("--light", type=int, default=12, help="the light user's requests (12)")
    add("--light-output-len", type=int, default=32, help="tokens in each of their replies (32)")
    add("--seconds", type=float, default=6, help="over which they are sent (6)")
    add("--timeout", type=float, default=300, help="seconds for one request or start (300)")
    add("--json", type=Path, help="a file for the figures, rewritten as they come")
    return parser.parse_args()


@stops_as_interrupts()
def main():
    args = parse_arguments()
    config = sharing_device(load_target(args.config, {}, {}), 3)
    value_bytes = 4 if config.engine.get("dtype") == "float32" else 2
    token_bytes = value_bytes * read_shape(config).kv_values_per_token
    args.cache_tokens = size(config.engine["kv_cache_memory_bytes"]) // token_bytes
    args.max_num_seqs, args.model = config.engine["max_num_seqs"], config.served_names[0]
    folders = [str(Path(__file__).absolute().parent), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    with Launcher(Access(), args.timeout) as launcher, ExitStack() as stack:
        if peer := args.parts != "light" and launcher.child("run-batch", config, "batch_peer"):
            stack.callback(stop, [peer])
        names = [OURS, "vllm"] if "light" in args.parts else [OURS]
        servers, failures = stack.enter_context(launcher.running(names, config))
        if failures:
            return 1
        if peer:
            pipe.receive(peer, "Waiting for vllm run-batch")
        for server in servers:
            server.http = stack.enter_context(httpx.Client(base_url=server.api.url, timeout=60))
        args.words, results = Words.fitted(servers[0].count_tokens), []
        for figures in measure(args, servers, peer):
            results.append(figures)
            print(json.dumps(figures), flush=True)
            if args.json:
                args.json.write_text(json.dumps(results, indent=1))
    return 0


if __name__ == "__main__":
    sys.exit(main())
