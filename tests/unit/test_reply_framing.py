import asyncio
import json
import random
import re
from unittest.mock import Mock

import pytest

from fake_openai import DONE, event, token, usage
from tsvllm.measure.load.client import _Connection
from tsvllm.measure.load.sample import Sample


def pieces(data, rng):
    cuts = sorted(rng.sample(range(1, len(data)), min(len(data) - 1, rng.randint(0, 40))))
    return [data[a:b] for a, b in zip([0, *cuts], [*cuts, len(data)], strict=True)]


def http_reply(body, framing, rng):
    head = rng.choice([b"", b"HTTP/1.1 100 Continue\r\n\r\n"]) + b"HTTP/1.1 200 OK\r\n"
    if framing == "length":
        return head + b"Content-LENGTH:%d\r\n\r\n" % len(body) + body
    if framing == "close":
        return head + b"\r\n" + body
    form = rng.choice([b"%x\r\n%s\r\n", b"%X;note=1\r\n%s\r\n"])
    chunks = b"".join(form % (len(piece), piece) for piece in pieces(body, rng))
    end = rng.choice([b"0\r\n\r\n", b"0\r\nTrailer: 1\r\n\r\n"])
    return head + b"transfer-encoding: chunked\r\n\r\n" + chunks + end


async def read_reply(parts):
    """The sample, and whether the connection can be used again."""
    connection, sample = _Connection(), Sample(0)
    connection.connection_made(Mock())
    exchange = asyncio.create_task(connection.exchange(b"", sample, 60))
    await asyncio.sleep(0)
    for part in parts:
        connection.data_received(part)
    await asyncio.sleep(0)
    reusable = exchange.done() and connection.open
    connection.connection_lost(None)
    await exchange
    return sample, reusable


@pytest.mark.parametrize("framing", ["chunked", "length", "close"])
def test_a_reply_is_the_same_however_it_is_cut(framing):
    rng = random.Random(0)
    for _ in range(100):
        count = rng.randint(1, 9)
        body = token("0\r\n\r\n") * count + usage(count) + DONE
        sample, reusable = asyncio.run(read_reply(pieces(http_reply(body, framing, rng), rng)))
        assert (sample.error, len(sample.arrivals), sample.output_tokens) == (None, count, count)
        assert reusable == (framing != "close")


def read_stream(parts):
    return asyncio.run(read_reply([b"HTTP/1.0 200 OK\r\n\r\n", *parts]))[0]


def test_events_are_counted_whatever_their_text_and_spacing():
    rng = random.Random(1)
    texts = ['"usage":{', '"choices":[{', "data: [DONE]", '{"error":1}', "\n\n", "안녕", ""]
    for _ in range(100):
        count = rng.randint(1, 9)
        events = [token(rng.choice(texts)) for _ in range(count)] + [usage(count, cached=3)]
        if rng.random() < 0.5:
            events = [b"data:" + json.dumps(json.loads(x[5:])).encode() + b"\n\n" for x in events]
        stream = b": keep-alive\n\n" + b"".join(events) + DONE
        sample = read_stream(pieces(stream.replace(b"\n", rng.choice([b"\n", b"\r\n"])), rng))
        assert len(sample.arrivals) == sample.output_tokens == count
        assert (sample.input_tokens, sample.cached_tokens) == (7, 3)


@pytest.mark.parametrize(
    ("events", "problem"),
    [
        ([token(), usage(1)], "without \\[DONE\\]"),
        ([usage(1), DONE], "no token"),
        ([token(), DONE], "no usage"),
        ([token(), event({"error": {"message": "engine died"}}), DONE], "engine died"),
        ([token(finish_reason="abort"), usage(1), DONE], "abort"),
        ([b"data: <html>\n\n"], "not a JSON object"),
    ],
)
def test_a_broken_stream_is_no_answer(events, problem):
    reply = http_reply(b"".join(events), "chunked", random.Random(0))
    assert re.search(problem, asyncio.run(read_reply([reply]))[0].error)


def test_damaged_bytes_end_a_request_and_raise_nothing():
    rng = random.Random(2)
    whole = 0
    for _ in range(500):
        data = bytearray(http_reply(token() * 2 + usage(2) + DONE, "chunked", rng))
        for _ in range(rng.randint(0, 3)):
            data[rng.randrange(len(data))] = rng.choice(b'\r\n-0f{}[]":,\xff')
        whole += asyncio.run(read_reply(pieces(bytes(data), rng)))[0].error is None
    assert 100 < whole < 450
