"""Addresses, TLS and connections, on a real TorchServe that has no model and so starts quickly."""

import argparse
import os
import shlex
import socket
import ssl
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import pytest

from certificates import KEY_KINDS, make_certificate
from raw_http import Connection, request
from servers import PATIENCE_S, Stock, free_ports, tsvllm, wait_for
from tsvllm.controller.launch import listen
from tsvllm.controller.launch.torchserve import TorchServe
from tsvllm.errors import TsvllmError
from tsvllm.keys import digest


@contextmanager
def front_end(folder, *flags, env=None):
    parser = argparse.ArgumentParser()
    listen.add_flags(parser.add_argument)
    words = [*flags, "--port", free_ports()]
    where = listen.from_arguments(parser.parse_args(list(map(str, words))), {})
    where.check()
    server = TorchServe(folder, where.properties(), env or {})

    def started():
        assert server.process.poll() is None, server.describe_exit()
        with socket.socket() as probe:  # the metrics port opens last
            return probe.connect_ex(("127.0.0.1", where.port + 2)) == 0

    try:
        wait_for(started)
        yield where
    finally:
        server.stop()


def pasted(where, path, **env):
    """The status that the line which `serve` prints gets, in a shell."""
    line = f"{where.curl}{path} --silent --output /dev/null --write-out '%{{http_code}}'"
    environment = {"PATH": os.environ["PATH"]} | env
    return subprocess.run(
        line, shell=True, env=environment, capture_output=True, check=False
    ).stdout


def handshake(port, trusted, own=(), newest=ssl.TLSVersion.TLSv1_3, ciphers=None):
    """The protocol and the cipher of a connection that got a reply; None if it got none."""
    context = ssl.create_default_context(cafile=trusted)
    context.maximum_version = newest
    if own:
        context.load_cert_chain(*own)
    if ciphers:
        context.set_ciphers(ciphers)
    try:
        plain = socket.create_connection(("127.0.0.1", port), PATIENCE_S)
        with context.wrap_socket(plain, server_hostname="127.0.0.1") as client:
            client.sendall(request("GET /live"))
            if client.recv(100).startswith(b"HTTP/1.1 200"):
                return client.version(), client.cipher()[0]
    except (ssl.SSLError, ConnectionError):
        pass
    return None


def test_ipv6_loopback_is_not_ipv4s(tmp_path):
    with front_end(tmp_path, "--host", "::1") as where:
        assert pasted(where, "/live") == b"200"
        with pytest.raises(ConnectionRefusedError):
            Connection(where.port)


def test_no_web_page_reaches_any_port_of_a_server_with_no_keys(tmp_path):
    flags = ["--allowed-hosts", "LLM.example:443", "*.lan.example"]
    with front_end(tmp_path, *flags, "--allowed-origins", "https://app.example/") as where:
        for offset, path in enumerate(["/live", "/models", "/metrics"]):
            url = f"http://127.0.0.1:{where.port + offset}"
            for header, value, flag in [
                ("host", "other.example", "--allowed-hosts"),
                ("host", "llm.example.other.example:80", "--allowed-hosts"),
                ("origin", "http://other.example", "--allowed-origins"),
                ("origin", "http://127.0.0.1:3000", "--allowed-origins"),
            ]:
                for method in ("GET", "POST", "OPTIONS"):
                    reply = httpx.request(method, url + path, headers={header: value})
                    assert (reply.status_code, flag in reply.text) == (403, True), (path, value)
            allowed = [{"host": name} for name in ("llm.example", "a.lan.example:8", "localhost")]
            for headers in [{}, {"origin": url}, {"origin": "https://app.example"}, *allowed]:
                assert httpx.get(url + path, headers=headers).status_code == 200, (path, headers)
        for path in ("/v1/files", "/ui/api/me"):
            reply = httpx.get(where.url + path, headers={"origin": "null"})
            assert reply.status_code == 403


def test_client_certificates_and_ciphers(tmp_path):
    certificate, _ = root = make_certificate(tmp_path, "root")
    intermediate = make_certificate(tmp_path, "intermediate", issuer=root)
    own, key = make_certificate(tmp_path, "server", issuer=intermediate)
    member, stranger = (make_certificate(tmp_path, name) for name in ("member", "stranger"))
    both = tmp_path / "both.pem"
    chain = "A note.\n".join(file.read_text() for file in (key, own, intermediate[0]))
    both.write_text(chain, encoding="utf-8-sig", newline="\r\n")
    cipher = "ECDHE-ECDSA-CHACHA20-POLY1305"
    flags = ["--ssl-certfile", both, "--ssl-ca-certs", member[0], "--ssl-cert-reqs", 2]
    with front_end(tmp_path, *flags, "--ssl-ciphers", cipher) as where:
        port, older = where.port, ssl.TLSVersion.TLSv1_2
        assert handshake(port, certificate, member)[0] == "TLSv1.3"
        assert handshake(port, certificate, member, older) == ("TLSv1.2", cipher)
        assert handshake(port, certificate, member, older, "ECDHE+AESGCM") is None
        for newest in (older, ssl.TLSVersion.TLSv1_3):
            assert handshake(port, certificate, (), newest) is None
            assert handshake(port, certificate, stranger, newest) is None
        assert pasted(where, "/live", CLIENT_CERT=member[0], CLIENT_KEY=member[1]) == b"200"
        with pytest.raises(httpx.TransportError):
            httpx.get(f"http://127.0.0.1:{port}/live")


