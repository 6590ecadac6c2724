"""The codec and the reply rules, against a reading of the format that shares no code with them."""

import asyncio
import io
import json
import random
import socket
import struct
from email import message_from_bytes
from unittest.mock import Mock

import pytest
import uvloop

from tsvllm.errors import RequestError
from tsvllm.worker.pipeline.call import Call
from tsvllm.worker.pipeline.reply import MAX_BLOB_BYTES, Reply, SingleReply, StockReply
from tsvllm.worker.torchserve import wire
from tsvllm.worker.torchserve.connection import JOBS_AT_ONCE, Connection

END = struct.pack(">i", -1)
TEXTS = ["", "a", "한국어", "\r\n", "\x00", "🙂" * 50, "I"]


def sized(value):
    data = value.encode() if isinstance(value, str) else value
    return struct.pack(">i", len(data)) + data


def encode(jobs):
    data = b"I"
    for job in jobs:
        data += sized(job.id) + b"".join(sized(k) + sized(v) for k, v in job.headers.items()) + END
        data += b"".join(sized(part) for each in job.parameters for part in each) + END
    return data + END


def decode(data):
    """Each prediction as (id, status, headers, body)."""
    stream, found = io.BytesIO(data), []

    def number():
        return struct.unpack(">i", stream.read(4))[0]

    def text():
        return stream.read(number()).decode()

    while stream.tell() < len(data):
        assert number() == 200
        text()
        while (size := number()) != -1:
            job_id, _, status, phrase = stream.read(size).decode(), text(), number(), text()
            headers = {text(): text() for _ in range(number())}
            assert all(
                t.isascii() and t.isprintable() for t in [phrase, *headers, *headers.values()]
            )
            body = stream.read(number())
            assert len(body) <= MAX_BLOB_BYTES
            found.append((job_id, status, headers, body))
    return found


def random_job(rng):
    parameters = [
        wire.Parameter(
            rng.choice(TEXTS), rng.choice(TEXTS), rng.choice([END, rng.randbytes(300), b""])
        )
        for _ in range(rng.randrange(3))
    ]
    headers = {rng.choice(TEXTS): rng.choice(TEXTS) for _ in range(rng.randrange(4))}
    return wire.Job(rng.choice(TEXTS), headers, parameters)


@pytest.mark.parametrize("seed", range(40))
def test_jobs_survive_any_cutting_and_come_as_soon_as_they_are_whole(seed):
    rng = random.Random(seed)
    batches = [[random_job(rng) for _ in range(rng.randrange(3))] for _ in range(8)]
    data, ends = b"", []
    for batch in batches:
        data += encode(batch)
        ends += [len(data)] * len(batch)
    decoder, jobs, at = wire.Decoder(), [], 0
    while at < len(data):
        step = rng.choice([1, 2, 5, 40, 1000])
        jobs += decoder.feed(data[at : at + step])
        at += step
        assert len(jobs) == sum(end <= at for end in ends)
    assert jobs == [job for batch in batches for job in batch]


def test_a_burst_is_handed_on_in_order_and_other_work_runs_between_its_groups():
    jobs = [wire.Job(str(number), {}, []) for number in range(3 * JOBS_AT_ONCE + 1)]
    seen = []

    async def receive():
        loop = asyncio.get_running_loop()
        ours, front_end = socket.socketpair()

        def on_job(job):
            seen.append(job)
            loop.call_soon(seen.append, "work")

        with front_end:
            front_end.sendall(encode(jobs))
            _, connection = await loop.connect_accepted_socket(
                lambda: Connection(on_job, lambda: None), ours
            )
        await connection.closed  # seen only if it goes back to reading

    uvloop.run(asyncio.wait_for(receive(), 60))
    assert [each for each in seen if each != "work"] == jobs
    assert seen.index("work") == JOBS_AT_ONCE


@pytest.mark.parametrize(
    "data", [b"L", b"I" + struct.pack(">i", -2), b"I" + sized("a") + sized("b") + END]
)
def test_a_broken_frame_is_an_error(data):
    with pytest.raises(wire.WireError):
        wire.Decoder().feed(data)


@pytest.mark.parametrize("seed", range(20))
def test_frames_keep_every_prediction_in_order(seed):
    rng = random.Random(seed)
    bodies = [rng.randbytes(rng.choice([0, 9, 30_000, 70_000])) for _ in range(rng.randrange(12))]
    parts = [wire.prediction_head(str(i), {}) + wire.blob(body) for i, body in enumerate(bodies)]
    assert [p[3] for p in decode(b"".join(wire.frames(parts)))] == bodies


@pytest.mark.parametrize("kind", [Reply, StockReply, SingleReply])
@pytest.mark.parametrize("seed", range(30))
def test_whatever_happens_a_reply_obeys_torchserves_rules(kind, seed):
    rng, sent = random.Random(seed), []
    reply = kind("job", sent.append, lambda error: error, on_end := Mock())
    headers = {rng.choice(TEXTS): rng.choice(TEXTS), "x": rng.choice(TEXTS), "ts_stream_next": "x"}
    reply.start(rng.choice([200, 200, 404]), rng.choice(["text/event-stream", "é"]), headers)
    for _ in range(rng.randrange(3)):
        reply.write(b"x" * rng.choice([0, 5, 7_000_000]))
    endings = [lambda: reply.write(b"end", True), lambda: reply.fail(RequestError("\ud800", 503))]
    for ending in rng.choices(endings, k=3):
        ending()
    predictions = decode(b"".join(wire.frames(sent)))
    marks = [headers.get("ts_stream_next") for _, _, headers, _ in predictions]
    assert marks.index("false") == len(marks) - 1
    on_end.assert_called_once()
    if kind is SingleReply:
        assert len(marks) == 1
    elif kind is StockReply and predictions[0][1] >= 400:
        assert marks == [None, "false"]
    elif kind is StockReply:
        assert set(marks[:-1]) == {"true"}


def new_call(headers, parameters, send):
    return Call(wire.Job("1", headers, parameters), send, lambda call, error: error, Mock())


def test_a_form_that_torchserve_took_apart_is_put_together_again():
    parts = [
        wire.Parameter("file", "audio/wav", b"\r\n--\x00"),
        wire.Parameter('a"\r\nb', "", b"en"),
    ]
    headers = {"Content-Type": "multipart/form-data", "content-length": "9"}
    call = new_call(headers | {"url_path": "v1/audio/transcriptions"}, parts, print)
    call.read_body(call.find_route("1.0"))
    form = message_from_bytes(f"Content-Type: {call.content_type}\r\n\r\n".encode() + call.body)
    assert [
        (
            p.get_param("name", header="content-disposition"),
            p.get_filename(),
            p.get_payload(decode=True),
        )
        for p in form.get_payload()
    ] == [("file", "upload", b"\r\n--\x00"), ("ab", None, b"en")]


def test_an_error_for_grpc_has_the_fields_without_which_kserves_would_kill_the_worker():
    sent = []
    call = new_call({}, [], sent.append)
    call.find_route("1.0")
    call.reply.fail(RequestError("no"))
    [(_, _, _, body)] = decode(wire.frame(sent))
    assert json.loads(body).keys() == {"error", "id", "model_name", "model_version", "outputs"}
