"""The same bytes to `vllm serve` and to us. Each difference is listed in docs/api.md."""

import json
import random
import socket
from contextlib import suppress
from itertools import pairwise

import pytest

from raw_http import Connection, request
from servers import ROOT, Peer

JSON = "Content-Type: application/json"
BODY = json.dumps({"prompt": "Once", "max_tokens": 3, "temperature": 0}).encode()
POST = "POST /v1/completions"
CHUNKED = b"%x\r\n%s\r\n0\r\n\r\n" % (len(BODY), BODY)
HARMLESS_HEADERS = [
    *("Cookie: " + "c" * size for size in (8200, 30_000)),
    *("Accept-Encoding: gzip, br", "accept:*/*", "X-Empty:", "X-Spaces:  \t a  ", "X-Latin: \xe9"),
    *("X-Twice: 1\r\nX-Twice: 2", "Expect: 100-continue", "X-Forwarded-For: 10.1.2.3, junk"),
    "\r\n".join(f"X-{index}: y" for index in range(300)),
]


@pytest.fixture(scope="module")
def peer(tiny, tmp_path_factory):
    with Peer(tmp_path_factory.mktemp("peer"), tiny.config) as peer:
        yield peer.wait_ready()


def random_request(rng):
    """The method, and the request's bytes."""
    streamed = json.dumps(json.loads(BODY) | {"stream": True}).encode()
    method, path, body = rng.choice(
        [
            *(("POST", "/v1/completions", body) for body in (BODY, streamed, b'{"prompt": 5}')),
            ("POST", "/tokenize", json.dumps({"prompt": "한 " * rng.randrange(1, 3000)}).encode()),
            *(("GET", path, b"") for path in ("/version", "/v1/models", "/health", "/nothing")),
            *((method, "/v1/completions", b"") for method in ("GET", "HEAD", "DELETE")),
        ]
    )
    path = rng.choice([path, path, f"{path[:-1]}%{ord(path[-1]):x}"])
    query = rng.choice(["", "", "?", "?a=1&b=%20", "?q=" + "q" * 9000])
    line = f"{method} {rng.choice(['', '', 'http://x', 'HTTPS://x:1'])}{path}{query}"
    headers = [rng.choice([JSON, JSON.lower(), f"{JSON}; charset=utf-8"])]
    headers += rng.sample(HARMLESS_HEADERS, rng.randrange(3))
    if not body or rng.random() < 0.6:
        return method, request(line, *headers, body=body)
    chunks = [b"%X%s\r\n%s\r\n" % (len(p), rng.choice([b"", b";a=b"]), p) for p in cut(rng, body)]
    end = rng.choice([b"0\r\n\r\n", b"0\r\nX-Trailer: 1\r\n\r\n"])
    return method, request(line, *headers, "Transfer-Encoding: Chunked") + b"".join(chunks) + end


def cut(rng, data):
    places = [0, *sorted(rng.sample(range(1, len(data)), rng.randrange(5))), len(data)]
    return [data[start:end] for start, end in pairwise(places)]


def meaning(reply):
    """What two servers can agree on: ids, times and the wording of errors are their own."""
    assert reply.headers["date"]
    kind = reply.headers.get_content_type()
    if reply.status != 200 or not reply.body:
        return reply.status
    if kind == "text/event-stream":
        *events, done = reply.body.decode().strip().split("\n\n")
        return "".join(json.loads(event[6:])["choices"][0]["text"] for event in events), done
    body = json.loads(reply.body)
    return kind, body["choices"][0]["text"] if "choices" in body else body.get("tokens", list(body))


def converse(server, requests, pieces):
    with Connection(server.port) as connection:
        if pieces:
            connection.send(*pieces)
            return [meaning(connection.reply(method)) for method, _ in requests]
        return [meaning(connection.send(data).reply(method)) for method, data in requests]


@pytest.mark.parametrize("seed", range(30))
def test_random_requests_get_vllms_replies(tiny, peer, seed):
    rng = random.Random(seed)
    requests = [random_request(rng) for _ in range(rng.choice([1, 3, 8]))]
    pipelined = cut(rng, b"".join(data for _, data in requests)) if seed % 2 else None
    assert converse(tiny, requests, pipelined) == converse(peer, requests, None)


