"""Remote models and fallbacks, on one server in front of another tsvllm and a scripted provider."""

import itertools
import json
import shlex
import threading
from collections import Counter
from pathlib import Path

import anthropic
import openai
import pytest
import yaml

from provider import Provider
from servers import (
    ROOT,
    Endpoint,
    Server,
    Stock,
    connect,
    endless,
    events,
    free_ports,
    tsvllm,
    wait_for,
    write_config,
)
from teams import add_key

SECRET = "sk-the-providers-own-key"
ENV = {"PROVIDER_KEY": f"{SECRET}\n"}  # as it comes out of a file
CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
USAGE = {"prompt_tokens": 70, "completion_tokens": 5}
REPLY = {"model": "theirs", "choices": [{"message": {"content": "Hi"}}], "usage": USAGE}
CHUNK = {"model": "theirs", "choices": [{"delta": {"content": "a\u2028 twelve b"}}], "usage": None}
DONE = b"data: [DONE]\n\n"
KEYS = {
    "ann": [],
    "bob": [],
    "thrifty": ["--tokens-per-day", 100],
    "private": ["--models", "small"],
    "single": ["--max-in-flight", 1],
}


def remote(name, url, model="theirs", **handler):
    section = {"name": name, "url": url, "model": model, "api_key_env": "PROVIDER_KEY"}
    return {"handler": {"remote": section | {"max_model_len": 9000}, **handler}}


@pytest.fixture(scope="module")
def provider():
    with Provider() as provider:
        yield provider


@pytest.fixture(scope="module")
def server(tmp_path_factory, long_model, tiny, provider):
    folder = tmp_path_factory.mktemp("remote")
    keys = {name: add_key(folder / "keys.yaml", name, *limits) for name, limits in KEYS.items()}
    boss = add_key(folder / "keys.yaml", "boss", "--role", "admin")
    own = {"fallbacks": ["misspelt", "mock"], "limits": {"max_in_flight": 1, "engine_retries": 0}}
    write_config(folder / "small.yaml", long_model, "small", handler=own)
    hooks = str(ROOT / "tests" / "end_to_end" / "guarded_handler.py")
    presets = {"presets": {"brief": {"max_tokens": 2}}, "defaults": {"max_tokens": 6}}
    models = [
        "small.yaml",
        remote("big", f"{tiny.url}/v1", "tiny", **presets),
        remote("mock", provider.url),
        remote("hooked", provider.url, entry=hooks, on_demand=True, fallbacks=["gone", "brief"]),
        remote("hasty", provider.url, limits={"request_timeout_s": 0.1}, fallbacks=["big"]),
        remote("gone", f"http://127.0.0.1:{free_ports(1)}/v1", fallbacks=["hooked"]),
    ]
    document = {"server": {"keys": "keys.yaml", "max_loaded": 1, "seed": 1}, "models": models}
    (folder / "server.yaml").write_text(yaml.safe_dump(document))
    with Server(folder, folder / "server.yaml", key=boss, env=ENV) as server:
        server.keys = {name: Endpoint(server.url, key) for name, key in keys.items()}
        yield server.wait_ready()
        for file in filter(Path.is_file, folder.rglob("*")):
            assert SECRET.encode() not in file.read_bytes(), file


@pytest.fixture
def ann(server):
    return server.keys["ann"]


@pytest.fixture
def charged(server):
    """Gives the tokens that a key has been charged for a model since the test began."""

    def totals(key, model):
        rows = [
            row for row in server.status()["usage"] if (row["key"], row["model"]) == (key, model)
        ]
        return Counter({kind: row[kind] for row in rows for kind in ("prompt", "cached", "output")})

    before = {
        (r["key"], r["model"]): totals(r["key"], r["model"]) for r in server.status()["usage"]
    }
    return lambda model, key="ann": dict(totals(key, model) - before.get((key, model), Counter()))


def chat(client, model="mock", **fields):
    return client.post(CHAT, {"model": model, "messages": HELLO} | fields)


def state_of(server, name):
    return next(model for model in server.status()["models"] if model["name"] == name)


def test_each_api_is_charged_what_its_replies_say(server, ann, charged):
    client, used = ann.openai, Counter()
    claude = anthropic.Anthropic(base_url=server.url, api_key=ann.key, max_retries=0)
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    replies = [
        client.chat.completions.create(model="big", messages=HELLO),
        [*client.chat.completions.create(model="big", messages=HELLO, **streamed)][-1],
        client.completions.create(model="big", prompt="Once"),
        [*client.completions.create(model="big", prompt="Once", **streamed)][-1],
    ]
    for reply in replies:
        used.update(prompt=reply.usage.prompt_tokens, output=reply.usage.completion_tokens)
    with claude.messages.stream(model="big", messages=HELLO, max_tokens=5) as stream:
        others = [
            stream.get_final_message(),
            claude.messages.create(model="big", messages=HELLO, max_tokens=5),
            client.responses.create(model="big", input="Hello"),
            [*client.responses.create(model="big", input="Hello", stream=True)][-1].response,
        ]
    for reply in others:
        used.update(prompt=reply.usage.input_tokens, output=reply.usage.output_tokens)
    assert claude.messages.count_tokens(model="big", messages=HELLO).input_tokens > 0
    assert {reply.model for reply in replies + others} == {"big"}
    assert charged("big") == used


