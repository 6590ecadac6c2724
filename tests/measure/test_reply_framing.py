import json
import random
from contextlib import suppress

import pytest

from fake_openai import DONE, event, token, usage
from tsvllm.measure.framing import BadReply, ReplyReader
from tsvllm.measure.sample import EventReader, Sample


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


@pytest.mark.parametrize("framing", ["chunked", "length", "close"])
def test_a_body_is_the_same_however_it_is_cut(framing):
    rng = random.Random(0)
    for _ in range(300):
        body = b"".join(rng.choices([b"\r\n", b"0\r\n\r\n", b"a", b"\xff"], k=rng.randint(2, 60)))
        reader, read = ReplyReader(), b""
        for piece in pieces(http_reply(body, framing, rng), rng):
            assert not reader.done
            read += reader.feed(piece)
        assert reader.done == reader.keep_alive == (framing != "close")
        reader.close()
        assert (reader.status, read, reader.done) == (200, body, True)


def read_stream(parts):
    sample = Sample(0)
    events = EventReader(sample)
    for now, part in enumerate(parts):
        events.feed(part, now)
    events.finish()
    return sample


def test_events_are_counted_whatever_their_text_and_spacing():
    rng = random.Random(1)
    texts = ['"usage":{', '"choices":[{', "data: [DONE]", '{"error":1}', "\n\n", "안녕", ""]
    for _ in range(300):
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
    with pytest.raises(BadReply, match=problem):
        read_stream(events)


def test_damaged_bytes_raise_nothing_but_bad_reply():
    rng = random.Random(2)
    whole = 0
    for _ in range(3000):
        data = bytearray(http_reply(token() * 2 + usage(2) + DONE, "chunked", rng))
        for _ in range(rng.randint(0, 3)):
            data[rng.randrange(len(data))] = rng.choice(b'\r\n-0f{}[]":,\xff')
        reader = ReplyReader()
        with suppress(BadReply):
            whole += bool(read_stream(reader.feed(x) for x in pieces(bytes(data), rng)).arrivals)
    assert 500 < whole < 2900
