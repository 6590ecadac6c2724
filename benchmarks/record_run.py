"""The CPU that the record of open requests costs for each token, at 256 streams of 256 tokens.

usage: scripts/benchmark record
"""

import time
from types import SimpleNamespace

from vllm.v1.engine import EngineCoreOutput, FinishReason

from tsvllm.engine.features import Features
from tsvllm.engine.requests.owner import Owner
from tsvllm.engine.requests.records import Records

STREAMS, TOKENS = 256, 256


def one_wave():
    names = [f"chatcmpl-{number:040}" for number in range(STREAMS)]
    step = [EngineCoreOutput(name, [7]) for name in names]
    last = [EngineCoreOutput(name, [7], finish_reason=FinishReason.LENGTH) for name in names]
    records, began = Records(Features()), time.thread_time()
    for name in names:
        records.add(SimpleNamespace(request_id=name), Owner(key="a"))
        records.take_next()
    for outputs in [*[step] * (TOKENS - 1), last]:
        records.note(outputs)
    return (time.thread_time() - began) / (STREAMS * TOKENS)


if __name__ == "__main__":
    print(f"{sorted(one_wave() for _ in range(9))[4] * 1e6:.3f} µs a token")
