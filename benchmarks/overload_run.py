"""Ten times max_in_flight, until 50,000 requests are served.

usage: scripts/benchmark overload [REQUESTS]
"""

import asyncio
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from models import make_tiny_model
from servers import PATIENCE_S, Server, write_config
from tsvllm.measure.load.api import Api
from tsvllm.measure.load.client import Client

MAX_IN_FLIGHT, TOKENS = 32, 4


def memory(server):
    """Proportional set sizes in MB, so that shared pages count once."""
    named = {"java": "ModelServer", "worker": "model_service_worker", "engine": "EngineCore"}
    sizes = {name: server.named(mark)[0].memory_full_info().pss for name, mark in named.items()}
    everyone = [psutil.Process(server.process.pid), *server.family()]
    sizes["all"] = sum(process.memory_full_info().pss for process in everyone)
    return {name: round(size / 1e6) for name, size in sizes.items()}


async def ask(sender, index):
    body = {"max_tokens": TOKENS, "ignore_eos": True, "temperature": 0, "stream": True}
    body |= {"prompt": f"Request {index}", "stream_options": {"include_usage": True}}
    sample = await sender.send(sender.encode(body))
    if sample.error:
        return "429" if sample.error.startswith("HTTP 429") else "BROKEN"
    return "whole" if sample.output_tokens == TOKENS else "BROKEN"


async def overload(server, target):
    outcomes, marks, refusal_s, probes = Counter(), {}, [], Counter()
    sender = Client(Api(server.url, None), PATIENCE_S)

    async def client():
        while outcomes["whole"] < target:
            began = time.monotonic()
            outcome = await ask(sender, outcomes.total())
            outcomes[outcome] += 1
            if outcome == "429":
                refusal_s.append(time.monotonic() - began)
                await asyncio.sleep(1)  # as Retry-After asks
            elif outcome == "whole" and (served := outcomes["whole"]) % (target // 10) == 0:
                marks[served] = await asyncio.to_thread(memory, server)
                for path in ("/health", "/metrics"):
                    probes[path, (await asyncio.to_thread(server.get, path)).status_code] += 1

    await asyncio.gather(*(client() for _ in range(10 * MAX_IN_FLIGHT)))
    sender.close()
    refusal_s.sort()
    print(*(f"after {count}: {sizes}" for count, sizes in marks.items()), sep="\n")
    first, last = marks[target // 10]["all"], marks[target]["all"]
    print(dict(outcomes), dict(probes), f"memory grew {last / first - 1:.1%}", sep="\n")
    p50, p99 = (refusal_s[int(len(refusal_s) * share)] * 1000 for share in (0.5, 0.99))
    print(f"a 429 took {p50:.1f} ms at p50 and {p99:.1f} ms at p99")
    return int(bool(outcomes["BROKEN"]) or any(status != 200 for _, status in probes))


def main(folder, target):
    limits = {"limits": {"max_in_flight": MAX_IN_FLIGHT}}
    config = write_config(folder / "c.yaml", make_tiny_model(folder / "model"), handler=limits)
    with Server(folder, config) as server:
        return asyncio.run(overload(server.wait_ready(), target))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 50_000))
