"""Every kind of failure leaves one row with its reason, which a restarted server still has."""

import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

import grpc_client
from raw_http import Connection, request
from servers import (
    Endpoint,
    Server,
    connect,
    endless,
    events,
    tsvllm,
    wait_for,
    wait_for_metric,
    write_config,
)
from teams import add_key
from tsvllm.controller.usage.rows import KEPT

PROMPT = "the merger with Zorblat, closing on Friday"
WRONG_KEY = "sk-wrong-0123456789"
CHAT = {"model": "tiny", "messages": [{"role": "user", "content": PROMPT}], "max_tokens": 1}
TEMPLATE = "{{ raise_exception('Cannot render ' ~ messages[0].content) if fussy else 'Hi' }}"
LIMITS = {"max_in_flight": 2, "request_timeout_s": 20, "hold_s": 1, "max_body_bytes": 100_000}


class Sent:
    """What the row of each failed request must say, by the id of its reply."""

    def __init__(self):
        self.expected = {}

    def failed(self, reply, status, key, stored=None):
        """The row has the client's message, or `stored` if that message quotes the request."""
        is_stream = reply.headers["content-type"].startswith("text/event-stream")
        error = (list(events(reply))[-1] if is_stream else reply.json())["error"]
        assert (error["code"] if is_stream else reply.status_code) == status, error
        assert stored is None or stored != error["message"]
        self.expected[reply.headers["x-request-id"]] = (key, status, stored or error["message"])
        return error["message"]

    def failed_raw(self, reply, status, key):
        assert reply.status == status
        message = json.loads(reply.body)["error"]["message"]
        self.expected[reply.headers["x-request-id"]] = (key, status, message)


def rows_of(client, **query):
    return client.get("/ui/api/requests", params={"limit": 0} | query).json()["rows"]


def fail_in_the_plugin(server, clients, sent):
    ann, poor, picky, stranger = clients
    sent.failed(stranger.complete(prompt=PROMPT), 401, "")
    sent.failed(picky.complete(prompt=PROMPT), 403, "picky")
    sent.failed(ann.post("/v1/load_lora_adapter", {}), 403, "ann")
    sent.failed(ann.complete(prompt=PROMPT * 3000), 413, "ann")
    sent.failed(ann.get("/v1/models", headers={"cookie": "x" * 70_000}), 431, "")
    assert "Did you mean" in sent.failed(ann.complete(model="Tiny!"), 404, "ann")
    poor.complete().raise_for_status()
    wait_for(lambda: poor.complete(user="crash").status_code == 429)
    sent.failed(poor.complete(), 429, "poor")
    sent.failed(ann.post("/v1/batches", {"input_file_id": 7}), 400, "ann")  # the controller's
    stock = ann.post("/predictions/nothing", {})
    sent.expected[stock.headers["x-request-id"]] = ("ann", 404, stock.json()["message"])
    with pytest.raises(grpc.RpcError):
        grpc_client.predict(server.grpc_port, "tiny", {"prompt": PROMPT}, picky.key)
    assert rows_of(picky)[0]["route"] == "gRPC Predictions"


def fail_in_the_worker(ann, sent):
    sent.failed(ann.complete(model="\x1b[2J" + "z" * 500), 404, "ann")
    sent.failed(ann.complete(prompt=PROMPT, n=500), 400, "ann")
    sent.failed(ann.complete(prompt=PROMPT, max_tokens=40_000), 400, "ann")
    sent.failed(ann.complete(prompt=PROMPT, user="crash"), 500, "ann")
    hidden = "We do not discuss (hidden), sorry."
    sent.failed(ann.complete(prompt=PROMPT, user="quoted"), 403, "ann", hidden)
    form = {"body": json.dumps({"prompt": PROMPT, "user": "quoted"})}  # for TorchServe's own queue
    sent.failed(ann.post("/predictions/tiny", data=form), 403, "ann", hidden)
    fussy = CHAT | {"chat_template_kwargs": {"fussy": True}}
    sent.failed(ann.post("/v1/chat/completions", fussy), 400, "ann", "Cannot render (hidden)")
    invalid = ann.post("/v1/chat/completions", CHAT | {"messages": PROMPT})
    start, quote, _ = invalid.json()["error"]["message"].partition(repr(PROMPT))
    assert quote
    sent.failed(invalid, 400, "ann", f"{start}(hidden)")
    late = ann.complete(**endless(user="reply quoted", stream=True, max_tokens=500))
    assert late.status_code == 200
    said = sent.failed(late, 422, "ann", "The reply is refused: (hidden)")
    return said.partition(": ")[2]


