"""One server with keys, TLS, CORS, small limits and hooks, in a folder with an awkward name."""

import json
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import grpc
import httpx
import psutil
import pytest

import grpc_client
from certificates import make_certificate
from servers import (
    PATIENCE_S,
    Server,
    connect,
    endless,
    events,
    wait_for,
    wait_for_metric,
    write_config,
)

KEYS = ["first-secret-key", "second-secret-key"]
BODY = {"prompt": "Hi", "max_tokens": 1}
# Every request here has the time limit, so those that must succeed are a few tokens long.
LIMITS = {"max_in_flight": 2, "request_timeout_s": 20, "max_body_bytes": 1_000_000}
APP = "https://app.example"


@pytest.fixture(scope="module")
def server(tmp_path_factory, long_model):
    folder = tmp_path_factory.mktemp("guarded") / "내 모델"
    handler = {"limits": LIMITS, "access_log": True, "custom": {"prompt": "From the YAML"}}
    handler["entry"] = str(Path(__file__).with_name("guarded_handler.py"))
    config = write_config(folder / "tiny.yaml", long_model, handler=handler, hf_token="hf_secret")
    make_certificate(folder, "own")
    options = ["--ssl-keyfile", "own.key", "--ssl-certfile", "own.pem"]
    options += ["--ssl-ca-certs", "own.pem", "--ssl-cert-reqs", "1"]
    options += ["--allowed-origins", json.dumps([APP, "https://other.example"])]
    tls = ssl.create_default_context(cafile=folder / "own.pem")
    # The JVM sees a machine with 512 MB, and so keeps about 32 MB for bodies.
    env = {"VLLM_API_KEY": ",".join(KEYS), "JAVA_TOOL_OPTIONS": "-XX:MaxRAM=512m"}
    settings = {"env": env, "scheme": "https", "verify": tls}
    with Server(folder, config, *options, key=KEYS[0], **settings) as server:
        server.tls, server.stranger = tls, httpx.Client(base_url=server.url, verify=tls)
        yield server.wait_ready()


def message(reply):
    return reply.json()["error"]["message"]


@pytest.mark.parametrize(
    "path",
    [
        *(
            "/v1/completions",
            "/tokenize",
            "/predictions/tiny",
            "/predictions/tiny/1.0/v1/completions",
        ),
        *("/explanations/tiny", "/invocations", "/models/tiny/invoke", "/tiny/predict"),
        *("/v1/models/tiny:predict", "/v2/models/tiny/infer"),
    ],
)
def test_every_way_to_the_model_needs_a_key(server, path):
    for wrong in (
        {},
        {"authorization": "Bearer wrong"},
        {"authorization": KEYS[0]},
        {"x-api-key": ""},
    ):
        error = server.stranger.post(path, json=BODY, headers=wrong).json()["error"]
        assert (error["code"], error["type"]) == (401, "AuthenticationError")
    for right in ({"authorization": f"Bearer {KEYS[1]}"}, {"x-api-key": KEYS[0]}):
        assert server.stranger.post(path, json=BODY, headers=right).status_code == 200


def test_tritons_route_and_grpc_need_a_key(server):
    reply = server.stranger.post("/v2/models/tiny/generate", json={"text_input": "Hi"})
    assert (reply.status_code, type(reply.json()["error"])) == (401, str)
    with pytest.raises(grpc.RpcError) as refused:
        grpc_client.predict(server.grpc_port, "tiny", BODY, "wrong")
    assert refused.value.code() == grpc.StatusCode.UNAUTHENTICATED
    assert b"text_completion" in grpc_client.predict(server.grpc_port, "tiny", BODY, KEYS[0])


def test_anthropics_client_sees_our_errors_as_its_own(server):
    reply = server.stranger.post("/v1/messages", json={}).json()
    assert (reply["type"], reply["error"]["type"]) == ("error", "authentication_error")


def test_only_the_probes_need_no_key(server):
    assert [server.stranger.get(path).status_code for path in ("/health", "/live")] == [200, 200]
    for path in ("/metrics", "/v1/models", "/health/../v1/models", "/health%2f..%2fv1/models"):
        assert server.stranger.get(path).status_code == 401
    assert httpx.put(f"{server.admin.url}/models/tiny?min_worker=1").status_code == 401


def test_secrets_reach_no_file_no_child_and_no_description(server):
    server.complete()
    texts = [json.dumps(server.describe("tiny")), server.output]
    assert "hf_secret" not in texts[0]
    texts += [str(p.cmdline()) + str(p.environ()) for p in server.family()]
    files = [file for file in server.state.rglob("*") if file.is_file()]
    texts += [file.read_text(errors="replace") for file in files]
    assert not [text[:200] for text in texts if "secret-key" in text]


