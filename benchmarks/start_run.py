"""The time from a start to the first token, beside `vllm serve`, and what idle models cost."""

import time

from common import run


def main(lab, idle_models=50):
    for name, start in (("tsvllm serve", lab.serve), ("vllm serve", lab.vllm_serve)):
        began = time.monotonic()
        with start() as server:
            server.complete(max_tokens=1).raise_for_status()
            print(f"{name}: the first token came after {time.monotonic() - began:.1f} s")
    for count in (1, idle_models) if idle_models else ():
        configs = [lab.config.with_engine(served_model_name=[f"m{n}"]) for n in range(count)]
        began = time.monotonic()
        with lab.serve(*configs, flags=["--on-demand"]) as server:
            seconds = time.monotonic() - began
            print(f"{count} on demand: ready after {seconds:.1f} s, with {server.memory_mb()} MB")


if __name__ == "__main__":
    run(main)
