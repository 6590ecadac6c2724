"""A team's server: two models on IPv6 and IPv4, and no keys but those of a file."""

import itertools
import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest

import grpc_client
from servers import Endpoint, Server, connect, endless, events, tsvllm, wait_for, write_config
from teams import keys

BODY = {"prompt": "Hi", "max_tokens": 2, "ignore_eos": True}
NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def server(tmp_path_factory, long_model):
    folder = tmp_path_factory.mktemp("keys")
    file = folder / "keys.yaml"
    configs = [write_config(folder / f"{name}.yaml", long_model, name) for name in "ab"]
    key = keys(file, "add", "boss", "--role", "admin")
    flags = ["--keys", file, "--host", "::", "--access-log"]
    with Server(folder, *configs, *flags, key=key) as server:
        server.file = file
        yield server.wait_ready()


@pytest.fixture
def member(server):
    """Adds a key while the server runs, and returns a client that holds it."""

    def add(*options):
        name = f"member-{next(NUMBERS)}"
        client = Endpoint(server.url, keys(server.file, "add", name, *options))
        client.name, client.port = name, server.port
        client.admin = Endpoint(server.admin.url, client.key)
        wait_for(lambda: client.get("/v1/models").status_code != 401)
        return client

    return add


def grpc_status(server, client, model="a"):
    try:
        grpc_client.predict(server.grpc_port, model, BODY, client.key)
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def tokens(server, client, kind, model="a"):
    return server.metric("tsvllm_key_tokens_total", key=client.name, model_name=model, kind=kind)


def test_both_ip_versions_reach_the_model_and_the_log_names_key_and_client(server, member):
    client = member()
    for host, address in (("[::1]", "::1"), ("127.0.0.1", "127.0.0.1")):
        Endpoint(f"http://{host}:{server.port}", client.key).complete().raise_for_status()
        check_logged(server, f"key={client.name}", f"client={address}")
    client.post("/v1/completions", BODY, headers={"x-forwarded-for": "1.1.1.1, 10.0.0.7"})
    check_logged(server, f"key={client.name}", "client=10.0.0.7")


def check_logged(server, *words):
    def logged():
        return any(set(words) <= set(line.split()) for line in server.log.splitlines())

    wait_for(logged, what=lambda: (words, server.log[-1000:]))


def test_a_revoked_key_fails_on_http_and_grpc(server, member):
    client = member()
    assert (client.complete().status_code, grpc_status(server, client)) == (200, "OK")
    keys(server.file, "revoke", client.name)
    wait_for(lambda: client.get("/version").status_code == 401)
    assert client.post("/predictions/a", BODY).status_code == 401
    assert grpc_status(server, client) == "UNAUTHENTICATED"


def test_a_broken_edit_is_logged_and_the_last_good_keys_stay(server, member):
    client, good = member(), server.file.read_text()
    try:
        server.file.write_text(good + "    max_in_flihgt: 1\n")
        wait_for(lambda: f"keys.yaml:{len(good.splitlines()) + 1}: unknown setting" in server.log)
        assert client.complete().status_code == 200
        server.file.unlink()
        wait_for(lambda: "stay in force: cannot read" in server.log)
        assert client.complete().status_code == 200
        assert httpx.get(f"{server.url}/v1/models").status_code == 401
        server.file.write_text(good + "    role: metrics\n")
        wait_for(lambda: client.complete().status_code == 403)
    finally:
        server.file.write_text(good)


@pytest.mark.parametrize(
    ("role", "expected"),
    [
        ("user", [200, 403, 403, 403, 403, "OK"]),
        ("metrics", [403, 200, 403, 403, 403, "PERMISSION_DENIED"]),
        ("admin", [200, 200, 200, 200, 404, "OK"]),
    ],
)
def test_roles(server, member, role, expected):
    client = member("--role", role)
    replies = [
        client.complete(),
        client.get("/metrics"),
        client.get("/predictions/a/1.0/%6detrics"),
    ]
    replies += [client.admin.get("/tsvllm/status"), client.admin.http.delete("/models/nothing")]
    assert [*(reply.status_code for reply in replies), grpc_status(server, client)] == expected


@pytest.mark.parametrize("path", ["/metrics/", "/metrics/x", "/predictions/a/1.0/metrics2"])
def test_a_user_gets_the_metrics_under_no_other_path(member, path):
    assert member().get(path).status_code == 403


