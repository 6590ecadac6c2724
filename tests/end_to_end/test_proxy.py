"""A server on a Unix socket, under a root path, behind a real nginx with TLS and its defaults."""

import json
import os
import re
import shutil
import ssl
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest

from certificates import make_certificate
from servers import (
    PATIENCE_S,
    START_TIMEOUT_S,
    Process,
    Server,
    events,
    free_ports,
    wait_for,
    write_config,
)

KEYS = "first-key,second-key"
BODY = {"prompt": "Hi", "max_tokens": 1}
NGINX = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
    uwsgi_temp_path .; scgi_temp_path .;
    server {{
        listen 127.0.0.1:{port} ssl;
        ssl_certificate {certificate};
        ssl_certificate_key {key};
        location / {{ proxy_pass http://unix:{socket}; }}
        location /llm/v1/messages/batches {{
            proxy_pass http://unix:{socket};
            proxy_set_header X-Forwarded-Host $http_host;
            proxy_set_header X-Forwarded-Proto $scheme;
        }}
    }}
}}
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("proxy")
    handler = {"entry": str(Path(__file__).with_name("paced_handler.py"))}
    config = write_config(folder / "tiny.yaml", tiny_model, handler=handler)
    flags = ["--uds", folder / "s", "--root-path", "/llm/"]
    with Server(folder, config, *flags, key="second-key", env={"VLLM_API_KEY": KEYS}) as server:
        transport = httpx.HTTPTransport(uds=str(folder / "s"))
        server.http = httpx.Client(transport=transport, headers=server.auth, timeout=PATIENCE_S)

        def pings():
            assert server.process.poll() is None, server.output
            with suppress(httpx.TransportError):
                return server.get("/ping").status_code == 200

        wait_for(pings, START_TIMEOUT_S)
        server.after_first_ping = server.complete()
        yield server


@pytest.fixture
def nginx(server, tmp_path):
    port, (certificate, key) = free_ports(1), make_certificate(tmp_path, "nginx")
    settings = NGINX.format(port=port, certificate=certificate, key=key, socket=server.folder / "s")
    (tmp_path / "nginx.conf").write_text(settings)
    program = shutil.which("nginx")
    assert program, "install nginx, and put it on PATH"
    command = [program, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]
    trust = ssl.create_default_context(cafile=certificate)
    with Process(command, tmp_path, port, key=server.key, scheme="https", verify=trust) as proxy:
        yield proxy.wait_ready()


def test_ping_is_200_only_once_a_request_can_be_served(server):
    assert server.after_first_ping.status_code == 200


def test_two_streams_through_nginx_arrive_token_by_token(nginx, tmp_path):
    """Each event leaves the server only after the one before has reached the client."""
    gates = [tmp_path / "a", tmp_path / "b"]
    with ExitStack() as open_streams:
        streams = []
        for gate in gates:
            gate.mkdir()
            (gate / "0").touch()
            body = {"prompt": "Hi", "max_tokens": 500, "ignore_eos": True, "user": str(gate)}
            body["n"] = 5  # an event for each, even if the engine's tokens are joined
            reply = open_streams.enter_context(nginx.stream("/llm/v1/completions", body))
            streams.append(events(reply))
        for sent in range(5):
            for gate, stream in zip(gates, streams, strict=True):
                (gate / str(sent)).touch()
                assert next(stream)["object"] == "text_completion"


@pytest.mark.parametrize("prefix", ["", "/llm"])
def test_routes_answer_with_and_without_the_root_path_and_need_the_key(server, prefix):
    nobody = {"authorization": ""}
    for path in ("/v1/completions", "/predictions/tiny"):
        assert server.post(prefix + path, BODY).status_code == 200
        assert server.post(prefix + path, BODY, headers=nobody).status_code == 401
    assert server.get(f"{prefix}/health", headers=nobody).status_code == 200
    assert server.get(f"{prefix}/llmx/version").status_code == 404


def test_the_printed_curl_line_works(server):
    [line] = wait_for(lambda: re.findall(r"^curl .*", server.output, re.MULTILINE))
    env = {"PATH": os.environ["PATH"], "VLLM_API_KEY": KEYS}
    pasted = subprocess.run(line, shell=True, env=env, capture_output=True, check=True)
    assert json.loads(pasted.stdout)["object"] == "chat.completion"


def test_a_batchs_results_url_leads_through_the_proxy(nginx):
    params = {"model": "gone", "max_tokens": 1, "messages": []}
    body = {"requests": [{"custom_id": "a", "params": params}]}
    path = "/llm/v1/messages/batches/" + nginx.post("/llm/v1/messages/batches", body).json()["id"]
    url = wait_for(lambda: nginx.get(path).json()["results_url"])
    assert url == f"{nginx.url}{path}/results"
    assert nginx.http.get(url).json()["custom_id"] == "a"
