"""How long clients wait at a start, a rebuild, a standby's turn and a swap, beside `vllm serve`.

usage: scripts/benchmark pause CONFIG [rebuild] [standby] [swap] [vllm]
"""

import itertools
import re
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil

from servers import LEAN, START_TIMEOUT_S, Peer, Server, endless, events, wait_for
from tsvllm.config import dump_config, load_config
from tsvllm.system.processes import resident_bytes

STREAMS, TOKENS, SWAPS = 64, 800, 9
AS_FOR_USERS = dict.fromkeys(LEAN)


def serve(folder, *configs):
    files = [folder / f"{index}.yaml" for index in range(len(configs))]
    for file, config in zip(files, configs, strict=True):
        file.write_text(dump_config(config))
    command = (sys.executable, "-m", "tsvllm", "serve")
    return Server(folder, *files, command=command, env=AS_FOR_USERS)


def stream(server, **fields):
    """When each event came, counted from the request, and how many tokens the reply has."""
    began, times, tokens = time.monotonic(), [], None
    body = endless(max_tokens=TOKENS, stream_options={"include_usage": True}) | fields
    with server.stream("/v1/completions", body) as reply:
        for event in events(reply):
            times.append(time.monotonic() - began)
            if event != "[DONE]" and event.get("usage"):
                tokens = event["usage"]["completion_tokens"]
    return times, tokens


def kill_under_load(server, engine):
    before = server.metric("vllm:generation_tokens_total")
    with ThreadPoolExecutor(STREAMS) as pool:
        running = [pool.submit(stream, server, prompt=f"Story {n % 8}") for n in range(STREAMS)]
        enough = before + STREAMS * TOKENS / 8
        wait_for(lambda: server.metric("vllm:generation_tokens_total") > enough)
        engine.kill()
        results = [each.result() for each in running]
    pause = max(b - a for times, _ in results for a, b in itertools.pairwise(times))
    whole = sum(tokens == TOKENS for _, tokens in results)
    resumed = server.metric("tsvllm_resumed_total")
    print(f"{whole} of {STREAMS} whole, {resumed:.0f} resumed; longest pause {pause:.2f} s")


def rebuild(folder, config):
    began = time.monotonic()
    with serve(folder, config) as server:
        stream(server.wait_ready(), max_tokens=1)
        print(f"a new `tsvllm serve`: first token after {time.monotonic() - began:.1f} s")
        kill_under_load(server, server.engine)


def standby(folder, config):
    with serve(folder, replace(config, standby=True)) as server:
        wait_for(lambda: server.wait_ready().describe(config.name)["standby"] == "ready")
        engines = sorted(server.engines, key=lambda each: each.create_time())
        asleep = re.search(r"([\d.]+) GiB memory is still in use", server.log)
        # A standby that must sleep to make room is started first.
        spare, serving = engines if asleep else engines[::-1]
        host_gib = resident_bytes([spare, *spare.children(recursive=True)]) / 2**30
        print(f"standby: {asleep[1] if asleep else 0} GiB of the GPU, {host_gib:.1f} GiB resident")
        print(f"host memory in use: {psutil.virtual_memory().used / 2**30:.1f} GiB")
        kill_under_load(server, serving)
        time.sleep(1)
        print(f"then the standby is: {server.describe(config.name)['standby']}")


def swap(folder, config):
    config = replace(config, on_demand=True)
    with serve(folder, *(config.with_engine(served_model_name=[x]) for x in "abc")) as server:
        server.wait_ready().http.timeout = START_TIMEOUT_S
        waits, speeds = [], []
        for name in itertools.islice(itertools.cycle("abc"), 3 + SWAPS):
            waits.append(stream(server, model=name, max_tokens=1)[0][0])
            times, tokens = stream(server, model=name, max_tokens=128)
            speeds.append(tokens / times[-1])
            print(f"{name}: first token after {waits[-1]:.2f} s, then {speeds[-1]:.0f} tokens/s")
        woken, speed = waits[3:], statistics.median(speeds[3:]) / statistics.median(speeds[:3])
        print(f"swaps: median {statistics.median(woken):.2f} s, worst {max(woken):.2f} s")
        print(f"a woken model has {speed:.3f} of its first speed")


def vllm(folder, config):
    (folder / "peer.yaml").write_text(dump_config(config))
    began = time.monotonic()
    with Peer(folder, folder / "peer.yaml", AS_FOR_USERS) as peer:
        stream(peer.wait_ready(), max_tokens=1)
        print(f"a new `vllm serve`: first token after {time.monotonic() - began:.1f} s")


if __name__ == "__main__":
    model = load_config(Path(sys.argv[1])).with_full_paths()
    for part in (rebuild, standby, swap, vllm):
        if part.__name__ in sys.argv[2:] or not sys.argv[2:]:
            scratch = Path(tempfile.mkdtemp(prefix="tsvllm-pause-"))
            part(scratch, model)
            shutil.rmtree(scratch)  # after a failure, the logs stay
