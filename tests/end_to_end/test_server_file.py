"""A server that is one file: its edits, commands that race, and models with no process."""

import json
import random
import re
import shutil
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest

import grpc_client
from hub import Hub
from models import make_adapter
from servers import (
    BIN,
    Server,
    alive,
    endless,
    environment,
    events,
    in_use,
    tsvllm,
    wait_for,
    write_config,
)

FILE = """\
format_version: 1
server: {access_log: true, max_loaded: 2}
models:
  - tiny.yaml  # the one that stays
"""
IMPATIENT = {"limits": {"drain_timeout_s": 0}}  # which must not make an upgrade or an edit cut


@pytest.fixture(scope="module")
def server(tmp_path_factory, long_model):
    folder = tmp_path_factory.mktemp("file")
    options = {"enable_lora": True, "dtype": "bfloat16"}
    write_config(folder / "tiny.yaml", long_model, handler=IMPATIENT, **options)
    # Only an engine finds out that these weights do not have their config's shape.
    damaged = shutil.copytree(long_model, folder / "damaged") / "config.json"
    damaged.write_text(json.dumps(json.loads(damaged.read_text()) | {"intermediate_size": 4096}))
    (folder / "server.yaml").write_text(FILE)
    make_adapter(folder / "adapter", width=64, layers=1)
    with Hub(long_model, stalls="model.safetensors") as hub:
        env = {"TSVLLM_TEST_FAULTS": str(folder), "HF_HOME": str(folder), "HF_ENDPOINT": hub.url}
        with Server(folder, folder / "server.yaml", env=env) as server:
            server.model, server.hub = long_model, hub
            yield server.wait_ready()


@pytest.fixture(autouse=True)
def back_to_one_model(server):
    yield
    server.config.write_text(FILE)
    for name in names(server) - {"tiny"}:
        run(server, "remove", name)
    wait_for(lambda: names(server) == {"tiny"})


def run(server, *words):
    return tsvllm(*words, "--port", server.port, cwd=server.folder)


def begin(server, *words):
    command = [BIN / "tsvllm", *map(str, words), f"--port={server.port}"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, env=environment({}), cwd=server.folder, **options)


def on_demand(server, name, **engine):
    file = server.folder / f"{name}.yaml"
    return write_config(file, server.model, name, handler=IMPATIENT | {"on_demand": True}, **engine)


def large(server, weights, **handler):
    """Only one version of it fits."""
    file, share = server.folder / f"large-{weights.name}.yaml", {"gpu_memory_utilization": 0.6}
    return write_config(file, weights, "large", handler=IMPATIENT | handler, **share)


@contextmanager
def long_reply(server, name):
    """A stream that must still flow when the block ends."""

    def read_until_enough():
        while not enough.is_set():
            assert "choices" in next(stream)

    enough = threading.Event()
    with server.stream("/v1/completions", endless(model=name)) as reply:
        stream = events(reply)
        next(stream)
        with ThreadPoolExecutor(1) as pool:
            reading = pool.submit(read_until_enough)
            try:
                yield
                [oldest, *_] = (each for each in server.status()["models"] if each["name"] == name)
                assert oldest["open"]
            finally:
                enough.set()
            reading.result()


def states(server, name):
    return [model["state"] for model in server.status()["models"] if model["name"] == name]


def models(server):
    return {model["names"][0]: model for model in server.status()["models"] if model["default"]}


def names(server):
    return {name for model in server.status()["models"] for name in model["names"]}


def cards(server):
    listed = server.get("/v1/models").json()["data"]
    for card in listed:
        for part in (card, *card["permission"]):
            del part["created"]
        del card["permission"][0]["id"]
    return listed


def test_a_model_has_no_process_until_it_loads_and_looks_the_same(server):
    workers = server.workers
    added = run(server, "add", on_demand(server, "spare"))
    assert "until the server restarts; to keep it, edit its file" in added.stderr
    before = cards(server)
    assert server.workers == workers and server.admin.get("/models/spare").status_code == 200
    assert run(server, "load", "spare").stdout == "spare is loaded\n"
    assert cards(server) == before and len(server.engines) == 2
    assert run(server, "upgrade", "spare.yaml").stdout == "spare 2.0 is serving\n"
    assert models(server)["spare"]["state"] == "ready"
    assert run(server, "unload", "spare").stdout == "spare is unloaded\n"
    wait_for(lambda: server.workers == workers)
    assert cards(server) == before
    reply = grpc_client.predict(server.grpc_port, "spare", {"prompt": "Hi", "max_tokens": 1})
    assert json.loads(reply)["model"] == "spare"
    wait_for(lambda: "status=200 model=spare" in server.log)  # the server's access_log holds


