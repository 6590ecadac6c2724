"""What `serve`, `add` and `status` decide and show, given the plugin's status."""

import http.server
import json
import signal
import threading

import msgspec
import pytest

from tsvllm.commands import status as report
from tsvllm.config import Config
from tsvllm.controller import room, run
from tsvllm.controller.listen import Listen
from tsvllm.controller.status import ServerStatus
from tsvllm.deploy import conflicts
from tsvllm.errors import ConfigError, TsvllmError
from tsvllm.system import machine


def model(name, on_demand=False, **replica):
    worker = {"state": "ready", "started": True, "pid": 1, "open": 0, "waiting": 0, "idle_s": 7.2}
    worker |= dict.fromkeys(("cause", "step", "last_fault", "standby"), "")
    worker |= {"key": [], "shares": {"gpu0": 0.9}, "memory_bytes": 3 << 29} | replica
    return {
        **{"name": name, "version": "1.0", "url": name, "default": True, "state": worker["state"]},
        **{"on_demand": on_demand, "names": [f"org/{name}", "tuned"], "adapters": ["tuned"]},
        **{"routes": [], "open": 0, "drain_timeout_s": 30, "workers": [worker]},
    }


def status(*models, usage=()):
    fields = {"healthy": True, "unsent": 0, "model_store": "", "on_demand": False, "max_loaded": 0}
    return msgspec.convert(fields | {"models": models, "usage": usage}, ServerStatus)


def config(*names, **fields):
    return Config({"model": "m", "served_model_name": list(names)}, **fields)


@pytest.mark.parametrize("name", ["a", "org/a", "tuned"])
def test_no_name_of_a_running_model_can_be_taken(name):
    with pytest.raises(ConfigError, match=f"two models are named '{name}'"):
        conflicts.check([config("new", name)], 0, status(model("a")).models)


def test_max_loaded_must_leave_a_place_for_the_models_on_demand():
    configs = [config("b", on_demand=True), config("c", on_demand=True)]
    conflicts.check(configs, 1, status(model("a", on_demand=True)).models)
    conflicts.check(configs, 2, status(model("a")).models)
    with pytest.raises(ConfigError, match="need 2 places"):
        conflicts.check(configs, 1, status(model("a")).models)


def test_a_card_that_a_model_on_demand_fills_has_room_for_one_that_is_added(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    monkeypatch.setattr(machine, "runs_on_cpu", lambda: False)
    monkeypatch.setattr(machine, "gpus", lambda: [machine.Device("card", 100, 9, 9.0)])
    new = config("new").with_engine(gpu_memory_utilization=0.8, kv_cache_memory_bytes=1)
    placed = room.place(new, status(model("a", on_demand=True, shares={"gpu3": 0.9})))
    assert room.shares(placed) == {"gpu3": 0.8}
    with pytest.raises(ConfigError, match="add up to"):
        room.place(new, status(model("a", shares={"gpu3": 0.9})))


def test_the_table_shows_each_model_and_key_and_no_control_character():
    usage = [{"key": "ann", "model": "org/a", "prompt": 12, "cached": 3, "output": 45}]
    text = report.as_text(status(model("a", last_fault="bad\x1b[2J\nnews"), usage=usage))
    assert text.splitlines() == [
        "MODEL  STATE  DEVICE  MEMORY   OPEN  IDLE  LAST FAULT",
        "org/a  ready  gpu0    1.5 GiB  0     7 s   bad [2J news",
        "",
        "Adapters of org/a: tuned",
        "",
        "KEY  MODEL  PROMPT TOKENS  CACHED  OUTPUT",
        "ann  org/a  12             3       45",
    ]


def test_serve_outlasts_failed_polls_and_ends_only_when_every_model_has_given_up(
    tmp_path, monkeypatch
):
    failed = model("a", state="failed", cause="no memory")
    replies = [
        (500, json.dumps({"error": {"message": "busy"}}).encode()),
        (200, b"<html>"),
        (200, msgspec.json.encode(status(failed, model("b", on_demand=True, state="failed")))),
        (200, msgspec.json.encode(status(failed))),
    ]

    class Plugin(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            code, body = replies.pop(0)
            self.send_response(code)
            self.end_headers()
            self.wfile.write(body)

    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(run._Run, "_pause", lambda *_, **__: None)
    with http.server.HTTPServer(("127.0.0.1", 0), Plugin) as plugin:
        threading.Thread(target=plugin.serve_forever, daemon=True).start()
        options = run.Options(Listen(), tmp_path, False, 0, False)
        serve = run._Run([], options, run.Admin(plugin.server_port, None))
        serve.server = type("Server", (), {"note_descendants": lambda self: None})()
        with pytest.raises(TsvllmError, match="gave up: no memory"):
            serve._watch()
        plugin.shutdown()
    assert not replies