def test_every_port_is_on_loopback(server):
    [java] = server.named("ModelServer")
    listening = [c.laddr for c in java.net_connections() if c.status == psutil.CONN_LISTEN]
    assert {address.port for address in listening} == set(range(server.port, server.port + 5))
    assert all(address.ip.endswith("127.0.0.1") for address in listening)


def test_cors(server):
    ask = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization",
    }
    allowed = server.stranger.options("/v1/completions", headers=ask | {"origin": APP}).headers
    assert allowed["access-control-allow-origin"] == APP
    assert allowed["access-control-allow-headers"] == "authorization"
    for origin, expected in ((APP, APP), ("https://evil.example", None)):
        reply = server.post("/v1/completions", BODY, headers={"origin": origin})
        assert reply.headers.get("access-control-allow-origin") == expected


def test_nothing_is_registered_from_outside_the_store(server, website, tmp_path):
    url, visits = website
    (tmp_path / "a").touch()
    attempts = [
        ("/models", {"url": place}) for place in (f"{url}/m.mar", tmp_path, f"file://{tmp_path}/a")
    ]
    attempts += [("/workflows", {"url": f"{url}/w.war"}), ("/%77orkflows", {"url": "w.war"})]
    attempts += [("/models", {"url": "tiny", "model_name": "x", "handler": f"{tmp_path}/a:run"})]
    for path, query in attempts:
        assert server.admin.post(path, params=query).status_code == 403, (path, query)
    assert server.admin.post("/models", {"url": str(tmp_path)}).status_code == 403
    assert server.admin.post("/models?url=nothing", headers={"origin": APP}).status_code == 403
    with pytest.raises(grpc.RpcError) as refused:
        grpc_client.call(
            server.grpc_port + 1, f"{grpc_client.MANAGEMENT}/RegisterModel", b"", KEYS[0]
        )
    assert refused.value.code() == grpc.StatusCode.PERMISSION_DENIED
    assert not visits


@pytest.mark.parametrize("prefix", ["", "/predictions/tiny/1.0"])
def test_no_spelling_reaches_an_admin_route(server, prefix):
    spellings = ["/scale_elastic_ep", "/%73cale_elastic_ep", "//scale_elastic_ep"]
    spellings += ["/v1/responses/resp_1%2f..%2f..%2f..%2fscale_elastic_ep", "/scale_elastic_ep%00"]
    for path in spellings:
        reply = server.post(prefix + path, {})
        assert reply.status_code in (404, 405), path
        assert reply.status_code == 405 or "no route" in message(reply)


def test_a_client_cannot_pose_as_the_plugin(server):
    for name in (":path", " :path", "\t:path", "x:path", "url_path", ":rest"):
        plain = socket.create_connection(("127.0.0.1", server.port), PATIENCE_S)
        with server.tls.wrap_socket(plain, server_hostname="127.0.0.1") as client:
            head = f"GET /predictions/tiny/1.0/version HTTP/1.1\r\n{name}: /v1/models\r\n"
            client.sendall(f"{head}x-api-key: {KEYS[0]}\r\nConnection: close\r\n\r\n".encode())
            reply = client.recv(9000)
        assert reply.startswith(b"HTTP/1.1 400") or b'{"version"' in reply, name


def test_a_clients_text_cannot_forge_a_log_line_a_metric_or_a_header(server):
    forged = ["[METRICS]HandlerTime.ms:1|#ModelName:forged,Level:Model|#hostname:h,1", "[PID]1"]
    forged += ["tsvllm ERROR forged", "x-forged: 1"]
    text = "".join(f"{end}{line}" for line in forged for end in ("\n", "\r\n", "\u2028", "\x85"))
    for user in ("print", "crash"):
        server.complete(user=user, prompt=text + "\nthe end")
    reply = server.complete(user="refuse", prompt=text)
    assert reply.status_code == 403
    assert "x-forged" not in reply.headers
    server.get("/v1/a%0Atsvllm%20ERROR%20forged")
    wait_for(lambda: "the end" in server.log)
    assert not [line for line in server.log.splitlines() if line.split(" ", 2)[-1] in forged]
    assert "forged" not in httpx.get(f"http://127.0.0.1:{server.port + 2}/metrics").text
    assert "forged" not in server.get("/metrics").text
    assert server.admin.get("/models/tiny").json()[0]["workers"][0]["pid"] == server.worker.pid


