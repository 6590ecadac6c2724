"""Batches on a real server with keys, a chat model with hooks, and an embedding model."""

import json
import os
import signal
import socket
import subprocess

import anthropic
import pytest

from servers import (
    BIN,
    PATIENCE_S,
    Endpoint,
    Server,
    assert_all_end,
    endless,
    environment,
    tsvllm,
    wait_for,
    wait_for_metric,
    write_config,
)
from tsvllm.controller.batches.records import ENDED
from walk_through import commands

HELLO = [{"role": "user", "content": "Hello"}]
SETTINGS = {"max_tokens": 4, "temperature": 0}
HOOKS = """
from tsvllm import OpenAIHandler, RequestError


class Handler(OpenAIHandler):
    async def inference(self, request):
        if request.get("user") == "refuse me":
            raise RequestError("The hook says no.", 422)
        return await super().inference(request)
"""


def keys(server_folder, *words):
    return tsvllm("keys", *words, "--keys", server_folder / "settings" / "keys.yaml").stdout.strip()


@pytest.fixture(scope="module")
def server(tmp_path_factory, long_model):
    folder = tmp_path_factory.mktemp("batches")
    (settings := folder / "settings").mkdir()
    (settings / "hooks.py").write_text(HOOKS)
    write_config(settings / "tiny.yaml", long_model, handler={"entry": "hooks.py"}, max_num_seqs=8)
    write_config(
        settings / "embedder.yaml", long_model, "embedder", runner="pooling", convert="embed"
    )
    (settings / "server.yaml").write_text(
        "server: {keys: keys.yaml}\nmodels: [tiny.yaml, embedder.yaml]"
    )
    key = keys(folder, "add", "boss", "--role", "admin")
    with Server(folder, settings / "server.yaml", key=key) as server:
        yield server.wait_ready()


def member(server, name, *limits):
    client = Endpoint(server.url, keys(server.folder, "add", name, *limits))
    wait_for(lambda: client.get("/v1/models").status_code == 200)
    return client.openai


def as_file(url, bodies):
    lines = ({"custom_id": str(n), "url": url, "body": body} for n, body in enumerate(bodies))
    return "\r\n".join(map(json.dumps, lines)).encode("utf-8-sig")


def submit(client, url, bodies):
    file = client.files.create(file=as_file(url, bodies), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=url, completion_window="24h")


def wait(client, batch, until=lambda batch: batch.status in ENDED):
    return wait_for(lambda: until(now := client.batches.retrieve(batch.id)) and now)


def responses(client, batch):
    batch = wait(client, batch)
    files = filter(None, (batch.output_file_id, batch.error_file_id))
    lines = [json.loads(line) for id in files for line in client.files.content(id).iter_lines()]
    return [line["response"] for line in sorted(lines, key=lambda line: int(line["custom_id"]))]


def stories(count, tokens):
    """Their prompts repeat and overlap."""
    body = {"model": "tiny", "max_tokens": tokens, "ignore_eos": True, "temperature": 0}
    return [body | {"prompt": "Once upon a time " * (8 + number % 5)} for number in range(count)]


@pytest.mark.parametrize(
    ("url", "body", "result"),
    [
        ("/v1/chat/completions", {"messages": HELLO, **SETTINGS}, lambda r: r["choices"]),
        ("/v1/completions", {"prompt": "Hello", **SETTINGS}, lambda r: r["choices"]),
        ("/v1/embeddings", {"model": "embedder", "input": "Hello"}, lambda r: r["data"]),
        (
            "/v1/responses",
            {"input": "Hello", "max_output_tokens": 4, "temperature": 0},
            lambda r: r["output"][0]["content"],
        ),
    ],
    ids=["chat", "completions", "embeddings", "responses"],
)
def test_a_line_gets_the_reply_of_a_request_and_a_bad_one_harms_no_other(server, url, body, result):
    body = {"model": "tiny"} | body
    changes = [{}, {"model": "gone"}, {"model": "tiny", "user": "refuse me"}]
    batch = submit(server.openai, url, [body | change for change in changes])
    good, unknown, refused = responses(server.openai, batch)
    direct = server.post(url, body).json()
    assert result(good["body"]) == result(direct)
    assert wait(server.openai, batch).usage.total_tokens == direct["usage"]["total_tokens"]
    assert unknown["status_code"] == 404
    assert refused["status_code"] == 422


