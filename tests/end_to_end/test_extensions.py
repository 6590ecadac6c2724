"""A user's code around the model, on one server with two keys: hooks, a plugin and middleware."""

import gzip
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from models import make_one_word_model
from servers import (
    PATIENCE_S,
    ROOT,
    Server,
    connect,
    dropping_endless_requests,
    endless,
    events,
    tsvllm,
    wait_for_metric,
    write_config,
)

SUPPORT = ROOT / "tests" / "support"
CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9}
# One token, " the", is all that the model can say, so the word always spans two events.
WORD, THE = "e t", 260
PLACES = 2


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extensions")
    handler = {"entry": str(SUPPORT / "inference_hooks.py"), "custom": {"word": WORD}}
    handler["extra_files"] = [str(ROOT / "examples" / "redact" / "redact.py")]
    options = {"middleware": "users_guard.witness", "max_num_seqs": PLACES}
    options |= {"scheduling_policy": "priority", "enable_server_load_tracking": True}
    options |= {"enable_scale_out": True, "enable_offline_docs": True}
    model = make_one_word_model(folder / "model", token=THE)
    config = write_config(folder / "tiny.yaml", model, handler=handler, **options)
    file = folder / "keys.yaml"
    keys = {
        name: tsvllm("keys", "add", name, "--keys", file, "--role", role).stdout.strip()
        for name, role in (("a", "admin"), ("b", "user"))
    }
    env = {"PYTHONPATH": f"{SUPPORT / 'extension'}:{os.environ['PYTHONPATH']}"}
    env |= {"VLLM_PLUGINS": "guard", "VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    with Server(folder, config, "--keys", file, env=env, key=keys["a"]) as server:
        server.other = {"authorization": f"Bearer {keys['b']}"}
        yield server.wait_ready()


def test_inference_may_answer_by_itself(server):
    assert server.complete(user="canned").json() == {"key": "a"}
    *chunks, done = events(server.complete(user="canned", stream=True))
    assert ([chunk["choices"][0]["text"] for chunk in chunks], done) == (["a", "b"], "[DONE]")
    assert server.complete(user="handle").json() == {"from": "handle"}


def test_inference_may_ask_twice_and_catch_the_models_error(server):
    once, twice = (server.complete(user=user).json()["usage"] for user in ("", "twice"))
    assert twice["prompt_tokens"] > once["prompt_tokens"]
    assert server.complete(user="fall back", model="other").json() == {"status": 404}
    error = server.complete(max_tokens="many").json()["error"]
    assert (error["code"], "max_tokens" in error["message"]) == (400, True)


def test_a_client_that_leaves_a_hooks_stream_is_dropped(server):
    with dropping_endless_requests(server), connect(server, endless(stream=True)):
        wait_for_metric(server, "vllm:num_requests_running", 1)


def text_of(path, reply):
    found = list(events(reply))
    if path == "/v1/messages":
        return "".join(event.get("delta", {}).get("text", "") for event in found)
    if path == "/v1/responses":
        return "".join(e["delta"] for e in found if e["type"] == "response.output_text.delta")
    return "".join(event["choices"][0]["delta"].get("content") or "" for event in found[:-1])


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
def test_the_example_misses_no_split_word_in_any_api(server, path):
    body = CHAT | {"input": "Hi", "max_output_tokens": 9, "temperature": 0}
    starred = " th***h***h***h***h***h***h***h***he"
    streamed = server.post(path, body | {"stream": True})
    assert text_of(path, streamed) == starred
    assert ("event: " in streamed.text) == (path != "/v1/chat/completions")
    assert starred in server.post(path, body).text


def test_a_stored_response_is_redacted_and_only_for_its_own_key(server):
    made = server.post("/v1/responses", {"input": "Hi", "max_output_tokens": 2}).json()
    path = f"/v1/responses/{made['id']}"
    assert server.get(path).json()["output"][0]["content"][0]["text"] == " th***he"
    follow_up = {"input": "And?", "max_output_tokens": 1, "previous_response_id": made["id"]}
    assert server.post("/v1/responses", follow_up).status_code == 200
    assert server.get(path, headers=server.other).status_code == 404
    assert server.post(f"{path}/cancel", headers=server.other).status_code == 404
    assert server.post("/v1/responses", follow_up, headers=server.other).status_code == 404
    overwrite = {"input": "x", "request_id": made["id"]}
    assert server.post("/v1/responses", overwrite, headers=server.other).status_code == 409


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "Hi", "max_tokens": 1}),
        ("/predictions/tiny", CHAT),
        ("/v2/models/tiny/generate", {"text_input": "Hi", "max_tokens": 1}),
        ("/tokenize", {"prompt": "Hi"}),
    ],
)
def test_a_users_guard_sees_each_request_with_its_key_and_address(server, path, body):
    assert server.post(path, body).headers["x-seen"] == f"127.0.0.1 Bearer {server.key}"
    refused = server.post(path, body, headers={"x-forbid": "1"})
    assert (refused.status_code, list(refused.json())) == (403, ["forbidden"])