def status(server, data, half_close=False):
    with Connection(server.port) as connection:
        with suppress(ConnectionError):  # it may refuse before it has read everything
            connection.send(data)
        if half_close:
            connection.socket.shutdown(socket.SHUT_WR)
        reply = connection.reply()
    return reply and reply.status


SAME = {
    "HTTP/1.0": (request(f"{POST} HTTP/1.0", JSON, body=BODY), 200),
    "no Host": (b"GET /version HTTP/1.1\r\n\r\n", 200),
    "an empty line first": (b"\r\n" + request("GET /version"), 200),
    "60 KB of cookies": (request("GET /version", "Cookie: " + "c" * 60_000), 200),
    "an unknown Expect": (request(POST, JSON, "Expect: more", body=BODY), 200),
    "a GET with a body": (request("GET /version", body=b"{}"), 200),
    "the root": (request("GET /"), 404),
    "dots": (request("GET /v1/../version"), 404),
    "no HTTP": (b"\x16\x03\x01 x\r\n\r\n", 400),
    "a space in a name": (request(POST, JSON, f"Content-Length : {len(BODY)}") + BODY, 400),
    "a signed length": (request(POST, JSON, f"Content-Length: +{len(BODY)}") + BODY, 400),
    "a negative length": (request(POST, JSON, "Content-Length: -1"), 400),
    "two lengths": (request(POST, JSON, "Content-Length: 1", body=BODY), 400),
    "chunks and a length": (request(POST, JSON, "Transfer-Encoding: chunked", body=CHUNKED), 400),
    "an unknown coding": (request(POST, JSON, "Transfer-Encoding: xchunked") + CHUNKED, 400),
    "a bad chunk": (request(POST, JSON, "Transfer-Encoding: chunked") + b"zz\r\n", 400),
    "a header with no colon": (request("GET /version", "Nothing"), 400),
    "a control character": (request("GET /version", "X-A: a\x00b"), 400),
    "a raw non-ASCII path": (request("GET /\xe9"), 400),
}


@pytest.mark.parametrize("case", SAME)
def test_odd_and_broken_requests_get_vllms_status(tiny, peer, case):
    data, expected = SAME[case]
    assert (status(tiny, data), status(peer, data)) == (expected, expected)


# The first column of the table in the docs: the request, our status, and vLLM's.
DIFFERENT = {
    "Two slashes in a row": (request("GET //version"), 200, 404),
    "Over 64 KB of headers": (request("GET /version", "Cookie: " + "c" * 70_000), 431, 200),
    "A broken %-escape in the path": (request("GET /%zz"), 400, 404),
    "JSON with no `Content-Type`": (request(POST, body=BODY), 200, 400),
    "Lines that end in a bare LF": (b"GET /version HTTP/1.1\nHost: x\n\n", 200, 400),
    "A header that is folded over two lines": (request("GET /version", "X-A: a\r\n b"), 200, 400),
    "An unknown method": (request("BREW /version"), 405, 400),
    "An offer to upgrade to HTTP/2": (
        request(POST, JSON, "Connection: Upgrade", "Upgrade: h2c", body=BODY),
        200,
        400,
    ),
}


@pytest.mark.parametrize("case", DIFFERENT)
def test_each_difference_is_in_the_docs(tiny, peer, case):
    data, ours, theirs = DIFFERENT[case]
    assert (status(tiny, data), status(peer, data)) == (ours, theirs)
    assert f"| {case} | {ours} | {theirs} |" in (ROOT / "docs" / "api.md").read_text()


def test_a_client_that_has_finished_sending_gets_its_reply(tiny, peer):
    slow = json.dumps({"prompt": "Once", "max_tokens": 300, "ignore_eos": True}).encode()
    data = request(POST, JSON, body=slow)
    assert (status(tiny, data, half_close=True), status(peer, data, half_close=True)) == (200, None)