def test_it_is_listed_with_its_presets_and_has_its_defaults(server, ann):
    cards = {card["id"]: card for card in ann.get("/v1/models").json()["data"]}
    assert [cards[name]["max_model_len"] for name in ("big", "brief", "hooked")] == [9000] * 3
    assert ann.get("/v1/models/brief").json()["id"] == "brief"
    for name, tokens in (("big", 6), ("brief", 2)):
        reply = chat(ann, name, ignore_eos=True).json()
        assert (reply["model"], reply["usage"]["completion_tokens"]) == (name, tokens)
    assert server.metric("tsvllm_requests_total", model_name="big") >= 2


def test_usage_is_asked_for_and_hidden_from_a_client_that_did_not_ask(ann, provider, charged):
    usage = USAGE | {"prompt_tokens_details": {"cached_tokens": 64}}
    provider.will("stream", b": hello\n\n", CHUNK, {"choices": [], "usage": usage}, DONE)
    lines = chat(ann, stream=True).content.split(b"\n")
    chunk, done = [line[6:] for line in lines if line.startswith(b"data: ")]
    assert (json.loads(chunk), done) == ({"model": "mock", "choices": CHUNK["choices"]}, b"[DONE]")
    assert provider.seen[0].body["stream_options"] == {"include_usage": True}
    provider.will("reply", {"model": "theirs", "data": [], "usage": {"prompt_tokens": 3}})
    assert ann.post("/v1/embeddings", {"model": "mock", "input": "a"}).json()["model"] == "mock"
    assert charged("mock") == {"prompt": 73, "cached": 64, "output": 5}


def test_only_the_body_and_our_key_leave(ann, provider):
    provider.will("reply", REPLY, headers={"set-cookie": "a=b", "openai-organization": "ours"})
    own = {"cookie": "c=d", "x-api-key": ann.key, "x-request-id": "r", "anthropic-beta": "new"}
    body = {"model": "mock", "messages": HELLO, "unknown_to_us": [1]}
    for path in (CHAT, "/v1/messages"):
        reply = ann.post(f"{path}?key={ann.key}", body, headers=own)
        assert not {"set-cookie", "openai-organization"} & reply.headers.keys()
    of_chat, of_messages = provider.seen
    plain = {"host", "content-type", "content-length", "accept", "accept-encoding", "user-agent"}
    bearer = {"authorization": f"Bearer {SECRET}"}
    anthropics = {"x-api-key": SECRET, "anthropic-version": "2023-06-01", "anthropic-beta": "new"}
    for seen, path, headers in ((of_chat, CHAT, {}), (of_messages, "/v1/messages", anthropics)):
        assert (seen.path, seen.body) == (path, body | {"model": "theirs"})
        assert {k: v for k, v in seen.headers.items() if k not in plain} == bearer | headers


def test_nothing_else_reaches_the_provider(ann, provider):
    provider.will("reply", REPLY)
    at = "/predictions/mock/1.0"
    for path in ("/v1/fine_tuning/jobs", "/tokenize", "/v1/responses/resp_1/cancel"):
        assert ann.post(at + path, {"model": "mock"}).status_code == 404
    assert ann.get(f"{at}/v1/responses/resp_1").status_code == 404
    assert ann.post(at + CHAT, {"model": "another-of-theirs"}).status_code == 404
    assert ann.post(at + CHAT, content=b"{broken").status_code == 400
    assert ann.post("/v1/responses", {"model": "mock", "background": True}).status_code == 400
    assert not provider.seen


def test_a_stored_response_is_its_makers_alone(server, ann, provider):
    output = [{"id": "msg_1", "type": "message"}]
    provider.will("reply", {"id": "resp_1", "object": "response", "error": None, "output": output})
    assert ann.post("/v1/responses", {"model": "mock", "input": "Hi"}).status_code == 200
    for client, status in ((server.keys["bob"], 404), (ann, 200)):
        assert client.get("/v1/responses/resp_1").status_code == status
        for fields in ({"previous_response_id": "resp_1"}, {"input": [{"id": "msg_1"}]}):
            assert client.post("/v1/responses", {"model": "mock"} | fields).status_code == status
    assert len(provider.seen) == 4


