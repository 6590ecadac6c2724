"""What a client sees, on both the root routes and TorchServe's own."""

import json
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import httpx
import openai
import pytest

import grpc_client
from raw_http import Connection, request
from servers import (
    connect,
    dropping_endless_requests,
    endless,
    events,
    wait_for,
    wait_for_metric,
)

PREFIX = "/predictions/tiny/1.0"
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}
COMPLETION = {"prompt": "Hi", "max_tokens": 3}
FORM = "Content-Type: application/x-www-form-urlencoded"
KOREAN = "안녕하세요, 한국어로 답해 주세요 🙂"


@pytest.mark.parametrize("prefix", ["", PREFIX])
def test_every_route_answers(tiny, prefix):
    assert tiny.get(f"{prefix}/v1/models").json()["data"][0]["id"] == "tiny"
    assert tiny.get(f"{prefix}/health").status_code == 200
    assert tiny.get(f"{prefix}/version").json()["version"].startswith("0.3")
    assert "vllm:num_requests_running" in tiny.get(f"{prefix}/metrics").text
    tokens = tiny.post(f"{prefix}/tokenize", {"prompt": KOREAN}).json()["tokens"]
    assert tiny.post(f"{prefix}/detokenize", {"tokens": tokens}).json()["prompt"] == KOREAN
    client = tiny.openai.with_options(base_url=f"{tiny.url}{prefix}/v1")
    assert client.completions.create(model="tiny", **COMPLETION).usage.completion_tokens == 3
    stream = client.responses.create(model="tiny", input="Hi", max_output_tokens=3, stream=True)
    assert next(event.type for event in stream) == "response.created"
    message = tiny.post(f"{prefix}/v1/messages", CHAT | {"model": "tiny"}).json()
    assert message["usage"]["output_tokens"] == 3


@pytest.mark.parametrize(
    "path",
    [
        *("/predictions/tiny", "/predictions/tiny/1.0", "/invocations", "/models/tiny/invoke"),
        *("/tiny/predict", "/v1/models/tiny:predict", "/v2/models/tiny/infer"),
    ],
)
def test_a_request_with_no_path_goes_by_its_body(tiny, path):
    assert tiny.post(path, CHAT).json()["object"] == "chat.completion"
    assert tiny.post(path, COMPLETION).json()["object"] == "text_completion"
    assert "'messages' or 'prompt'" in tiny.post(path, {}).json()["error"]["message"]


def test_the_payload_may_be_a_form_field(tiny):
    for form in ({"data": {"body": json.dumps(CHAT)}}, {"files": {"data": json.dumps(CHAT)}}):
        assert tiny.http.post("/predictions/tiny", **form).json()["object"] == "chat.completion"


def test_grpc(tiny):
    assert json.loads(grpc_client.predict(tiny.grpc_port, "tiny", CHAT))["usage"]["total_tokens"]
    streamed = COMPLETION | {"stream": True}
    assert grpc_client.predict(tiny.grpc_port, "tiny", streamed).endswith(b"[DONE]\n\n")
    assert len(list(grpc_client.stream(tiny.grpc_port, "tiny", streamed))) > 1
    with pytest.raises(grpc.RpcError, match="'messages' or 'prompt'"):
        grpc_client.predict(tiny.grpc_port, "tiny", {})


def test_management_and_metrics_ports(tiny):
    assert tiny.admin.get("/models").json()["models"] == [{"modelName": "tiny", "modelUrl": "tiny"}]
    described = tiny.describe("tiny")
    assert (described["state"], described["engine"]["max_model_len"]) == ("ready", 32768)
    assert tiny.get("/ping").json() == {"status": "Healthy"}
    assert "openapi" in tiny.get("/api-description").json()
    tiny.complete()
    page = f"http://127.0.0.1:{tiny.port + 2}/metrics"
    wait_for(lambda: 'HandlerTime{ModelName="tiny"' in httpx.get(page).text)
    assert 'ts_inference_requests_total{model_name="tiny"' in httpx.get(page).text


def test_the_docs_page_needs_no_option(tiny):
    assert "swagger" in tiny.get("/docs").text


def test_one_scrape_has_vllms_series_and_ours(tiny):
    labels = {"route": "/v1/completions", "status": "200"}
    before = tiny.metric("tsvllm_requests_total", **labels)
    for _ in range(2):
        usage = tiny.complete(prompt="cache me " * 300).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] >= 512
    assert tiny.metric("tsvllm_requests_total", **labels) == before + 2
    assert {sample.name for sample in tiny.samples()} >= {
        *("vllm:num_requests_waiting", "vllm:time_to_first_token_seconds_count"),
        *("vllm:request_time_per_output_token_seconds_count", "vllm:kv_cache_usage_perc"),
        *("vllm:prefix_cache_hits_total", "tsvllm_refusals_total", "tsvllm_cancels_total"),
        *("tsvllm_engine_rebuilds_total", "tsvllm_worker_deaths_total"),
    }


def test_a_scrape_goes_on_without_a_frozen_worker(tiny):
    worker = tiny.worker
    worker.suspend()
    try:
        names = {sample.name for sample in tiny.samples()}
    finally:
        worker.resume()
    assert "tsvllm_worker_deaths_total" in names
    assert "vllm:num_requests_waiting" not in names
    assert tiny.complete().status_code == 200


@pytest.mark.parametrize("path", ["/v1/completions", f"{PREFIX}/v1/completions"])
def test_plain_curl_is_understood(tiny, path):
    body = json.dumps({"prompt": "a=b & 100% c+d", "max_tokens": 1, "echo": True})
    reply = subprocess.run(
        ["curl", "-s", tiny.url + path, "-d", body], capture_output=True, check=True
    )
    assert json.loads(reply.stdout)["choices"][0]["text"].startswith("a=b & 100% c+d")


