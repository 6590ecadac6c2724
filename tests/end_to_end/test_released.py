"""Files as earlier releases had them. Each release wrote its own package and keys file."""

import shlex
import shutil
from pathlib import Path

import pytest

from servers import ROOT, Endpoint, Server, Stock, events, tsvllm
from tsvllm.config import load_config


@pytest.fixture
def stored(tmp_path, tiny_model):
    """The package links to its model, and git cannot keep that link."""
    folder = shutil.copytree(ROOT / "tests" / "support" / "released", tmp_path / "stored")
    (folder / "tiny").symlink_to(tiny_model)
    (folder / "package" / "files" / "model").mkdir(parents=True)
    (folder / "package" / "files" / "model" / "tiny").symlink_to(tiny_model)
    (folder / "with_keys" / "tiny").symlink_to(tiny_model)
    (folder / "with_keys" / "package" / "files" / "0").mkdir(parents=True)
    (folder / "with_keys" / "package" / "files" / "0" / "tiny").symlink_to(tiny_model)
    return folder


def under_torchserve(store, folder):
    start = ["--ncs", "--model-store", store, "--models", "package", "--disable-token-auth"]
    flags = shlex.split(tsvllm("flags").stdout)
    properties, flags[1] = Path(flags[1]).read_text(), "config.properties"
    return Stock(folder, *start, *flags, properties=properties)


def test_the_package_serves_with_its_hooks(stored, tmp_path):
    with under_torchserve(stored, tmp_path / "run") as server:
        body = {"model": "old", "prompt": "Hi", "ignore_eos": True}
        reply = server.wait_ready().post("/v1/completions", body).json()
        assert reply["usage"]["completion_tokens"] == 3
        assert reply["seen"] == ["BLUE", "/v1/completions", 3]
        *chunks, done = events(server.complete(stream=True))
        assert ({chunk["seen"][0] for chunk in chunks}, done) == ({"BLUE"}, "[DONE]")
        refused = server.complete(user="banned")
        assert (refused.status_code, refused.headers["x-why"]) == (403, "banned")
        assert server.get("/v1/models").json()["data"][0]["id"] == "old"


@pytest.mark.parametrize("file", ["config.yaml", "package/model_config.yaml"])
def test_the_config_loads_whole(stored, tiny_model, file):
    config = load_config(stored / file)
    assert (config.model, config.served_names) == (str(tiny_model), ["old"])
    assert (config.access_log, config.custom) == (True, {"team": "blue"})
    assert (config.limits.max_in_flight, config.limits.engine_retries) == (7, 2)
    assert config.engine["kv_cache_memory_bytes"] == 256 * 1024**2
    assert config.torchserve["startupTimeout"] == 900


def test_the_hook_file_passes_the_check_and_the_package_can_be_replaced(stored):
    checked = tsvllm("check", "config.yaml", cwd=stored)
    assert (checked.returncode, "hooks can be called" in checked.stdout) == (0, True)
    made = tsvllm("package", "config.yaml", "--store", ".", "--name", "package", cwd=stored)
    assert made.returncode == 0, made.stderr


def test_a_package_that_loads_on_demand_serves(stored, tmp_path):
    with under_torchserve(stored / "with_keys", tmp_path / "run") as server:
        assert server.wait_ready().complete(model="alias").json()["model"] == "second"
        assert "ready" in tsvllm("status", "--port", server.port).stdout


def test_a_keys_file_holds_with_its_roles_and_limits(stored, tmp_path):
    config, keys = (stored / "with_keys" / name for name in ("config.yaml", "keys.yaml"))
    with Server(tmp_path / "run", config, "--keys", keys, key="ann") as server:
        bob = Endpoint(server.wait_ready().url, "bob")
        headers = bob.complete(model="alias").raise_for_status().headers
        limits = [headers[f"x-ratelimit-limit-{kind}"] for kind in ("requests", "tokens")]
        assert limits == ["2", "5000"]
        assert [each.get("/metrics").status_code for each in (server, bob)] == [200, 403]