def test_the_command_runs_a_file_for_vllm_run_batch(server, tmp_path):
    bodies = {
        "/v1/score": {"model": "embedder", "text_1": "Hello", "text_2": "Hi"},
        "/v1/rerank": {"model": "embedder", "query": "Hello", "documents": ["Hi", "Bye"]},
        "/v1/chat/completions": {"model": "tiny", "messages": HELLO, **SETTINGS},
    }
    lines = [{"custom_id": str(n), "url": url, "body": bodies[url]} for n, url in enumerate(bodies)]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    reach = ["--port", server.port, "--api-key", server.key]
    result = tsvllm("batch", "in.jsonl", "-o", "out.jsonl", *reach, cwd=tmp_path)
    assert result.stdout == "completed: 3 succeeded, 0 failed\n", result.stderr
    results = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    for line, url, field in zip(results, bodies, ("data", "results", "choices"), strict=True):
        direct = server.post(url, bodies[url]).json()
        assert line["response"]["body"][field] == direct[field]


def test_anthropics_client(server):
    client = anthropic.Anthropic(base_url=server.url, api_key=server.key, max_retries=0)
    params = {"model": "tiny", "messages": HELLO, "max_tokens": 4}
    requests = [{"custom_id": m, "params": params | {"model": m}} for m in ("tiny", "gone")]
    batch = client.messages.batches.create(requests=requests)
    wait_for(lambda: client.messages.batches.retrieve(batch.id).ended_at)
    results = {line.custom_id: line.result for line in client.messages.batches.results(batch.id)}
    assert results["tiny"].message.usage.output_tokens == 4
    assert results["gone"].error.error.type == "not_found_error"


def test_a_keys_models_and_budget_hold_and_its_revocation_stops_the_batch(server):
    ann = member(server, "ann", "--models", "tiny", "--tokens-per-day", 1000, "--max-in-flight", 1)
    forbidden = submit(ann, "/v1/embeddings", [{"model": "embedder", "input": "Hello"}])
    assert responses(ann, forbidden)[0]["status_code"] == 403
    batch = wait(ann, submit(ann, "/v1/completions", stories(200, 20)), lambda batch: batch.errors)
    assert "1000 tokens a day" in batch.errors.data[0].message

    def charged():
        rows = json.loads(tsvllm("usage", "--json", "--state-dir", server.state).stdout)["rows"]
        return sum(row["prompt"] + row["output"] for row in rows if row["key"] == "ann")

    wait_for(lambda: charged() == ann.batches.retrieve(batch.id).usage.total_tokens)
    assert 1000 <= charged() < 1500
    assert batch.id not in [each.id for each in server.openai.batches.list()]
    keys(server.folder, "revoke", "ann")

    def stopped():
        listed = server.get("/v1/batches?all_keys=true").json()["data"]
        return [each for each in listed if (each["id"], each["status"]) == (batch.id, "cancelled")]

    counts = wait_for(stopped)[0]["request_counts"]
    assert counts["completed"] + counts["failed"] == 200


