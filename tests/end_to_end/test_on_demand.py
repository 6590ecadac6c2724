"""More models than there is room for: three small ones, and places for two."""

import json
import os
import random
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import psutil
import pytest

from config_map import update_config_map
from mixed_traffic import MOST_OUTPUT, MOST_TOKENS, Person, random_body
from models import make_tiny_model
from servers import (
    START_TIMEOUT_S,
    Server,
    assert_all_end,
    endless,
    events,
    tsvllm,
    wait_for,
    write_config,
)
from teams import add_key

KEYS = {"VLLM_API_KEY": "first,second"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demand")
    configs = [
        write_config(folder / f"{name}.yaml", make_tiny_model(folder / name, 32768, seed), name)
        for seed, name in enumerate("abc")
    ]
    add_key(keys_file := folder / "keys.yaml", "idle")
    flags = ["--on-demand", "--max-loaded", 2, "--keys", keys_file]
    with Server(folder, *configs, *flags, env=KEYS, key="first") as server:
        server.keys_file = keys_file
        server.first_list = wait_for(lambda: server.health() and listed(server))
        wait_for(lambda: "Ready: " in server.wait_ready().output, START_TIMEOUT_S)
        # What needs no engine is asked here, before any test can have loaded one.
        paths = ["/v1/models", "/v1/models/b", "/metrics", "/health", "/"]
        server.first_replies = {path: server.get(path) for path in paths}
        server.first_replies["unknown"] = server.complete(model=str(folder / "a"))
        server.first_status = run(server, "status", "--json").stdout
        server.first_engines = server.engines
        yield server


@pytest.fixture(scope="module")
def large(server):
    """A fourth model, which fits beside no other."""
    folder = server.folder
    update_config_map(folder / "mount", 1, {"chat.jinja": "one"})
    config = write_config(
        folder / "mount" / "large.yaml",
        folder / "b",
        "large",
        handler={"keep_alive_s": 3, "chat_template": "chat.jinja"},
        hf_token="hf_secret",
        gpu_memory_utilization=0.99,
    )
    added = run(server, "add", config)
    assert added.stdout == "large loads on demand\n", added.stderr


def listed(server):
    reply = server.get("/v1/models")
    return reply.is_success and [model["id"] for model in reply.json()["data"]]


def run(server, *words):
    return tsvllm(*words, "--port", server.port, env=KEYS)


def replica(server, name):
    [model] = [model for model in server.status()["models"] if model["name"] == name]
    return model["workers"][0]


def state(server, name):
    return replica(server, name)["state"]


def engines(server, name):
    pid = replica(server, name)["pid"]
    children = psutil.Process(pid).children(recursive=True) if pid else []
    return list(set(children) & set(server.engines))


def ask(server, name):
    reply = server.complete(model=name, max_tokens=8)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]["text"]


def test_all_are_listed_and_none_is_loaded_until_a_request_names_it(server):
    replies = server.first_replies
    assert server.first_list == ["a", "b", "c"]
    assert replies["/v1/models/b"].json()["id"] == "b"
    assert [reply.status_code for reply in replies.values()] == [200, 200, 200, 200, 404, 404]
    status = json.loads(server.first_status)
    assert status["format_version"] == 1
    assert [(m["name"], m["state"]) for m in status["models"]] == [(n, "unloaded") for n in "abc"]
    assert not server.first_engines


def test_the_curl_line_works_with_several_keys(server):
    [line] = re.findall("^curl .*", server.output, re.MULTILINE)
    printed = subprocess.check_output(line, shell=True, env=os.environ | KEYS)
    assert json.loads(printed)["data"][0]["id"] == "a"