def test_edits_are_followed_and_a_broken_one_changes_nothing(server):
    config = on_demand(server, "edited")
    with in_use(server):
        server.config.write_text(FILE + "  - edited.yaml\n")
        wait_for(lambda: "edited" in names(server))
        on_demand(server, "edited", max_model_len=512)
        wait_for(lambda: cards(server)[1]["max_model_len"] == 512)
        config.write_text(config.read_text() + "  on_demnd: true\n")
        line = len(config.read_text().splitlines())
        wait_for(lambda: f"changes nothing: {config}:{line}: " in server.log)
        assert f"changes nothing: {config}:{line}: " in run(server, "status").stdout
        assert f"{config}:{line}: " in run(server, "remove", "edited", "--save").stderr
        assert cards(server)[1]["max_model_len"] == 512
        server.config.write_text(FILE)
        wait_for(lambda: names(server) == {"tiny"})
        assert "changes nothing" not in run(server, "status").stdout


def test_save_writes_the_change_and_keeps_the_comments(server):
    assert run(server, "add", on_demand(server, "saved"), "--save").returncode == 0
    assert server.config.read_text() == FILE + "  - saved.yaml\n"
    assert run(server, "remove", "saved", "--save").returncode == 0
    assert (server.config.read_text(), names(server)) == (FILE, {"tiny"})


def test_the_name_of_a_preset_does_not_remove_its_model(server):
    handler = {"on_demand": True, "presets": {"quick": {"max_tokens": 1}}}
    run(server, "add", write_config(server.folder / "p.yaml", server.model, "p", handler=handler))
    assert "'quick' is a preset of p." in run(server, "remove", "quick").stderr
    assert names(server) == {"tiny", "p", "quick"}


def test_names_in_any_script_stay_apart_and_one_of_two_equal_adds_wins(server):
    adds = [begin(server, "add", file) for file in [on_demand(server, "翻译")] * 2]
    assert run(server, "add", on_demand(server, "助手")).returncode == 0
    said = sorted((each.communicate()[0], each.returncode)[::-1] for each in adds)
    assert [code for code, _ in said] == [0, 2] and "already" in said[1][1]
    assert names(server) == {"tiny", "翻译", "助手"}


def test_what_cannot_load_is_refused_before_anything_is_evicted(server):
    refused = run(server, "add", "llama3.2:3b", "--on-demand")
    assert refused.returncode == 2 and "Ollama" in refused.stderr
    run(server, "add", on_demand(server, "narrow", enable_lora=True, max_lora_rank=1))
    refused = run(server, "add", "--adapter", "wide=adapter", "--name", "narrow")
    assert refused.returncode and "rank 8" in refused.stderr
    assert names(server) == {"tiny", "narrow"}


def test_a_load_that_nobody_waits_for_gives_way(server):
    run(server, "add", on_demand(server, "first"), on_demand(server, "second"))
    (server.folder / "hold").touch()
    try:
        with pytest.raises(httpx.ReadTimeout):
            server.post("/v1/completions", {"model": "first", "prompt": "Hi"}, timeout=3)
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(server.complete, model="second")
            wait_for(lambda: "first stops loading" in server.log)
            (server.folder / "hold").unlink()
            assert reply.result().status_code == 200
    finally:
        (server.folder / "hold").unlink(missing_ok=True)
    assert models(server)["first"]["state"] == "unloaded"


