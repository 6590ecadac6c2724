"""A batch's speed beside that of `vllm run-batch`, on two files.

One has --lines that share nothing. The other is a shuffled file of four questions on each of
--documents, which together should be three times the KV cache. Our time runs from the upload to
the download. The peer's leaves out its start and the reading of its file.
"""

import asyncio
import json
import os
import random
import sys
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

from common import batch_file, run, submit_batch

from servers import environment
from tsvllm.engine.options import vllm_args
from tsvllm.measure.load.stats import total
from tsvllm.measure.load.workload import Words
from tsvllm.measure.servers.launch import sharing_device


def files(model, lines, documents, rng):
    def body(prompt, tokens):
        chat = [{"role": "user", "content": prompt}]
        return {"model": model, "messages": chat, "max_tokens": tokens, "ignore_eos": True}

    text = Words().text
    # The lengths vary, or all requests in the engine would end at once.
    yield "nothing shared", [body(text(128, rng), rng.randint(64, 192)) for _ in range(lines)]
    questions = [
        body(x + text(16, rng), 8) for x in [text(2048, rng) for _ in range(documents)] * 4
    ]
    yield "shared prefixes", rng.sample(questions, len(questions))


async def time_ours(server, bodies):
    began, id, client = time.monotonic(), submit_batch(server, bodies), server.openai
    while not (output := client.batches.retrieve(id).output_file_id):
        await asyncio.sleep(0.1)
    return client.files.content(output).text, time.monotonic() - began


async def time_peer(run_batch, args, bodies):
    """The peer's progress bar appears when it is set up and has read the file."""
    Path(args.input_file).write_text(batch_file(bodies))
    began, tracker = [], run_batch.BatchProgressTracker
    make_bar = tracker.pbar
    with mock.patch.object(
        tracker, "pbar", lambda *a, **k: began.append(time.monotonic()) or make_bar(*a, **k)
    ):
        await run_batch.main(args)
    return Path(args.output_file).read_text(), time.monotonic() - began[0]


async def race(lab, config, server, rounds, lines, documents):
    """One engine in this process runs all of the peer's files, so that no start is timed."""
    from vllm.entrypoints.launchers import run_batch
    from vllm.entrypoints.launchers.api_server import entry

    paths = ["-i", f"{lab.folder}/in.jsonl", "-o", f"{lab.folder}/out.jsonl"]
    sys.argv[1:] = [*paths, *vllm_args.command_line(config)]
    args, rng = run_batch.parse_args(), random.Random(0)
    runners = {"tsvllm": partial(time_ours, server), "peer": partial(time_peer, run_batch, args)}
    async with entry.build_async_engine_client(args) as engine:
        entry.build_async_engine_client = lambda *_, **__: nullcontext(engine)
        for number in range(rounds + 1):  # the first is a short warm-up
            sizes = (lines, documents) if number else (8, 1)
            for name, bodies in files(config.served_names[0], *sizes, rng):
                seconds = {}
                for who in sorted(runners, reverse=number % 2):
                    output, seconds[who] = await runners[who](bodies)
                    usage = [
                        json.loads(x)["response"]["body"]["usage"] for x in output.splitlines()
                    ]
                    assert total(usage, "completion_tokens") == total(bodies, "max_tokens")
                if number:
                    ratio = seconds["peer"] / seconds["tsvllm"]
                    print(f"{name}: {seconds}, so our speed is {ratio:.2f} of its", flush=True)


def main(lab, rounds=1, lines=512, documents=12):
    small = {"max_num_seqs": 16, "kv_cache_memory_bytes": 4 << 20, "max_model_len": 4096}
    config = sharing_device(lab.config.with_engine(**small if lab.is_tiny else {}), 2)
    server = lab.serve(config)
    os.environ.update(environment(lab.env))
    asyncio.run(race(lab, config, server, rounds, lines, documents))


if __name__ == "__main__":
    run(main)