def test_a_cancelled_batch_is_charged_only_for_its_results(server):
    bea = member(server, "bea")
    batch = submit(bea, "/v1/completions", [endless(model="tiny")] * 3 + stories(40, 20))
    wait(bea, batch, lambda batch: batch.request_counts.completed > 4)
    batch = wait(bea, bea.batches.cancel(batch.id))
    wait_for_metric(server, "tsvllm_in_flight", 0)
    report = tsvllm("usage", "--json", "--port", server.port, "--api-key", server.key)
    [used] = [row for row in json.loads(report.stdout)["rows"] if row["key"] == "bea"]
    results = (batch.request_counts.completed, batch.usage.input_tokens, batch.usage.output_tokens)
    assert (used["requests"], used["prompt"], used["output"]) == results
    assert batch.request_counts.failed >= 3
    rows = server.get("/ui/api/requests", params={"key": "bea"}).json()["rows"]
    results = bea.files.content(batch.output_file_id).text.splitlines()
    ids = {json.loads(line)["response"]["request_id"] for line in results}
    assert ids <= {row["id"] for row in rows if row["status"] == 200}
    assert 499 not in {row["status"] for row in rows}


def test_a_file_that_is_too_large_is_refused_before_it_is_sent(server):
    head = [
        *("POST /v1/files HTTP/1.1", "host: x", f"authorization: Bearer {server.key}"),
        *("content-type: multipart/form-data; boundary=x", "content-length: 300000000", "", "--x"),
    ]
    with socket.create_connection(("127.0.0.1", server.port), PATIENCE_S) as client:
        client.sendall("\r\n".join(head).encode())
        assert client.recv(12) == b"HTTP/1.1 413"


def follow_the_docs(step, server, backup):
    script = commands(step)[-1]
    folders = {"SETTINGS": server.config.parent, "STATE": server.state, "BACKUP": backup}
    subprocess.run(["sh", "-ec", script], env=os.environ | folders, check=True)


def test_the_command_and_its_batch_outlast_every_interruption_and_a_restore(server, tmp_path):
    """This ends the server, so it comes last."""
    bodies, output = stories(400, 30), tmp_path / "out.jsonl"
    expected = [server.post("/v1/completions", b).json()["choices"][0]["text"] for b in bodies[:5]]
    (tmp_path / "in.jsonl").write_bytes(as_file("/v1/completions", bodies))
    before, reach = len(list(server.openai.batches.list())), ["--api-key", server.key, "--port"]
    command = ["batch", tmp_path / "in.jsonl", "--output", output, *reach]

    def wait_for_more_lines():
        batch = server.openai.batches.list().data[0]
        done = batch.request_counts.completed
        assert batch.status not in ENDED
        wait(server.openai, batch, lambda batch: batch.request_counts.completed > done)

    words = [BIN / "tsvllm", *command, str(server.port)]
    with subprocess.Popen(words, env=environment({}), stderr=subprocess.PIPE, text=True) as first:
        assert first.stderr.readline().startswith("submitted batch_")
        wait_for_more_lines()
        first.send_signal(signal.SIGINT)
    for engine in server.engines:
        engine.kill()
    wait_for_more_lines()
    [_, *ended] = server.openai.batches.list()
    follow_the_docs("Back it up", server, tmp_path / "backup")
    family = server.family()
    server.process.kill()
    assert_all_end(family)
    for lost in (server.state, server.config.parent):
        lost.rename(lost.with_suffix(".lost"))
    follow_the_docs("If you need the backup", server, tmp_path / "backup")
    with Server(server.folder, server.config, key=server.key) as again:
        again.wait_ready()
        assert list(again.openai.batches.list())[1:] == ended
        assert all(responses(again.openai, batch) for batch in ended)
        usage = json.loads(tsvllm("usage", "--json", *reach, again.port).stdout)
        assert "boss" in [row["key"] for row in usage["rows"] if row["output"] >= 5 * 30]
        config = server.config.with_name("tiny.yaml")
        assert tsvllm("upgrade", config, *reach, again.port).returncode == 0
        result = tsvllm(*command, again.port)
        assert len(list(again.openai.batches.list())) == before + 1
    assert (result.returncode, result.stdout) == (0, "completed: 400 succeeded, 0 failed\n")
    lines = [json.loads(line) for line in output.read_text().splitlines()]
    assert [line["custom_id"] for line in lines] == [str(number) for number in range(400)]
    assert [line["response"]["body"]["choices"][0]["text"] for line in lines] == expected * 80