def test_a_download_is_shown_while_people_and_a_batch_wait_and_are_counted_apart(server):
    handler = {"on_demand": True, "limits": {"max_in_flight": 2}}
    run(server, "add", write_config(server.folder / "few.yaml", "org/m", "few", handler=handler))
    body = {"model": "few", "prompt": "Hi", "max_tokens": 1}
    lines = "\n".join(json.dumps({"custom_id": name, "body": body}) for name in "ab")
    file = server.openai.files.create(file=lines.encode(), purpose="batch")
    server.openai.batches.create(
        input_file_id=file.id, endpoint="/v1/completions", completion_window="24h"
    )
    with ThreadPoolExecutor(2) as pool:
        try:
            wait_for(lambda: models(server)["few"]["open"] == 2)
            people = [pool.submit(server.complete, model="few") for _ in "ab"]
            wait_for(lambda: models(server)["few"]["open"] == 4 or any(p.done() for p in people))
            assert server.complete(model="few").status_code == 429
            bar = re.compile(r"downloading org/m: █+░+ [1-9]\d of \d\d MB")  # the weights
            wait_for(lambda: bar.search(server.output), what=lambda: server.output)
            wait_for(lambda: bar.search(run(server, "status").stdout))
            assert bar.search(str(server.get("/ui/api/models").json()))
        finally:
            server.hub.goes_on.set()
        assert [each.result().status_code for each in people] == [200, 200]


def test_a_replica_of_a_model_on_demand_is_replaced_when_its_worker_dies(server):
    def ready():
        return {w["pid"] for w in models(server)["pair"]["workers"] if w["state"] == "ready"}

    run(server, "add", on_demand(server, "pair", top={"minWorkers": 2}))
    assert run(server, "load", "pair").returncode == 0
    killed = wait_for(ready).pop()
    psutil.Process(killed).kill()
    wait_for(lambda: len(ready() - {killed}) == 2)


def test_a_removal_is_finished_though_its_command_is_killed(server):
    file, handler = server.folder / "doomed.yaml", {"on_demand": True}  # it has time to drain
    run(server, "add", write_config(file, server.model, "doomed", handler=handler))
    with server.stream("/v1/completions", endless(model="doomed")) as reply:
        stream = events(reply)
        next(stream)
        with begin(server, "remove", "doomed") as command:
            wait_for(lambda: models(server)["doomed"]["state"] == "draining")
            command.kill()
        assert "choices" in next(stream)
    wait_for(lambda: names(server) == {"tiny"})


def test_adapters_that_change_during_an_upgrade_last(server):
    run(server, "add", "--adapter", "old=adapter")
    (server.folder / "hold").touch()
    with begin(server, "upgrade", "tiny.yaml") as upgrade:
        try:
            wait_for(lambda: len(server.engines) == 2)
            assert run(server, "add", "--adapter", "new=adapter").returncode == 0
            assert run(server, "remove", "old").returncode == 0
        finally:
            (server.folder / "hold").unlink()
        assert "is serving" in upgrade.communicate()[0]
    assert [server.complete(model=name).status_code for name in ("new", "old")] == [200, 404]


def test_an_upgrade_with_room_for_one_version_is_undone_or_made_and_fails_no_request(server):
    weights = (server.model, server.folder / "damaged")
    good, bad = (large(server, each, limits={"hold_s": 1}) for each in weights)
    assert run(server, "add", good).returncode == 0
    with ThreadPoolExecutor(1) as pool:
        with long_reply(server, "large"), begin(server, "upgrade", good) as interrupted:
            wait_for(lambda: states(server, "large") == ["draining", "loading"])
            interrupted.terminate()
            assert "1.0 is still serving" in interrupted.communicate()[0]
            assert server.complete(model="large").status_code == 200
        for config, said in [(bad, "1.0 is still serving"), (good, "large 2.0 is serving")]:
            with long_reply(server, "large"):
                upgrade = begin(server, "upgrade", config)
                wait_for(lambda: states(server, "large") == ["draining", "loading"])
                held = pool.submit(server.complete, model="large")
                wait_for(lambda: models(server)["large"]["open"] == 2)
                assert len(server.engines) == 2 and server.health() == 200
            output = upgrade.communicate()[0]
            assert said in output and ("large did not load" in output) == (config == bad), output
            assert held.result().status_code == 200
            assert states(server, "large") == ["ready"]