def wait_and_fail(server, ann, sent):
    (server.folder / "hold requests").touch()
    with ThreadPoolExecutor(2) as pool:
        held = [pool.submit(each.complete, user="held") for each in (ann, server)]
        wait_for_metric(server, "tsvllm_in_flight", 2)
        sent.failed(ann.complete(), 429, "ann")
        everyone, own = (each.get("/ui/api/requests").json()["open"] for each in (server, ann))
        assert {each["key"] for each in everyone} == {"ann", "boss"}
        assert own == [{"key": "ann", "interactive": 1, "batch": 0}]
        flood(server)
        sent.failed(held[0].result(), 504, "ann")
        sent.failed(held[1].result(), 504, "boss")
    assert server.get("/ui/api/requests").json()["open"] == []


def flood(server):
    """With no valid key. Rows of that kind that came before it are pushed out."""
    for _ in range(2 * KEPT):
        with Connection(server.port) as connection:
            last = connection.send(request("GET /v1/models")).reply()
    rows = rows_of(server, key="")
    assert len(rows) == KEPT
    assert last.headers["x-request-id"] in {row["id"] for row in rows}


def test_each_failure_is_found_by_its_id_after_a_restart(tmp_path, long_model):
    file, sent = tmp_path / "keys.yaml", Sent()
    boss = add_key(file, "boss", "--role", "admin")
    options = {"ann": [], "poor": ["--tokens-per-day", 1], "picky": ["--models", "other"]}
    secrets = [add_key(file, name, *more) for name, more in options.items()]
    handler = {"entry": str(Path(__file__).with_name("faulty_handler.py")), "limits": LIMITS}
    handler["chat_template"] = TEMPLATE
    config = write_config(tmp_path / "tiny.yaml", long_model, handler=handler)
    env = {"SWITCHES": str(tmp_path)}

    with Server(tmp_path, config, "--keys", file, key=boss, env=env) as server:
        clients = [Endpoint(server.wait_ready().url, key) for key in [*secrets, WRONG_KEY]]
        ann = clients[0]
        with connect(server, {"prompt": PROMPT}, held_back=5) as stalled:
            wait_and_fail(server, ann, sent)
            fail_in_the_plugin(server, clients, sent)
            reply_text = fail_in_the_worker(ann, sent)
            timeout = http.client.HTTPResponse(stalled)
            timeout.begin()
            timeout.body = timeout.read()
            sent.failed_raw(timeout, 408, "boss")

        served = ann.complete(prompt=PROMPT).raise_for_status()
        sent.expected[served.headers["x-request-id"]] = ("ann", 200, None)
        for path in ("/health", "/ping", "/metrics", "/ui/api/models", "/ui/"):
            assert rows_of(server, id=ann.get(path).headers["x-request-id"]) == []
        assert {row["key"] for row in rows_of(ann)} == {"ann"}
        assert ann.get("/ui/api/requests", params={"key": "boss"}).status_code == 403
        own = tsvllm("requests", "--port", server.port, "--api-key", ann.key).stdout
        assert ("We do not discuss" in own, "boss" in own, "\x1b" in own) == (True, False, False)

        with ann.stream("/v1/completions", endless()) as left:
            next(events(left))
        left_id = left.headers["x-request-id"]
        wait_for(lambda: any(row["output"] for row in rows_of(ann, id=left_id)))
        sent.expected[left_id] = (
            "ann",
            499,
            "The connection closed before the reply was complete.",
        )

        (tmp_path / "refuse to start").touch()
        with ann.stream("/v1/completions", endless()) as cut:
            server.worker.kill()
            assert "worker stopped" in sent.failed(cut, 503, "ann")
        sent.failed(ann.complete(), 503, "ann")  # no worker comes within hold_s

    with Server(tmp_path, config, "--on-demand", env=env) as server:
        server.wait_ready()
        foreign = server.post("/v1/completions", {}, headers={"origin": "https://other.example"})
        sent.failed(foreign, 403, "")
        sent.failed(server.complete(), 503, "")  # its load fails
        rows = json.loads(tsvllm("requests", "--port", server.port, "--json").stdout)["rows"]
        for request_id, expected in sent.expected.items():
            found = [row for row in rows if row["id"] == request_id]
            assert [(row["key"], row["status"], row["error"]) for row in found] == [expected]
        words = ["--port", server.port, "--json", "--id", served.headers["x-request-id"]]
        [row] = json.loads(tsvllm("requests", *words).stdout)["rows"]
        assert (row["model"], row["prompt"]) == ("tiny", served.json()["usage"]["prompt_tokens"])
        stored = b"".join(each.read_bytes() for each in server.state.glob("tsvllm.db*"))
    assert b"We do not discuss" in stored
    for secret in ("Zorblat", reply_text[:20], WRONG_KEY, boss, *secrets):
        assert secret.encode() not in stored