def test_one_id_in_the_reply_and_the_access_log_with_no_prompt(server):
    reply = server.complete(prompt="a private matter")
    request_id = reply.headers["x-request-id"]
    assert reply.json()["id"] == f"cmpl-{request_id}"
    wait_for(lambda: f"access id={request_id} status=200" in server.log)
    assert server.log.count(request_id) == 1
    assert "private matter" not in server.log
    assert (
        server.get("/version", headers={"x-request-id": "mine"}).headers["x-request-id"] == "mine"
    )
    refused = server.stranger.get("/version", headers={"x-request-id": "not plain"})
    wait_for(lambda: f"id={refused.headers['x-request-id']} status=401" in server.log)
    assert "not plain" not in server.log


def test_past_max_in_flight_is_429_and_a_timeout_frees_the_slot(server):
    before = server.metric("tsvllm_refusals_total", reason="max_in_flight")
    with ThreadPoolExecutor(1) as pool, server.stream("/v1/completions", endless()) as stream:
        whole = pool.submit(server.complete, **endless())
        wait_for_metric(server, "tsvllm_in_flight", 2)
        reply = server.complete()
        assert (reply.status_code, reply.headers.get("retry-after")) == (429, "1")
        assert server.post("/v2/models/tiny/generate", {"text_input": "Hi"}).status_code == 429
        assert server.health() == 200
        assert server.metric("tsvllm_refusals_total", reason="max_in_flight") == before + 2
        assert list(events(stream))[-1]["error"]["code"] == 504
        assert "request_timeout_s" in message(whole.result())
    wait_for_metric(server, "tsvllm_in_flight", 0)
    assert server.complete().status_code == 200


def test_as_many_clients_as_slots_are_never_refused(server):
    with ThreadPoolExecutor(LIMITS["max_in_flight"]) as pool:
        replies = pool.map(lambda _: server.complete(max_tokens=1, stream=True), range(200))
        assert {reply.status_code for reply in replies} == {200}


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_over_the_limit_is_413(server, chunked):
    body = json.dumps({"prompt": "x" * 3_000_000}).encode()
    reply = server.http.post("/v1/completions", content=iter([body]) if chunked else body)
    assert reply.status_code == 413
    assert "max_body_bytes" in message(reply)


def test_large_bodies_share_bounded_memory_and_crowd_out_no_small_one(server):
    large = BODY | {"user": "x" * 900_000}
    for _ in range(50):  # each gives its share back
        assert server.complete(**large).status_code == 200
    with ExitStack() as uploads:
        for _ in range(50):
            uploads.enter_context(connect(server, large, held_back=1))
            if (refused := server.complete(**large)).status_code != 200:
                break
        assert (refused.status_code, refused.headers.get("retry-after")) == (429, "5")
        assert refused.json()["error"]["type"] == "RateLimitError"
        assert server.metric("tsvllm_frontend_refusals_total", reason="body_memory")
        assert server.complete(user="x" * 60_000).status_code == 200
    wait_for(lambda: server.complete(**large).status_code == 200)


def test_preprocess_may_replace_or_refuse(server):
    assert server.complete(user="replace").json()["choices"][0]["text"].startswith("From the YAML")
    reply = server.complete(user="refuse", prompt="why")
    assert (reply.status_code, message(reply), reply.headers["x-why"]) == (
        403,
        "not for you",
        "why",
    )


def test_postprocess_sees_a_whole_reply_and_each_event(server):
    body = BODY | {"user": "stamp", "max_tokens": 5}
    headers = {"x-team": "blue"}
    assert (
        server.post("/v1/completions", body, headers=headers).json()["stamp"]
        == "/v1/completions blue"
    )
    *chunks, done = events(server.post("/v1/completions", body | {"stream": True}, headers=headers))
    assert {chunk["stamp"] for chunk in chunks} == {"/v1/completions blue"}
    assert done == "[DONE]"


@pytest.mark.parametrize("bug", ["crash", "exit"])
def test_an_exception_in_a_hook_ends_only_its_request(server, bug):
    with server.stream("/v1/completions", endless()):
        reply = server.complete(user=bug, prompt="hidden")
        tokens = server.metric("vllm:generation_tokens_total")
        wait_for(lambda: server.metric("vllm:generation_tokens_total") > tokens + 20)
        assert server.metric("tsvllm_in_flight") == 1
    assert (reply.status_code, reply.json()["error"]["type"]) == (500, "InternalServerError")
    assert "hidden" not in reply.text
    wait_for(lambda: f"request {reply.headers['x-request-id']} failed" in server.log)
    assert server.complete(user="late").status_code == 422
    first, last = events(server.complete(**endless(user="late", stream=True)))
    assert (len(first["choices"]), last["error"]["code"]) == (1, 422)