def test_the_least_recently_used_is_evicted(server):
    texts = [ask(server, name) for name in "aba"]
    kept, gone = engines(server, "a"), engines(server, "b")
    assert len({*texts, ask(server, "c")}) == 3
    assert [state(server, name) for name in "abc"] == ["ready", "unloaded", "ready"]
    assert engines(server, "a") == kept
    assert_all_end(gone)
    table = run(server, "status").stdout
    assert re.search(r"^a +ready +cpu +[\d.]+ GiB +0 +0 +\S+ +\d+ s", table, re.MULTILINE), table
    assert re.search(r"^b +unloaded +cpu +- +0", table, re.MULTILINE), table


def test_random_people_batches_and_swaps_keep_every_limit_and_add_up(server):
    """The models a and c are loaded when this begins, and then people want b as well."""
    rng, budget = random.Random(28), 2000
    people = single, hasty, thrifty, mixed, quitter = [
        Person.join(server, "single", "--max-in-flight", 1, "--team", "red"),
        Person.join(server, "hasty", "--tokens-per-minute", 7 * MOST_TOKENS, "--team", "red"),
        Person.join(server, "thrifty", "--tokens-per-month", budget),
        Person.join(server, "mixed", "--tokens-per-month", budget),
        Person.join(server, "quitter"),
    ]
    quitter.wait_until_known()
    for person, model in [(single, "a"), (hasty, "c")]:
        # The first requests of each batch outlast the test, so nobody may wait for them.
        person.submit([endless(model=model)] * 2 + [random_body(rng, model) for _ in range(200)])
    mixed.submit([random_body(rng, rng.choice("ac")) for _ in range(100)])
    wait_for(lambda: hasty.batch().usage.total_tokens > 14 * MOST_TOKENS)

    # Each entry is one client: its person, how often it asks, and how often it hangs up.
    clients = [(single, 8, 0.5), (hasty, 3, 0), *[(thrifty, 2, 0)] * 8, *[(mixed, 2, 0)] * 3]
    clients += [(quitter, 4, 0.5)] * 3
    for models in ("ac", "bc"):
        with ThreadPoolExecutor(len(clients)) as pool:
            asking = [
                pool.submit(person.ask, rng.random(), models, *habits)
                for person, *habits in clients
            ]
            for each in asking:
                each.result()
        single.rotate_key(server)
    assert [person.batch().status for person in (single, hasty, mixed)] == ["in_progress"] * 3
    assert [person.batch().request_counts.failed for person in (single, hasty, mixed)] == [0] * 3
    assert single.refusals == hasty.refusals == quitter.refusals == []
    assert set(thrifty.refusals) == set(mixed.refusals) == {"insufficient_quota"}
    for person in people:
        person.cancel_batches()

    def usage(by):
        rows = json.loads(run(server, "usage", "--by", by, "--json").stdout)["rows"]
        return {row[by]: row for row in rows}

    used = usage("key")
    for person in people:
        row, seen = used[person.name], person.tokens_seen()
        assert (row["requests"], row["prompt"]) == (seen["requests"], seen["prompt"]), person.name
        assert 0 <= row["output"] - seen["output"] <= len(person.hang_ups) * MOST_OUTPUT
    assert usage("team")["red"]["output"] == used["single"]["output"] + used["hasty"]["output"]
    # A batch keeps half of what is left in flight, beside the one request that ends the budget.
    for name, running in [("thrifty", MOST_TOKENS), ("mixed", budget // 2 + MOST_TOKENS)]:
        assert budget <= used[name]["prompt"] + used[name]["output"] < budget + running


def test_two_busy_models_take_turns_in_batches(server, large):
    served, enough = [], threading.Event()

    def client(name):
        while not enough.is_set():
            ask(server, name)
            served.append(name)

    def swaps():
        return sum(one != other for one, other in pairwise(served))

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(client, name) for name in ("a", "large") * 2]
        try:
            wait_for(lambda: swaps() >= 2 or any(c.done() for c in clients), START_TIMEOUT_S)
        finally:
            enough.set()
        for each in clients:
            each.result()
    assert len(served) > 4 * swaps()


def test_a_person_waits_for_one_load_and_not_for_a_batch(server, large):
    """The model that the person loads has a secret, and a template in a ConfigMap that changes."""
    client = server.openai
    lines = [json.dumps({"custom_id": str(n), "body": endless(model="b")}) for n in range(400)]
    ask(server, "b")
    wait_for(lambda: state(server, "large") == "unloaded")
    update_config_map(server.folder / "mount", 2, {"chat.jinja": "two"})
    file = client.files.create(file="\n".join(lines).encode(), purpose="batch")
    batch = client.batches.create(
        input_file_id=file.id, endpoint="/v1/completions", completion_window="24h"
    )
    wait_for(lambda: replica(server, "b")["open"] >= 32)
    with server.stream("/v1/completions", endless(model="large")) as reply:
        next(stream := events(reply))
        waiting = wait_for(lambda: (now := client.batches.retrieve(batch.id)).errors and now)
        assert waiting.errors.data[0].message.startswith("The model b waits for memory.")
        assert (waiting.request_counts.completed, waiting.request_counts.failed) == (0, 0)
        body = {"model": "large", "messages": [{"role": "user", "content": "Hi"}]}
        [token] = server.post("/tokenize", body).json()["tokens"]
        assert (
            server.post("/detokenize", {"model": "large", "tokens": [token]}).json()["prompt"]
            == "two"
        )
        assert server.describe("large")["vllm_engine_config"]["hf_token"] == "(hidden)"
        assert next(stream)["choices"]
    client.batches.cancel(batch.id)
    wait_for(lambda: client.batches.retrieve(batch.id).status == "cancelled")
    packaged = (server.state / "model_store").glob("*/model_config.yaml")
    assert not any("hf_secret" in path.read_text() for path in packaged)


def test_an_idle_model_leaves_after_keep_alive_s(server, large):
    with server.stream("/v1/completions", endless(model="large")) as reply:
        stream = events(reply)
        next(stream)
        [engine] = engines(server, "large")
    wait_for(lambda: state(server, "large") == "unloaded")
    assert_all_end([engine])
    assert server.health() == 200


def test_kills_during_a_swap_and_a_load_fail_no_request_that_waits(server, large):
    expected = ask(server, "b")  # it has the weights of the large one
    with ThreadPoolExecutor(2) as pool:
        with server.stream("/v1/completions", endless(model="b")) as reply:
            stream = events(reply)
            next(stream)
            for_large = pool.submit(ask, server, "large")
            wait_for(lambda: state(server, "b") == "draining")
            assert state(server, "large") == "unloaded"
            for_b = pool.submit(ask, server, "b")
            wait_for(lambda: replica(server, "b")["open"] == 2)
            psutil.Process(replica(server, "b")["pid"]).kill()
            assert list(stream)[-1]["error"]["code"] == 503
        [loading] = wait_for(lambda: engines(server, "large"))
        assert state(server, "large") == "loading"
        loading.kill()
        assert [for_large.result(), for_b.result()] == [expected] * 2


def test_a_model_that_fails_to_load_says_why_and_stops_no_other(server):
    for name in "ab":
        ask(server, name)
    weights = server.folder / "c" / "model.safetensors"
    whole = weights.read_bytes()
    weights.write_bytes(whole[:1000])
    try:
        with ThreadPoolExecutor(2) as pool:
            refused = list(pool.map(lambda _: server.complete(model="c"), range(2)))
        starts = server.log.count("starting the engine")
        refused += [server.complete(model="c") for _ in range(3)]
        assert server.log.count("starting the engine") == starts
        assert all(r.status_code == 503 and "SafetensorError" in r.text for r in refused)
        assert not engines(server, "c")
        assert server.health() == 200
        ask(server, "b")
    finally:
        weights.write_bytes(whole)
    wait_for(lambda: state(server, "c") == "unloaded")
    assert "SafetensorError" in run(server, "status").stdout