def test_changes_to_the_models_are_logged_with_the_keys_name(server, member):
    assert tsvllm("load", "a", "--port", server.port, "--api-key", server.key).returncode == 0
    check_logged(server, "change", "key=boss", "load:")
    server.admin.http.put("/models/a/1.0/set-default").raise_for_status()
    check_logged(server, "change", "key=boss", "/models/a/1.0/set-default", "status=200")
    call = server.grpc_port + 1, f"{grpc_client.MANAGEMENT}/SetDefault"
    message = grpc_client.field(1, b"a") + grpc_client.field(2, b"1.0")
    grpc_client.call(*call, message, server.key)
    check_logged(server, "change", "key=boss", "SetDefault", "a", "status=OK")
    with pytest.raises(grpc.RpcError, match="needs a key with the role admin"):
        grpc_client.call(*call, message, member().key)
    assert httpx.get(f"{server.admin.url}/models").status_code == 401


def test_a_key_lists_and_calls_only_its_models(server, member):
    client = member("--models", "b")
    assert [model.id for model in client.openai.models.list()] == ["b"]
    assert client.complete().json()["model"] == client.complete(model="b").json()["model"] == "b"
    assert "only these models: b" in client.complete(model="a").json()["error"]["message"]
    for path in (
        *("/predictions/a", "/predictions/a/1.0/v1/completions", "/a/predict", "/models/a/invoke"),
        *("/invocations?model_name=a", "/v1/models/a:predict", "/v2/models/a/generate"),
    ):
        assert client.post(path, BODY).status_code == 403, path
    assert client.http.post("/predictions/a", data={"body": json.dumps(BODY)}).status_code == 403
    assert client.get("/v1/models/a").status_code in (403, 404)
    assert [grpc_status(server, client, model) for model in "ab"] == ["PERMISSION_DENIED", "OK"]


def test_max_in_flight_holds_over_all_models_and_a_hang_up_frees_the_place(server, member):
    client = member("--max-in-flight", 1)
    for _ in range(5):
        assert (client.complete().status_code, grpc_status(server, client)) == (200, "OK")
        client.http.post("/predictions/a", data={"body": json.dumps(BODY)}).raise_for_status()
    with client.stream("/v1/completions", endless(model="a")):
        refused = client.complete(model="b")
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert refused.headers["x-ratelimit-limit-requests"] == "1"
        assert refused.headers["x-ratelimit-remaining-requests"] == "0"
        assert "max_in_flight" in refused.json()["error"]["message"]
        assert grpc_status(server, client) == "RESOURCE_EXHAUSTED"
        assert client.get("/v1/models").status_code == server.complete().status_code == 200
    assert client.complete().status_code == 200
    for body in [endless(), endless(stream=True)] * 3:
        with connect(client, body):
            wait_for(lambda: server.get("/load").json()["server_load"] == 1)
        assert client.complete().status_code == 200
    with connect(client, endless()) as only_done_sending:
        only_done_sending.shutdown(socket.SHUT_WR)
        wait_for(lambda: server.get("/load").json()["server_load"] == 1)
        assert client.complete().status_code == 429
    wait_for(lambda: client.complete().status_code == 200)
    stream = grpc_client.stream(server.grpc_port, "a", endless(stream=True), client.key)
    next(stream)
    assert client.complete().status_code == 429
    stream.close()
    wait_for(lambda: client.complete().status_code == 200)


@pytest.mark.parametrize(
    ("limit", "prompt", "output", "served"),
    [("--tokens-per-day", 1500, 1, 2), ("--tokens-per-month", 10, 500, 4)],
)
def test_a_burst_on_two_models_does_not_pass_a_budget(member, limit, prompt, output, served):
    client = member(limit, 2000)
    body = endless(prompt=[7] * prompt, max_tokens=output)
    with ThreadPoolExecutor(40) as pool:
        replies = list(pool.map(lambda model: client.complete(**body, model=model), "ab" * 20))
    assert sorted(reply.status_code for reply in replies) == [200] * served + [429] * (40 - served)
    refused = client.complete()
    assert (
        refused.json()["error"]["type"] == refused.json()["error"]["code"] == "insufficient_quota"
    )
    assert refused.headers["x-should-retry"] == "false"
    assert client.post("/v1/messages", BODY).json()["error"]["type"] == "billing_error"


