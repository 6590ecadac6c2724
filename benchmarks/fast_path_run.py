"""CPU time of the fast path and of vLLM's own route, in one process, with a scripted engine.

It leaves out what lies around both: HTTP, the JVM and the socket to the engine.

usage: python benchmarks/fast_path_run.py [REPOSITORY [vLLM's options]]
"""

import asyncio
import gc
import json
import random
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

from random_chats import tool
from scripted_engine import Call, FrontEnd, Reply, make_weightless_model
from tsvllm.engine.exchange import CHAT

DEFAULT = ["HuggingFaceTB/SmolLM2-135M-Instruct"]
DEFAULT += ["--enable-auto-tool-choice", "--tool-call-parser=hermes"]
WORDS = ["the", "of", "river", "stone", "quickly", "green", "under", "market", "seven", "light"]
STREAM = {"model": "tiny", "stream": True, "stream_options": {"include_usage": True}}
CLIENTS, WAVES = 32, 5
rng = random.Random(0)


def said(role, words):
    return {"role": role, "content": " ".join(rng.choices(WORDS, k=words))}


def short_waves(fields):
    return [
        [fields | {"messages": [said("user", 16)]} for _ in range(CLIENTS)] for _ in range(WAVES)
    ]


def agent_waves(fields):
    """Conversations of about 8,000 tokens in 41 messages, which grow by a turn in each wave."""
    histories = [[said("system", 2000)] for _ in range(CLIENTS)]
    waves = []
    for wave in range(WAVES):
        for history in histories:
            for _ in range(1 if wave else 20):
                history += [
                    said("assistant", 16 if wave else 100),
                    said("user", 32 if wave else 190),
                ]
        waves.append([fields | {"messages": list(history)} for history in histories])
    return waves


async def cpu_per_request(serve, waves):
    """Microseconds, in the cheapest wave after the first."""
    spent = []
    for wave in waves:
        calls = [Call(CHAT, json.loads(json.dumps(body))) for body in wave]
        began = time.process_time()
        replies = await asyncio.gather(*map(serve, calls))
        spent.append(time.process_time() - began)
        assert all(reply.body.endswith(b"[DONE]\n\n") for reply in replies), replies[0].body
    return min(spent[1:]) / CLIENTS * 1e6


def loads():
    tools = {"tools": [tool(f"tool{number}") for number in range(8)]}
    yield "16 in, 1 out", short_waves(STREAM | {"max_tokens": 1})
    yield "16 in, 256 out", short_waves(STREAM | {"max_tokens": 256})
    yield "16 in, 256 out, 8 tools", short_waves(STREAM | tools | {"max_tokens": 256})
    yield "agent, 8 tools, 16 out", agent_waves(STREAM | tools | {"max_tokens": 16})


def start(folder, repository, *options):
    front = FrontEnd(make_weightless_model(folder / "model", repository, 16384), *options)
    text = said("assistant", 300)["content"]
    front.core.steps = [[id_] for id_ in front.tokenizer.encode(text, add_special_tokens=False)]
    front.core.pause = 2
    gc.freeze()  # as the server does
    return front


def main(front):
    async def by_fast_path(call):
        reply = Reply()
        assert await front.fast.serve(call, reply)
        return reply

    print(f"{'CPU for each request':28}{'fast path':>12}{'vLLM':>12}")
    for name, waves in loads():
        ours = front.run(cpu_per_request(by_fast_path, waves))
        with front.as_vllm_ships():
            theirs = front.run(cpu_per_request(front.by_route, waves))
        print(f"{name:28}{ours:9.0f} µs{theirs:9.0f} µs", flush=True)
        front.core.added.clear()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(start(Path(folder), *sys.argv[1:] or DEFAULT))