def test_an_edit_that_upgrades_or_removes_a_model_cuts_no_reply(server):
    on_demand(server, "talker")
    server.config.write_text(FILE + "  - talker.yaml\n")
    wait_for(lambda: states(server, "talker"))
    wait_for(lambda: server.complete(model="talker").status_code == 200)
    with long_reply(server, "talker"):
        on_demand(server, "talker", max_num_seqs=7)
        wait_for(lambda: states(server, "talker") == ["draining", "ready"])
        assert server.post("/predictions/talker/1.0/v1/completions", {}).status_code == 404
        assert server.complete(model="talker").status_code == 200
    wait_for(lambda: states(server, "talker") == ["ready"])
    with long_reply(server, "talker"):
        server.config.write_text(FILE)
        wait_for(lambda: states(server, "talker") == ["draining"])
        assert server.complete(model="talker").status_code == 404


def test_loaded_models_serve_while_the_controller_stands_still(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        assert (server.complete().status_code, server.health()) == (200, 200)
    finally:
        server.process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("seed", [1])
def test_changes_and_kills_at_once_end_as_was_asked(server, seed):
    def comes_and_goes(name, *adding):
        rng, is_there = random.Random(f"{seed} {name}"), False
        for _ in range(rng.randint(4, 5)):
            time.sleep(rng.random())
            stays = is_there and not name.startswith("adapter") and rng.random() < 0.5
            words = ["upgrade", *adding] if stays else ["remove", name]
            done = run(server, *(words if is_there else ["add", *adding]))
            assert done.returncode == 0, done.stderr
            is_there = stays or not is_there
        return {name} if is_there else set()

    def edits():
        rng, listed = random.Random(seed), []
        for _ in range(6):
            listed = rng.sample("xyz", rng.randint(0, 3))
            server.config.write_text(FILE + "".join(f"  - {name}.yaml\n" for name in listed))
            time.sleep(rng.uniform(0, 3))
        return set(listed)

    def upgrades():
        with long_reply(server, "tiny"):
            upgrade = begin(server, "upgrade", "tiny.yaml")
            wait_for(lambda: states(server, "tiny")[0] == "draining")
            assert server.complete(model="tiny").status_code == 200
        assert "is serving" in upgrade.communicate()[0]
        return {"tiny"}

    def upgrades_with_room_for_one_version():
        weights = (server.model, server.folder / "damaged")
        good, bad = (large(server, each, on_demand=True) for each in weights)
        assert run(server, "add", good).returncode == 0
        refused = run(server, "upgrade", bad, "--save")  # of a model that is not loaded
        assert refused.returncode == 1 and "large did not load" in refused.stderr
        assert "saved" not in refused.stderr and models(server)["large"]["version"] == "1.0"
        with long_reply(server, "large"):
            upgrade = begin(server, "upgrade", good)
            wait_for(lambda: states(server, "large") == ["draining", "unloaded"])
        assert server.complete(model="large").status_code == 200
        assert "large 2.0 is serving" in upgrade.communicate()[0]
        return {"large"}

    def kills():
        rng = random.Random(seed)
        for _ in range(2):
            time.sleep(rng.uniform(1, 4))
            ready = wait_for(lambda: [w for w in models(server)["tiny"]["workers"] if w["host"]])
            with suppress(psutil.Error):
                family = psutil.Process(ready[0]["pid"]).children(recursive=True)
                for engine in filter(alive, set(family) & set(server.engines)):
                    engine.kill()
        return set()

    for name in "xyz":
        on_demand(server, name)
    with in_use(server), ThreadPoolExecutor(7) as pool:
        actors = [pool.submit(comes_and_goes, name, on_demand(server, name)) for name in "ab"]
        adapter = ("--adapter", "adapter-1=adapter", "--name", "tiny")
        actors += [pool.submit(comes_and_goes, "adapter-1", *adapter)]
        actors += map(pool.submit, (edits, upgrades, upgrades_with_room_for_one_version, kills))
        wanted = set().union(*(each.result() for each in actors))
        wait_for(lambda: names(server) == wanted, what=lambda: (names(server), wanted))
    wait_for(lambda: len(server.status()["models"]) == len(wanted - {"adapter-1"}))
    assert {card["id"] for card in cards(server)} == wanted


def test_a_server_with_no_model_lists_none(server):
    server.config.write_text("models: []\n")
    wait_for(lambda: not names(server))
    assert server.get("/v1/models").json() == {"object": "list", "data": []}
