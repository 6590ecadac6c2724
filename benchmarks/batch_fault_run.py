"""A long batch with five kills. Each line must be there once, and memory must stay flat.

usage: scripts/benchmark batch_fault [LINES]
"""

import json
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import psutil

from models import make_tiny_model
from servers import Server, assert_all_end, write_config

KILLS = ["engine", "server", "worker", "server", "engine"]


def write_requests(path, count):
    """Each reply echoes its prompt, which shows that it belongs to its line."""
    with path.open("w") as file:
        for number in range(count):
            prompt = f"Story {number % 7} of line {number}."
            body = {"model": "tiny", "prompt": prompt, "max_tokens": 2, "echo": True}
            line = {"custom_id": str(number), "url": "/v1/completions", "body": body}
            print(json.dumps(line), file=file)


def memory_mib(server):
    processes = {"controller": psutil.Process(server.process.pid), "worker": server.worker}
    processes |= {"java": server.named("org.pytorch.serve")[0], "engine": server.engine}
    return {name: process.memory_info().rss >> 20 for name, process in processes.items()}


def main(folder, count):
    config = write_config(folder / "c.yaml", make_tiny_model(folder / "model", vocabulary=2048))
    write_requests(folder / "in.jsonl", count)
    with ExitStack() as stack:
        server = stack.enter_context(Server(folder, config)).wait_ready()
        began, client = time.monotonic(), server.openai
        file = client.files.create(file=folder / "in.jsonl", purpose="batch")
        batch = client.batches.create(
            input_file_id=file.id, endpoint="/v1/completions", completion_window="24h"
        )
        # Memory is read twice between one kill and the next.
        for step, kill in enumerate([each for k in KILLS for each in (None, k)] + [None, None], 1):
            while not batch.completed_at and batch.request_counts.completed < count * step // 12:
                time.sleep(1)
                batch = client.batches.retrieve(batch.id)
                assert batch.status != "failed" and not batch.request_counts.failed, batch
            done = batch.request_counts.completed
            print(f"{done} lines, MiB: {memory_mib(server)}, kill: {kill}", flush=True)
            if kill == "server":
                family = server.family()
                server.process.kill()
                assert_all_end(family)
                server = stack.enter_context(Server(folder, config)).wait_ready()
                client = server.openai
            elif kill:
                getattr(server, kill).kill()
        while not (batch := client.batches.retrieve(batch.id)).completed_at:
            time.sleep(1)
        output = client.files.content(batch.output_file_id).content
    lines = [json.loads(line) for line in output.splitlines()]
    is_own = [
        f"line {x['custom_id']}." in x["response"]["body"]["choices"][0]["text"] for x in lines
    ]
    once = Counter(line["custom_id"] for line in lines) == Counter(map(str, range(count)))
    print(f"{len(lines)} lines in {time.monotonic() - began:.0f} s. Each once: {once}.")
    print(f"With its own reply: {sum(is_own)}. In the error file: {batch.request_counts.failed}.")
    return 0 if once and all(is_own) else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 50_000))