@pytest.mark.parametrize(
    ("theirs", "ours", "said"),
    [
        (400, 400, "bad (hidden)"),
        (429, 429, "bad (hidden)"),
        (401, 502, "PROVIDER_KEY"),
        (307, 502, "redirect"),
    ],
)
def test_the_providers_errors(ann, provider, charged, theirs, ours, said):
    headers = {"retry-after": "7", "location": f"{provider.url}/elsewhere"}
    provider.will("reply", {"error": {"message": f"bad {SECRET}"}}, theirs, headers)
    reply = chat(ann)
    assert (reply.status_code, len(provider.seen), charged("mock")) == (ours, 1, {})
    assert said in reply.json()["error"]["message"]
    assert SECRET[:6] not in reply.text
    assert reply.headers.get("retry-after") == ("7" if theirs == ours else None)
    assert reply.headers.get("x-should-retry") == (None if theirs == ours else "false")


@pytest.mark.parametrize(("status", "body"), [(200, b"<html>"), (502, b"<html>"), (200, b"[]")])
def test_a_reply_that_is_not_the_apis_is_an_error(ann, provider, status, body):
    provider.will("reply", body, status)
    assert chat(ann).json()["error"]["code"] == 502


@pytest.mark.parametrize("ending", [[], [{"error": {"message": f"bad {SECRET}"}}]])
def test_a_stream_that_breaks_ends_in_an_error_and_does_not_fall_back(ann, provider, ending):
    provider.will("stream", CHUNK, *ending, then=(cut := threading.Event()))
    stream = ann.openai.chat.completions.create(model="hooked", messages=HELLO, stream=True)
    assert next(stream).model == "hooked"
    cut.set()
    with pytest.raises(openai.APIError, match=r"bad \(hidden\)|did not answer"):
        next(stream)


def test_a_hang_up_ends_the_call_and_is_not_free(server, ann, provider, charged):
    usage = {"input_tokens": 10, "cache_read_input_tokens": 90, "output_tokens": 1}
    delta = {"type": "content_block_delta", "delta": {"text": "word" * 50}}
    provider.will(
        "stream", {"type": "message_start", "message": {"usage": usage}}, delta, then="wait"
    )
    with ann.stream("/v1/messages", {"model": "mock"}) as reply:
        assert [*itertools.islice(events(reply), 2)][-1] == delta
    wait_for(lambda: provider.seen[0].was_hung_up_on and charged("mock"))
    assert charged("mock") == {"prompt": 100, "cached": 90, "output": 51}
    provider.will("wait")
    with connect(server, {"model": "mock", "prompt": "word" * 100}):
        wait_for(lambda: provider.seen)
    wait_for(lambda: provider.seen[0].was_hung_up_on and charged("mock", "boss"))
    assert 100 < charged("mock", "boss")["prompt"] < 120


def test_a_budget_stops_it_though_the_provider_sends_no_usage(server, provider):
    provider.will("reply", {"choices": [{"message": {"content": "word" * 100}}]})
    assert chat(server.keys["thrifty"]).status_code == 200
    assert chat(server.keys["thrifty"]).json()["error"]["code"] == "insufficient_quota"
    assert len(provider.seen) == 1


def test_hooks_see_it_and_their_refusals_do_not_fall_back(ann, provider):
    provider.will("reply", REPLY)
    assert ann.complete(model="hooked", user="stamp").json()["stamp"] == "/v1/completions None"
    assert ann.complete(model="hooked", user="refuse").status_code == 403
    assert ann.complete(model="hooked", user="crash").status_code == 500
    assert len(provider.seen) == 1


def test_a_row_quotes_neither_the_prompt_nor_the_providers_reply(ann, provider):
    def stored(reply):
        found = ann.get("/ui/api/requests", params={"id": reply.headers["x-request-id"]})
        return [row["error"] for row in found.json()["rows"]]

    provider.will("reply", {"error": {"message": "Flagged: Hello"}}, 400)
    assert stored(chat(ann)) == ["Flagged: (hidden)"]
    provider.will("reply", REPLY | {"choices": [{"message": {"content": "sell the house"}}]})
    assert stored(chat(ann, "hooked", user="quote")) == ["It said (hidden)!"]


