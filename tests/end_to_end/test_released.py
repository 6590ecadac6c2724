"""Files as earlier releases had them. Each release wrote its own.

The server in `released/server` ran with its clock in the year 2100, so that its files never expire.
"""

import json
import shlex
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from servers import ROOT, Endpoint, Server, Stock, events, tsvllm
from tsvllm.config import load_config
from tsvllm.config.document import read_document
from tsvllm.controller.keys.file import parse_keys


@pytest.fixture
def stored(tmp_path, tiny_model):
    """The package links to its model, and git cannot keep that link."""
    folder = shutil.copytree(ROOT / "tests" / "support" / "released", tmp_path / "stored")
    (folder / "tiny").symlink_to(tiny_model)
    (folder / "package" / "files" / "model").mkdir(parents=True)
    (folder / "package" / "files" / "model" / "tiny").symlink_to(tiny_model)
    (folder / "server" / "tiny").symlink_to(tiny_model)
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
        failed = tsvllm("requests", "--failed", "--port", server.port).stdout
        assert refused.headers["x-request-id"] in failed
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


def test_a_server_opens_with_its_file_keys_usage_and_batches(stored):
    folder = stored / "server"
    earlier, keys = (
        parse_keys(read_document(stored / name / "keys.yaml")) for name in ("with_keys", "server")
    )
    assert earlier.items() < keys.items()
    assert (keys["cat"].budgets, keys["cat"].expires[:4]) == ({"day": 9000, "month": 90000}, "2200")

    def usage(*source):
        report = json.loads(tsvllm("usage", "--json", "--since", "2099-12-01", *source).stdout)
        return [{name: row[name] for name in rows[0]} for row in report["rows"]]

    rows = json.loads((folder / "usage.json").read_text())["rows"]
    files = {path.name: path.read_bytes() for path in (folder / "state" / "files").iterdir()}
    assert usage("--state-dir", folder / "state") == rows
    with closing(sqlite3.connect(folder / "state" / "tsvllm.db")) as database, database:
        database.execute("DELETE FROM debts")  # or bob's rate would hold him back until 2100
    with Server(folder, folder / "server.yaml", key="ann") as server:
        server.wait_ready()
        assert usage("--port", server.port, "--api-key", "ann") == rows
        replies = json.loads((folder / "replies.json").read_text())
        [of_messages] = replies["/v1/messages/batches"]["data"]
        of_messages["results_url"] = server.url + of_messages["results_url"]
        assert {path: server.get(path).json() for path in replies} == replies
        for file in replies["/v1/files"]["data"]:
            assert server.get(f"/v1/files/{file['id']}/content").content == files[file["id"]]
        assert server.http.get(of_messages["results_url"]).json()["result"]["type"] == "succeeded"
        bob = Endpoint(server.wait_ready().url, "bob")
        headers = bob.complete(model="alias").raise_for_status().headers
        limits = [headers[f"x-ratelimit-limit-{kind}"] for kind in ("requests", "tokens")]
        assert limits == ["2", "5000"]
        assert [each.get("/metrics").status_code for each in (server, bob)] == [200, 403]
