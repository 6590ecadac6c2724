"""Plain `torchserve --start`: as a vendor's guide has it, and with `tsvllm flags` from a wheel."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

import grpc_client
from servers import (
    BIN,
    ROOT,
    Stock,
    assert_all_end,
    endless,
    events,
    wait_for,
    wait_for_metric,
    write_config,
)

GUIDE_CONFIG = """\
minWorkers: 1
maxWorkers: 1
maxBatchDelay: 100
startupTimeout: 1200
asyncCommunication: true
handler:
    vllm_engine_config:
        model: "Meta-Llama-3-8B-Instruct"
        served_model_name:
            - "llama3-8b"
"""
ARCHIVE = """--model-name llama3-8b --version 1.0 --handler handler/openai_handler.py
    --config-file model_config.yaml --archive-format no-archive --export-path model_store/
    --extra-files rbln_model/"""
START = "--ncs --model-store model_store --models llama3-8b --disable-token-auth"
KEY = "a-fixed-key"


@pytest.fixture(scope="module")
def guide(tmp_path_factory, long_model):
    folder = tmp_path_factory.mktemp("g")
    shutil.copytree(long_model, folder / "rbln_model" / "Meta-Llama-3-8B-Instruct")
    for name in ("handler", "model_store", "staging"):
        (folder / name).mkdir()
    shutil.copy(ROOT / "handler" / "openai_handler.py", folder / "handler")
    (folder / "model_config.yaml").write_text(GUIDE_CONFIG)
    env = os.environ | {"TMPDIR": str(folder / "staging")}
    subprocess.run(
        [BIN / "torch-model-archiver", *ARCHIVE.split()], cwd=folder, env=env, check=True
    )
    options = {"prefix": "/predictions/llama3-8b/1.0", "key": KEY}
    with Stock(folder, *START.split(), env={"VLLM_API_KEY": KEY}, **options) as server:
        yield server.wait_ready()
        family = server.family()
        server.stop()
        assert_all_end(family)


def test_the_guides_commands(guide):
    listed = guide.admin.get("/models").json()["models"]
    assert listed == [{"modelName": "llama3-8b", "modelUrl": "llama3-8b"}]
    assert guide.get("/v1/models").json()["data"][0]["id"] == "llama3-8b"
    request = {"model": "llama3-8b", "prompt": "안녕 🙂", "max_tokens": 9, "temperature": 0}
    create = guide.openai.completions.create
    whole = create(**request, echo=True).choices[0].text
    assert whole == "안녕 🙂" + "".join(c.choices[0].text for c in create(**request, stream=True))
    described = guide.admin.get("/models/llama3-8b?customized=true").json()[0]["customizedMetadata"]
    assert (described["state"], described["plugin"]) == ("ready", False)
    wait_for(lambda: "HandlerTime.ms" in (guide.folder / "logs" / "model_metrics.log").read_text())


def test_it_warns_once_of_what_is_lost(guide):
    log = guide.folder / "logs" / "model_log.log"
    assert wait_for(lambda: log.read_text().count("plugin is not loaded")) == 1


def test_plain_curl_is_told_which_header_to_add(guide):
    for body in ('{"prompt": "Hi"}', '{"prompt": "a=b&c"}'):
        headers = {"content-type": "application/x-www-form-urlencoded"}
        reply = guide.http.post(f"{guide.url}/v1/completions", content=body, headers=headers)
        assert reply.status_code == 400
        assert "Content-Type: application/json" in reply.json()["error"]["message"]


def test_the_worker_checks_keys_itself(guide):
    body = {"prompt": "Hi", "max_tokens": 1}
    for url in (f"{guide.url}/v1/completions", f"{guide.root}/invocations", f"{guide.url}/nothing"):
        for headers in ({}, {"authorization": "Bearer wrong"}, {"describe": "True"}):
            assert httpx.post(url, json=body, headers=headers).json()["error"]["code"] == 401
    like_describe = {"describe": "True", "content-type": "application/x-www-form-urlencoded"}
    assert httpx.post(f"{guide.url}/x", headers=like_describe).status_code == 401
    assert b'"code":401' in grpc_client.predict(guide.grpc_port, "llama3-8b", body)
    assert httpx.get(f"{guide.url}/health").status_code == 200
    assert (
        guide.http.post(f"{guide.root}/invocations", json=body).json()["object"]
        == "text_completion"
    )


def test_a_client_cannot_choose_the_route_by_a_header(guide):
    for name in ("url_path", "URL_PATH"):
        assert "version" in guide.get("/version", headers={name: "v1/models"}).json()
    reply = guide.http.post(f"{guide.root}/invocations", json={}, headers={"url_path": "sleep"})
    assert reply.status_code == 404


def test_a_large_reply_arrives(guide):
    reply = guide.complete(
        prompt=["x" * 8 + " " * 30000] * 110, n=2, echo=True, max_tokens=1, temperature=1
    )
    assert len(reply.content) > 6_553_500
    assert len(reply.json()["choices"]) == 220


def test_a_bad_request_spares_sixteen_running_ones(guide):
    with ThreadPoolExecutor(16) as pool:
        running = [pool.submit(guide.complete, **endless(max_tokens=1000)) for _ in range(16)]
        wait_for_metric(guide, "tsvllm_in_flight", 16)
        assert guide.complete(max_tokens="many").status_code == 400
        assert [r.result().json()["usage"]["completion_tokens"] for r in running] == [1000] * 16


def test_a_stream_outlives_its_engine(guide):
    body = endless(max_tokens=3000, stream_options={"include_usage": True})
    with guide.stream("/v1/completions", body) as reply:
        stream = events(reply)
        next(stream)
        guide.engine.suspend()
        assert guide.metric("tsvllm_in_flight") == 1
        guide.engine.kill()
        wait_for(lambda: guide.health() == 503)
        assert guide.complete().status_code == 200
        *_, last, done = stream
    assert (last["usage"]["completion_tokens"], done) == (3000, "[DONE]")
    assert guide.metric("tsvllm_resumed_total") == 1


def test_a_wheel_brings_the_plugin_and_torchserves_tokens_still_work(tmp_path, tiny_model):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, ROOT], check=True)
    [wheel] = tmp_path.glob("tsvllm-*.whl")
    assert "tsvllm/frontend/plugins/tsvllm-plugin.jar" in zipfile.ZipFile(wheel).namelist()
    site = tmp_path / "site"
    subprocess.run([*pip, "install", "--no-deps", "--target", site, wheel], check=True)
    env = {"PYTHONPATH": f"{site}:{os.environ['PYTHONPATH']}"}

    def installed(*words):
        command = [sys.executable, "-m", "tsvllm", *words]
        return subprocess.check_output(command, cwd=tmp_path, env=os.environ | env, text=True)

    installed("package", write_config(tmp_path / "tiny.yaml", tiny_model), "--version", "v1")
    flags = shlex.split(installed("flags"))
    assert all(path.startswith(str(site)) for path in flags[1::2])
    properties, flags[1] = Path(flags[1]).read_text(), "config.properties"
    start = ["--ncs", "--model-store", "model_store", "--models", "tiny", *flags]
    with Stock(tmp_path, *start, properties=properties, env=env) as server:
        server.wait_ready()
        assert server.complete().json()["error"]["code"] == 401
        assert server.admin.get("/tsvllm/status").status_code == 401
        token = json.loads((tmp_path / "key_file.json").read_text())["inference"]["key"]
        server.http.headers["authorization"] = f"Bearer {token}"
        assert server.complete().json()["usage"]["completion_tokens"] == 4
        assert server.post("/predictions/tiny/v1/completions", {"prompt": "Hi"}).status_code == 200
        family = server.family()
        server.stop()
        assert_all_end(family)