def test_a_plugins_own_route_and_vllms_other_routes(server):
    echoed = server.http.put("/plugins/echo?a=1", content=b"plain").json()
    assert echoed == {"body": "plain", "query": "a=1"}
    assert server.get("/load").json() == {"server_load": 0}
    script = "/static/swagger-ui-bundle.js"
    assert script in server.get("/docs").text and "SwaggerUI" in server.get(script).text
    paths = server.get("/openapi.json").json()["paths"]
    assert {"/v1/completions", "/plugins/echo"} <= set(paths)
    assert "/scale_elastic_ep" not in paths
    assert server.post("/scale_elastic_ep", {}).status_code == 404
    assert server.post("/v1/chat/completions/render", CHAT).json()["token_ids"]
    assert server.openai.models.retrieve("tiny").id == "tiny"
    assert server.get("/v1/models/other").status_code == 404


def test_an_engine_finds_the_programs_of_its_environment_first(server):
    assert server.get("/plugins/path").json()[0] == str(Path(sys.executable).parent)


def test_the_next_place_goes_to_the_key_served_least_whatever_the_others_priority(server):
    def start(priority):
        return stack.enter_context(connect(server, endless(priority=priority)))

    with ThreadPoolExecutor(1) as pool, ExitStack() as stack:
        running = [start(0) for _ in range(PLACES)]
        wait_for_metric(server, "vllm:num_requests_running", PLACES)
        for _ in range(5):
            start(-9)
        wait_for_metric(server, "vllm:num_requests_waiting", 5)
        body = {"prompt": "Hi", "max_tokens": 1, "priority": 9}
        light = pool.submit(server.post, "/v1/completions", body, headers=server.other)
        wait_for_metric(server, "vllm:num_requests_waiting", 6)
        made = server.metric("vllm:request_generation_tokens_sum")
        running[0].close()
        assert light.result().status_code == 200
        assert server.metric("vllm:request_generation_tokens_sum") < made + endless()["max_tokens"]
    wait_for_metric(server, "tsvllm_in_flight", 0)


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ("/", "POST /v1/chat/completions"),
        ("/api/tags", "GET /v1/models"),
        ("/api/chat", "POST /v1/chat/completions"),
        ("/chat/completions", "base_url ends in /v1"),
    ],
)
def test_a_route_that_we_lack_says_what_to_call(tiny, path, advice):
    reply = tiny.get(path)
    assert (reply.status_code, advice in reply.json()["error"]["message"]) == (404, True)


def test_errors_name_their_cause_in_the_shape_of_their_api(tiny):
    packed = gzip.compress(json.dumps(CHAT).encode())
    reply = tiny.http.post("/v1/messages", content=packed, headers={"content-encoding": "gzip"})
    assert (reply.status_code, reply.json()["type"]) == (400, "error")
    assert "gzip" in reply.json()["error"]["message"]
    reply = tiny.post("/v1/responses", {"input": "Hi", "previous_response_id": "resp_1"})
    assert "VLLM_ENABLE_RESPONSES_API_STORE" in reply.json()["error"]["message"]


def test_a_trailing_slash_is_redirected(tiny):
    reply = tiny.post("/v1/completions/", {"prompt": "Hi"})
    assert (reply.status_code, reply.headers["location"]) == (307, f"{tiny.url}/v1/completions")


def test_a_vendors_handler_is_refused_before_the_weights_load(tmp_path, tiny_model):
    (tmp_path / "mine.py").write_text(
        "from tsvllm import OpenAIHandler\n"
        "class Mine(OpenAIHandler):\n"
        "    def preprocess(self, requests, context): ...\n"
        "    def inference(self, batch, context): ...\n"
        "    async def postprocess(self, outputs): ...\n"
    )
    config = write_config(tmp_path / "c.yaml", tiny_model, handler={"entry": "mine.py"})
    with Server(tmp_path, config) as server:
        assert server.process.wait(PATIENCE_S) != 0
        assert "async def postprocess(self, reply, request)" in server.output
        assert "importing vLLM" not in server.log
    checked = tsvllm("check", config)
    assert checked.returncode == 2
    assert "async def inference(self, request)" in checked.stdout