def test_a_burst_that_fits_a_budget_is_served_though_its_bytes_do_not_fit(member):
    client = member("--tokens-per-day", 2000)
    with ThreadPoolExecutor(20) as pool:
        replies = pool.map(lambda _: client.complete(user="x" * 5000), range(20))
    assert {reply.status_code for reply in replies} == {200}


def test_a_rotated_key_is_replaced_at_once_and_keeps_its_limits(server, member):
    client = member("--models", "b")
    rotated = Endpoint(server.url, keys(server.file, "rotate", client.name))
    wait_for(lambda: rotated.complete().status_code == 200)
    assert (client.complete().status_code, rotated.complete(model="a").status_code) == (401, 403)


def test_a_client_that_hangs_up_is_charged_against_tokens_per_minute(server, member):
    client = member("--tokens-per-minute", 10)
    before = server.metric("vllm:generation_tokens_total")
    with connect(client, endless()):
        wait_for(lambda: server.metric("vllm:generation_tokens_total") > before + 200)
    wait_for(lambda: tokens(server, client, "output") > 200)
    refused = client.complete(model="b")
    assert "tokens_per_minute" in refused.json()["error"]["message"]
    assert (refused.status_code, refused.headers["x-ratelimit-remaining-tokens"]) == (429, "0")
    assert int(refused.headers["retry-after"]) > 600


def test_usage_is_counted_on_every_way_in(server, member):
    client = member()
    prompt = client.post("/v1/completions", BODY).json()["usage"]["prompt_tokens"]
    with client.stream("/v1/completions", BODY) as reply:
        assert "[DONE]" in events(reply)
    client.http.post("/predictions/a", data={"body": json.dumps(BODY)})
    grpc_status(server, client)
    expected = {"key": client.name, "model": "a", "prompt": 4 * prompt, "cached": 0, "output": 8}
    wait_for(lambda: expected in server.status()["usage"], what=server.status)
    assert [tokens(server, client, kind) for kind in ("prompt", "output")] == [4 * prompt, 8]


def test_no_keys_text_reaches_a_file_a_child_or_a_metric(server, member):
    client = member()
    client.complete()
    client.get("/metrics")
    texts = [server.get("/metrics").text, json.dumps(server.status())]
    texts += [str(p.cmdline()) + str(p.environ()) for p in server.family()]
    texts += [f.read_text(errors="replace") for f in server.folder.rglob("*") if f.is_file()]
    assert not [text[:200] for text in texts if client.key in text or server.key in text]


def test_no_encoding_of_a_body_hides_an_admins_route(member):
    body = json.dumps({"lora_name": "x"}).encode("utf-16")
    assert member().post("/v1/unload_lora_adapter", content=body).status_code == 403


def test_a_form_that_names_its_model_is_checked_and_counted(server, member):
    client = member("--models", "a")

    def post(name):
        return client.post(
            "/invocations", data={"model_name": name}, files={"data": json.dumps(BODY)}
        )

    assert (post("b").status_code, post("a").status_code) == (403, 200)
    wait_for(lambda: tokens(server, client, "output") == 2)


def test_many_prompts_take_a_key_only_so_far_past_its_limit(server, member):
    client = member("--tokens-per-minute", 1000)
    prompts = [f"Story {number}" for number in range(256)]
    assert client.complete(prompt=prompts, n=2, temperature=1, max_tokens=32).status_code == 429
    assert 1000 < tokens(server, client, "output") < 4000
    assert re.search(r"in \d+ (s|min)", client.complete().json()["error"]["message"])


def test_a_key_that_is_revoked_while_its_request_waits_is_refused(server, member):
    client, engines = member(), server.engines
    for engine in engines:
        engine.suspend()
    try:
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(client.complete)
            wait_for(lambda: server.get("/predictions/a/1.0/load").json()["server_load"] == 1)
            keys(server.file, "revoke", client.name)
            assert waiting.result().status_code == 401
    finally:
        for engine in engines:
            engine.resume()


def test_two_slashes_are_served_with_the_same_check(server, member):
    assert member().get("/v1//models").status_code == 200
    assert httpx.get(f"{server.url}/v1//models").status_code == 401


def test_a_wrong_name_gets_the_nearest_that_the_key_may_use(member):
    assert "`b`" in member().complete(model="B").text
    assert "`b`" not in member("--models", "a").complete(model="B").text
