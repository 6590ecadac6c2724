"""The options of `serve` that say where and how it listens."""

import argparse

import pytest

from certificates import make_certificate
from teams import add_key, keys
from tsvllm.controller.launch import listen
from tsvllm.errors import ConfigError
from tsvllm.keys import digest


def parse(line, **from_file):
    parser = argparse.ArgumentParser()
    listen.add_flags(parser.add_argument)
    return listen.from_arguments(parser.parse_args(line.split()), from_file)


@pytest.mark.parametrize(
    ("line", "url"),
    [
        ("--host ::", "http://127.0.0.1:8080"),
        ("--host [::1] --port 9", "http://[::1]:9"),
        ("--root-path llm/é/", "http://127.0.0.1:8080/llm/%C3%A9"),
        ("--root-path /", "http://127.0.0.1:8080"),
        ("--uds s --ssl-certfile c", "https://localhost"),
    ],
)
def test_the_url(line, url):
    assert parse(line).url == url


def test_a_named_key_is_never_a_fixed_admins(tmp_path):
    file = tmp_path / "keys.yaml"
    listed, revoked = add_key(file, "ann"), add_key(file, "bob")
    keys(file, "revoke", "bob")
    file.write_text(file.read_text().replace(digest(listed), digest("by-hand")))
    given = f"--api-key {listed} {revoked} by-hand fixed"
    assert parse(f"{given} --keys {file}").admin_digests() == [digest("fixed")]
    assert len(parse(given).admin_digests()) == 4


def test_a_flag_wins_over_a_file_whose_values_may_be_text():
    where = parse("--port 9", port="7", ssl_cert_reqs="2", enable_ssl_refresh="true", api_key="5")
    assert (where.port, where.tls.ssl_cert_reqs, where.tls.enable_ssl_refresh) == (9, 2, True)
    assert where.api_key == ("5",)


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("--host ::", "anyone who can reach ::"),
        ("--host 1::2::3", "--host takes an address"),
        ("--max-connections 0", "cannot be 0"),
        ("--keys=", "names no file"),
        ("--keys missing.yaml", "cannot read"),
        ("--ssl-cert-reqs 2", "--ssl-cert-reqs needs --ssl-certfile"),
        ("--ssl-certfile a.pem --ssl-keyfile b.key", "not an unencrypted key and its certificate"),
        ("--ssl-certfile a.pem --ssl-keyfile a.key --ssl-cert-reqs 2", "needs --ssl-ca-certs"),
        ("--ssl-certfile a.pem --ssl-keyfile a.key --ssl-ca-certs a.key", "holds no CA"),
        ("--ssl-certfile a.pem --ssl-keyfile a.key --ssl-ciphers NONE", "selects no cipher"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, monkeypatch, line, problem):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    for name in "ab":
        make_certificate(tmp_path, name)
    with pytest.raises(ConfigError, match=problem):
        parse(line).check()