def test_method_and_query_reach_the_handler(tiny):
    reply = tiny.get("/v1/completions")
    assert (reply.status_code, reply.headers["allow"]) == (405, "POST")
    assert tiny.get("/v1/responses/resp_1").status_code == 404
    assert "starting_after" in tiny.get("/v1/responses/resp_1?starting_after=x").text


def test_a_route_that_the_model_lacks_is_named(tiny):
    reply = tiny.post("/v1/embeddings", {"input": "Hi"})
    assert reply.status_code == 404
    assert "cannot serve /v1/embeddings" in reply.json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_larger_than_torchserves_limit_arrives(tiny, stream):
    prompts = ["x" * 8 + " " * 30000] * 230
    reply = tiny.complete(prompt=prompts, echo=True, max_tokens=1, stream=stream)
    assert len(reply.content) > 6_553_500
    chunks = list(events(reply))[:-1] if stream else [reply.json()]
    assert sum(len(chunk["choices"]) for chunk in chunks) == 230


def test_bad_requests_harm_no_running_one_and_no_idle_connection(tiny):
    def run(index):
        with tiny.stream(
            "/v1/completions", endless(max_tokens=800, temperature=0, prompt=str(index))
        ) as reply:
            return list(events(reply))

    patient = httpx.Limits(keepalive_expiry=None)
    with httpx.Client(base_url=tiny.url, limits=patient) as idle, ThreadPoolExecutor(16) as pool:
        connection = idle.get("/version").extensions["network_stream"]
        running = [pool.submit(run, index) for index in range(16)]
        wait_for_metric(tiny, "tsvllm_in_flight", 16)
        for body in (b"{", b"", b"[]", b'{"prompt": 5}', b"\xff", b'{"prompt": "\\ud800"}'):
            assert tiny.http.post("/v1/completions", content=body).status_code == 400
        assert tiny.complete(prompt="word " * 40000, stream=True).status_code == 400
        assert tiny.complete(model="other").status_code == 404
        assert tiny.get("/v1/nothing").json()["error"]["code"] == 404
        for result in running:
            *_, last, done = result.result()
            assert (last["choices"][0]["finish_reason"], done) == ("length", "[DONE]")
        assert idle.get("/version").extensions["network_stream"] is connection
    assert tiny.status()["models"][0]["workers"][0]["open"] == 0
    wait_for(lambda: tiny.status()["unsent"] == 0)


@pytest.mark.parametrize("half_close", [False, True])
def test_pipelined_requests_are_answered_in_order(tiny, half_close):
    """TorchServe answers /ping and the form itself, and knows nothing of the other requests."""
    form = b"body=" + json.dumps(COMPLETION).encode()
    asked = [
        request("POST /v1/completions", body=json.dumps(endless(max_tokens=100)).encode()),
        request("POST /predictions/tiny", FORM, body=form),
        *[request("GET /ping"), request("GET /version")] * 100,
        request("GET /ping", "Connection: close"),
        request("GET /version"),
    ]
    with Connection(tiny.port) as client:
        client.send(b"".join(asked))
        if half_close:
            client.socket.shutdown(socket.SHUT_WR)
        bodies = [json.loads(reply.body) for reply in iter(client.reply, None)]
    assert [body["usage"]["completion_tokens"] for body in bodies[:2]] == [100, 3]
    assert [next(iter(body)) for body in bodies[2:]] == ["status", "version"] * 100 + ["status"]


@pytest.mark.parametrize(
    "fields",
    [{"stream": True}, {}, {"stream": True, "logprobs": 1}, {"logprobs": 1}],
    ids=["fast stream", "fast whole", "vllm stream", "vllm whole"],
)
def test_the_engine_drops_the_request_of_a_client_that_leaves(tiny, fields):
    before = tiny.metric("tsvllm_cancels_total")
    with dropping_endless_requests(tiny), connect(tiny, endless(**fields)):
        wait_for_metric(tiny, "vllm:num_requests_running", 1)
    assert tiny.metric("tsvllm_cancels_total") == before + 1


def test_queued_requests_are_dropped_too(tiny):
    with dropping_endless_requests(tiny), ExitStack() as clients:
        for _ in range(2):
            clients.enter_context(connect(tiny, endless(n=100, temperature=0.5)))
        wait_for(lambda: tiny.metric("vllm:num_requests_waiting") > 0)


def test_a_grpc_client_that_leaves_is_dropped(tiny):
    with dropping_endless_requests(tiny):
        stream = grpc_client.stream(tiny.grpc_port, "tiny", endless(stream=True))
        next(stream)
        stream.close()


def test_the_openai_client_sees_errors_as_its_own(tiny):
    with pytest.raises(openai.NotFoundError, match="does not exist"):
        tiny.openai.completions.create(model="other", prompt="Hi")


def test_vllms_own_benchmark_runs_unchanged(tiny, long_model):
    run = "import sys; from vllm.benchmarks import serve; import vllm.utils.argparse_utils as a; "
    run += "p = a.FlexibleArgumentParser(); serve.add_cli_args(p); serve.main(p.parse_args())"
    options = ["--base-url", tiny.url, "--model", "tiny", "--tokenizer", str(long_model)]
    options += ["--random-input-len=256", "--random-output-len=16", "--num-prompts=32"]
    result = subprocess.run(
        [sys.executable, "-c", run, *options, "--max-concurrency=16"],
        capture_output=True,
        text=True,
        check=False,
    )
    assert re.search(r"Successful requests:\s+32\b", result.stdout), result.stderr[-2000:]
