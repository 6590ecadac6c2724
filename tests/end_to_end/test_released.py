"""A config, a hook file and a package, as release 0.1.0 had them. It wrote the package itself."""

import shlex
import shutil

import pytest

from servers import ROOT, Stock, events, tsvllm
from tsvllm.config import load_config


@pytest.fixture
def stored(tmp_path, tiny_model):
    """The package links to its model, and git cannot keep that link."""
    folder = shutil.copytree(ROOT / "tests" / "support" / "released", tmp_path / "stored")
    (folder / "tiny").symlink_to(tiny_model)
    (folder / "package" / "files" / "model").mkdir(parents=True)
    (folder / "package" / "files" / "model" / "tiny").symlink_to(tiny_model)
    return folder


def test_the_package_serves_with_its_hooks(stored, tmp_path):
    start = ["--ncs", "--model-store", stored, "--models", "package", "--disable-token-auth"]
    flags = shlex.split(tsvllm("flags").stdout)
    properties, flags[1] = (stored / flags[1]).read_text(), "config.properties"
    with Stock(tmp_path / "run", *start, *flags, properties=properties) as server:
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