def test_fallbacks_are_tried_in_order_and_only_once(server, ann, provider, charged):
    provider.will("reply", {"error": {"message": "down"}}, 503)
    reply = chat(ann, "hooked", ignore_eos=True)
    assert (reply.json()["model"], charged("big")["output"], charged("hooked")) == ("brief", 2, {})
    [row] = ann.get("/ui/api/requests", params={"id": reply.headers["x-request-id"]}).json()["rows"]
    assert (row["model"], row["status"], row["output"]) == ("big", 200, 2)
    provider.will("stream", b": waiting\n", {"error": {"type": "overloaded_error"}})
    chunks = ann.openai.chat.completions.create(model="hooked", messages=HELLO, stream=True)
    assert {chunk.model for chunk in chunks} == {"brief"}
    provider.will("reply", {"error": {"message": "down"}}, 503)
    assert (chat(ann, "gone").status_code, len(provider.seen)) == (503, 1)
    wait_for(lambda: "502" in state_of(server, "gone")["workers"][0]["last_fault"])
    provider.will("wait")
    assert chat(ann, "hasty").json()["model"] == "big"
    provider.will("reply", {"error": {"message": "too long"}}, 400)
    assert chat(ann, "hooked").status_code == 400
    assert "small cannot fall back to 'misspelt'" in server.log


def run_batch(client, model):
    line = {"custom_id": "1", "url": CHAT, "body": {"model": model, "messages": HELLO}}
    line["body"]["max_tokens"] = 1
    file = client.files.create(file=("in.jsonl", json.dumps(line).encode()), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h").id


def test_a_batch_runs_there_and_never_falls_back(ann, provider, charged):
    client = ann.openai
    provider.will("reply", {"error": {"message": "slow down"}}, 429)
    batch = run_batch(client, "hooked")
    wait_for(lambda: len(provider.seen) > 1)
    provider.will("reply", REPLY)
    wait_for(lambda: client.batches.retrieve(batch).request_counts.completed)
    wait_for(lambda: charged("hooked"))
    assert (charged("hooked"), charged("big")) == ({"prompt": 70, "output": 5}, {})


def test_a_full_model_falls_back_for_keys_that_may_use_the_fallback(server, ann, provider, charged):
    provider.will("reply", REPLY)
    with server.keys["single"].stream("/v1/completions", endless(model="small")) as busy:
        stream = events(busy)
        next(stream)
        assert chat(ann, "small").json()["model"] == "mock"
        assert "limits.max_in_flight" in chat(server.keys["private"], "small").text
        assert "The key 'single'" in chat(server.keys["single"], "small").text
    assert len(provider.seen) == 1
    assert (charged("mock"), charged("small")) == ({"prompt": 70, "output": 5}, {})


def test_add_upgrade_and_remove(server, ann, provider, tmp_path):
    def change(*words):
        return tsvllm(*words, "--port", server.port, "--api-key", server.key)

    provider.will("reply", REPLY)
    file = tmp_path / "new.yaml"
    file.write_text(yaml.safe_dump(remote("new", provider.url)).replace("PROVIDER_KEY", "UNSET"))
    assert "the variable UNSET is not set" in change("add", file).stderr
    for command, model in (("add", "first"), ("upgrade", "second")):
        file.write_text(yaml.safe_dump(remote("new", provider.url, model)))
        done = change(command, file, "--save")
        assert done.returncode == 0, done.stderr
        assert chat(ann, "new").json()["model"] == "new"
    assert [seen.body["model"] for seen in provider.seen] == ["first", "second"]
    assert state_of(server, "new")["remote"] == provider.url.removeprefix("http://")
    assert change("remove", "new", "--save").returncode == 0
    assert chat(ann, "new").status_code == 404
    assert state_of(server, "small")["state"] == "ready"


def test_a_failed_model_falls_back(server, ann, provider):
    """This leaves the local model dead, so it comes last."""
    provider.will("reply", REPLY)
    server.engine.kill()
    assert chat(ann, "small").json()["model"] == "mock"
    wait_for(lambda: state_of(server, "small")["state"] == "failed")
    assert chat(ann, "small").json()["model"] == "mock"
    assert chat(server.keys["private"], "small").status_code == 503
    assert len(provider.seen) == 2


def test_under_stock_torchserve_with_no_vllm(tmp_path, provider):
    provider.will("reply", REPLY)
    (file := tmp_path / "big.yaml").write_text(yaml.safe_dump(remote("big", provider.url)))
    assert "PROVIDER_KEY is not set" in tsvllm("check", file).stdout
    assert tsvllm("check", file, env=ENV).returncode == 0
    assert tsvllm("package", file, "--copy", cwd=tmp_path).returncode == 0
    flags = shlex.split(tsvllm("flags").stdout)
    properties, flags[1] = Path(flags[1]).read_text(), "config.properties"
    start = ["--ncs", "--model-store", "model_store", "--models", "big", "--disable-token-auth"]
    with Stock(tmp_path, *start, *flags, properties=properties, env=ENV) as stock:
        assert chat(stock.wait_ready(), "big").json()["model"] == "big"
        assert stock.get("/v1/models").json()["data"][0]["id"] == "big"
        assert stock.metric("tsvllm_requests_total", route=CHAT) == 1
        assert not any("/vllm/" in each.path for each in stock.worker.memory_maps())
        stock.stop()