def test_each_kind_of_key_is_taken_up_without_a_restart(tmp_path):
    certificate, key = make_certificate(tmp_path, "server")
    flags = ["--ssl-certfile", certificate, "--ssl-keyfile", key, "--enable-ssl-refresh"]
    with front_end(tmp_path, *flags) as where:
        for index, kind in enumerate(KEY_KINDS):
            renewed, renewed_key = make_certificate(tmp_path, f"renewed-{index}", kind)
            assert handshake(where.port, renewed) is None
            certificate.write_text(renewed.read_text())
            key.write_text(renewed_key.read_text())
            wait_for(lambda new=renewed: handshake(where.port, new), what=kind.title)
        log = tmp_path / "logs" / "tsvllm.log"
        warnings = log.read_text().count("stays in use")
        certificate.write_text(make_certificate(tmp_path, "alone", kind)[0].read_text())
        wait_for(lambda: log.read_text().count("stays in use") > warnings)
        assert handshake(where.port, renewed)


def test_connections_and_headers_are_limited(tmp_path):
    flags = ["--max-connections", 3, "--h11-max-header-count", 5]
    flags += ["--h11-max-incomplete-event-size", 200_000]
    with front_end(tmp_path, *flags) as where, ExitStack() as held:

        def ask(*words):
            with Connection(where.port) as connection:
                return connection.send(request(*words)).reply()

        for _ in range(3):
            connection = held.enter_context(Connection(where.port))
            assert connection.send(request("GET /live")).reply().status == 200
        refused = ask("GET /api-description")
        assert (refused.status, refused.headers["retry-after"]) == (503, "5")
        assert b"--max-connections" in refused.body
        assert ask("GET /live").status == 200
        assert httpx.get(f"http://127.0.0.1:{where.port + 1}/models").status_code == 200
        assert connection.send(request("GET /live", "Cookie: " + "c" * 150_000)).reply()[0] == 200
        assert connection.send(request("GET /live", *["A: b"] * 5)).reply().status == 431
        held.close()
        wait_for(lambda: ask("GET /api-description").status == 200)


def test_with_keys_only_what_needs_none_is_kept_from_web_pages(tmp_path):
    foreign = {"host": "llm.example", "origin": "https://app.example"}
    with front_end(tmp_path, env={"TSVLLM_KEY_DIGESTS": digest("secret")}) as where:

        def status(offset, path, **headers):
            url = f"http://127.0.0.1:{where.port + offset}{path}"
            return httpx.get(url, headers=foreign | headers).status_code

        assert [status(0, "/live"), status(0, "/api-description")] == [200, 401]
        assert [status(1, "/models"), status(2, "/metrics")] == [401, 403]
        for offset, path in enumerate(["/api-description", "/models"]):
            assert status(offset, path, authorization="Bearer secret") == 200


def test_an_idle_connection_is_closed(tmp_path):
    env = {"VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "1"}
    with front_end(tmp_path, env=env) as where, Connection(where.port) as connection:
        connection.socket.settimeout(100)  # under the default, which would close it too
        assert connection.send(request("GET /live")).reply().status == 200
        assert connection.reply() is None


def test_a_socket_file_in_use_and_any_other_file_are_left_alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uds")
    path, notes = folder / "s", folder / "notes"
    notes.write_text("mine")
    with socket.socket(socket.AF_UNIX) as left_by_a_kill:
        left_by_a_kill.bind(str(path))
    with front_end(folder, "--uds", path) as where:
        for taken in (path, notes):
            with pytest.raises(TsvllmError, match=r"\(--uds\): Address already in use"):
                listen.Listen(uds=str(taken), port=free_ports()).properties()
        assert pasted(where, "/live") == b"200"
    assert (path.exists(), notes.read_text()) == (False, "mine")


def test_torchserves_own_tls_works_and_its_settings_admit_web_pages(tmp_path):
    certificate, key = make_certificate(tmp_path, "server", "rsa")
    flags = shlex.split(tsvllm("flags").stdout)
    properties, flags[1] = Path(flags[1]).read_text(), "config.properties"
    properties += f"certificate_file={certificate}\nprivate_key_file={key}\n"
    # TorchServe takes its variables over its file, where the test's own address is plain HTTP.
    port = free_ports(1)
    properties += "enable_envvars_config=true\ntsvllm_allowed_hosts=llm.example\n"
    env = {"TS_INFERENCE_ADDRESS": f"https://127.0.0.1:{port}"}
    start = ["--ncs", "--model-store", tmp_path, "--disable-token-auth", *flags]
    with Stock(tmp_path, *start, properties=properties, env=env) as server:
        wait_for(lambda: handshake(port, certificate), what=lambda: server.output)
        with httpx.Client(verify=ssl.create_default_context(cafile=certificate)) as client:
            ping = f"https://127.0.0.1:{port}/ping"
            assert client.get(ping, headers={"host": "llm.example"}).status_code == 200
            assert "tsvllm_allowed_hosts" in client.get(ping, headers={"host": "a.example"}).text
            assert "cors_allowed_origin" in client.get(ping, headers={"origin": "null"}).text
        server.stop()
