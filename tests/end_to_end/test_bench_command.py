"""`tsvllm bench` on servers with no model."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from itertools import pairwise
from pathlib import Path

import pytest

from fake_openai import DONE, FakeOpenAI, token, usage
from tsvllm.cli import main
from tsvllm.measure.bench.page import bench_page
from tsvllm.measure.bench.rounds import Bench
from tsvllm.measure.load.sample import EventReader


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    if "charts" not in request.fixturenames:  # they take a second for each command
        monkeypatch.setitem(sys.modules, "matplotlib", None)


@pytest.fixture
def charts():
    """A test that asks for this has its reports drawn with matplotlib."""


def bench(server, options):
    code = main(["bench", "--url", server.url, "--output-len", "3", *options.split()])
    return code, json.loads(Path("tsvllm-bench.json").read_text())


def test_each_load_keeps_its_clients_busy_on_their_own_connections():
    together = threading.Barrier(4, timeout=30)

    def behave(handler, body, _):
        together.wait()
        handler.answer(body)

    with FakeOpenAI(behave) as server:
        code, results = bench(server, "--clients 4 --requests 12 --warmup 0")
    (run,) = results["runs"]
    assert (code, run["completed"], run["output_tokens"], results["complete"]) == (0, 12, 36, True)
    assert len({request["peer"] for request in server.requests}) == 4


def test_each_request_can_have_a_new_connection():
    with FakeOpenAI() as server:
        assert bench(server, "--clients 2 --requests 8 --warmup 0 --new-connections")[0] == 0
    assert len({request["peer"] for request in server.requests}) == 8


def test_a_rate_does_not_wait_for_answers():
    all_arrived = threading.Barrier(10, timeout=30)

    def behave(handler, body, _):
        all_arrived.wait()
        handler.answer(body)

    with FakeOpenAI(behave) as server:
        code, results = bench(server, "--rate 200 --requests 10 --warmup 0 --endpoint chat")
    assert (code, results["runs"][0]["completed"]) == (0, 10)
    assert {request["path"] for request in server.requests} == {"/v1/chat/completions"}


def test_every_kind_of_failure_is_counted_and_named(capsys, charts):
    released = threading.Event()

    def behave(handler, body, number):
        if number == 1:
            handler.reply(429, {"error": {"message": "<script>busy</script>"}})
        elif number == 2:
            handler.stream(token(), whole=False)
        elif number == 3:
            released.wait(30)
        else:
            handler.answer(body)

    with FakeOpenAI(behave) as server:
        code, results = bench(server, "--clients 1 --requests 5 --warmup 0 --timeout 2")
        released.set()
    (run,) = results["runs"]
    assert (code, run["completed"], run["failed"], run["output_tokens"]) == (1, 2, 3, 6)
    assert run["errors"] == {
        "HTTP 429: <script>busy</script>": 1,
        "the server closed the connection": 1,
        "no whole reply within 2 s": 1,
    }
    assert "1 failed with: HTTP 429" in capsys.readouterr().out
    page = Path("tsvllm-bench.html").read_text()
    assert "&lt;script&gt;busy" in page
    assert "<svg" in page
    assert not re.search(r'<script|<link|src=|href="[^#]|url\([^#]', page)


def test_rounds_alternate_with_the_same_prompts_for_both_and_new_ones_each_time():
    order = []
    with FakeOpenAI(order=order) as ours, FakeOpenAI(order=order) as peer:
        _, results = bench(ours, f"--against {peer.url} --clients 1 --requests 3 --warmup 1")
    a, b = ours.url, peer.url
    assert order[2::3] == [a, b, b, a, a, b]
    prompts = [request["prompt"] for request in ours.requests]
    assert prompts == [request["prompt"] for request in peer.requests]
    assert len(set(prompts)) == 10
    assert len(results["ratios"][0]["tokens_per_s"]) == 3


def test_several_whole_loads_run_in_one_command():
    with FakeOpenAI() as server:
        assert main(f"bench --url {server.url} --load 2,5,1 --load 1,9,4,3,chat".split()) == 0
    runs = json.loads(Path("tsvllm-bench.json").read_text())["runs"]
    assert [(run["load"], run["output_tokens"]) for run in runs] == [
        ("2 clients, completions, 5 in, 1 out", 16),
        ("1 client, chat, 9 in, 4 out", 12),
    ]


def test_a_round_is_three_waves_at_least():
    with FakeOpenAI() as server:
        _, results = bench(server, "--clients 4 --requests 4")
    assert results["runs"][0]["completed"] == 12


def test_each_agent_resends_its_own_conversation_after_a_warm_up_on_every_server():
    options = "--endpoint agent --clients 3 --input-len 100 --requests 9 --rounds 2 --warmup 0"
    order = []
    with FakeOpenAI(order=order) as ours, FakeOpenAI(order=order) as peer:
        _, results = bench(ours, f"{options} --tools 2 --against {peer.url}")
    assert order[:6] == [peer.url] * 3 + [ours.url] * 3
    conversations = []
    for server in (ours, peer):
        by_agent = {}
        for request in server.requests:
            assert (len(request["tools"]), request["path"]) == (2, "/v1/chat/completions")
            by_agent.setdefault(request["messages"][0]["content"], []).append(request["messages"])
        assert [len(turns) for turns in by_agent.values()] == [1 + 2 * 3] * 3
        for turns in by_agent.values():
            assert sum(len(message["content"].split()) for message in turns[0][:-1]) == 100
            assert all(later[:-2] == earlier for earlier, later in pairwise(turns))
        conversations.append(by_agent)
    assert conversations[0] == conversations[1]
    assert "KV cache too small" in " ".join(bench_page(results).warnings)


def test_a_peer_that_refuses_a_load_or_hangs_does_not_stop_the_others(capsys):
    released = threading.Event()

    def refuse_chat(handler, body, _):
        return handler.reply(400, {"error": "no"}) if "messages" in body else handler.answer(body)

    with (
        FakeOpenAI() as ours,
        FakeOpenAI(refuse_chat) as picky,
        FakeOpenAI(lambda *_: released.wait(30)) as hung,
    ):
        peers = f"--against {picky.url} --against {hung.url} --timeout 2 --warmup 1"
        code, results = bench(ours, f"{peers} --clients 1 --endpoint chat,completions --rounds 1")
        released.set()
    assert (code, results["complete"], len(hung.requests)) == (1, True, 1)
    assert {entry["server"] for entry in results["servers"]} == {picky.url, hung.url}
    (best,) = results["ratios_to_best"]
    assert ("completions" in best["load"], best["peers"]["tokens_per_s"]) == (True, picky.url)
    assert "HTTP 400: no" in capsys.readouterr().out


def test_the_report_names_the_model_and_its_terms_and_needs_no_matplotlib(monkeypatch, charts):
    with FakeOpenAI() as server:
        bench(server, "--clients 1,13")
        page = Path("tsvllm-bench.html").read_text()
        for words in (
            "bench: fake<",
            "The most was",
            ">1 client<",
            ">13</text>",
            "TTFT is the time",
        ):
            assert words in page
        monkeypatch.setitem(sys.modules, "matplotlib", None)
        assert bench(server, "--clients 1,2")[0] == 0
    page = Path("tsvllm-bench.html").read_text()
    assert ("<svg" in page, "<table" in page, "no charts" in page) == (False, True, True)


def test_the_seed_decides_the_prompts():
    with FakeOpenAI() as server:
        for seed in (1, 1, 2):
            bench(server, f"--clients 1 --requests 1 --warmup 0 --seed {seed}")
    first, again, other = (request["prompt"] for request in server.requests[::3])
    assert first == again != other
    # Each command has a salt of its own, so the second finds nothing in the server's cache.
    assert len({request["cache_salt"] for request in server.requests}) == 3


def test_a_repeated_line_of_the_users_file_cannot_hit_the_prefix_cache():
    Path("p.jsonl").write_text('{"prompt": "a", "max_tokens": 2}\n{"prompt": "b"}\n')
    with FakeOpenAI() as server:
        bench(server, "--prompts p.jsonl --clients 1 --requests 4 --warmup 2")
    assert [(x["prompt"], x["max_tokens"]) for x in server.requests] == [("a", 2), ("b", 3)] * 3
    salts = [request["cache_salt"] for request in server.requests]
    assert salts[0::2] == salts[1::2]
    assert len(set(salts)) == 3


def test_cached_random_prompts_and_a_busy_client_are_warned_of():
    with FakeOpenAI(
        lambda handler, *_: handler.stream(token(), usage(1, cached=5), DONE)
    ) as server:
        _, results = bench(server, "--clients 1 --requests 2 --input-len 7")
    assert 0 < results["runs"][0]["client_cpu"] <= 1.01
    for busy, warned in ((0.2, False), (0.95, True)):
        results["runs"][0]["client_cpu"] = busy
        warnings = " ".join(bench_page(results).warnings)
        assert "another --seed" in warnings
        assert ("may be the limit" in warnings) == warned


def test_the_key_is_sent_and_never_saved(capsys):
    with FakeOpenAI(key="sk-secret") as server:
        assert main(["bench", "--url", server.url]) == 1
        assert "--api-key" in capsys.readouterr().err
        assert bench(server, "--clients 1 --requests 1 --api-key sk-secret")[0] == 0
    assert not any("sk-secret" in file.read_text() for file in Path().iterdir())


def test_the_key_in_the_environment_goes_to_no_other_host(monkeypatch, capsys):
    monkeypatch.setenv("VLLM_API_KEY", "sk-ours,sk-second")
    with FakeOpenAI(key="sk-ours") as ours, FakeOpenAI(key="sk-ours") as peer:
        elsewhere = peer.url.replace("127.0.0.1", "localhost")
        assert bench(ours, f"--clients 1 --rounds 1 --against {peer.url}")[0] == 0
        assert bench(ours, f"--clients 1 --rounds 1 --against {elsewhere}")[0] == 1
    assert f"{elsewhere}/v1/models answered 401" in capsys.readouterr().err


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_keeps_what_it_had(how):
    second_load, released = threading.Event(), threading.Event()

    def behave(handler, body, number):
        if number <= 6:
            handler.answer(body)
        else:
            second_load.set()
            released.wait(60)

    with FakeOpenAI(behave) as server:
        options = ["--url", server.url, "--clients", "1,2", "--requests", "6", "--warmup", "0"]
        with subprocess.Popen([sys.executable, "-m", "tsvllm", "bench", *options]) as process:
            assert second_load.wait(60)
            process.send_signal(how)
            assert process.wait(30) != 0
        released.set()
    results = json.loads(Path("tsvllm-bench.json").read_text())
    assert ([run["clients"] for run in results["runs"]], results["complete"]) == ([1], False)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_that_lands_while_a_reply_is_read_stops_the_run(how, monkeypatch, request):
    # A shell starts a background job, as the tests may be, with Ctrl-C ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    feed = EventReader.feed

    def signal_once(*arguments):
        monkeypatch.setattr(EventReader, "feed", feed)
        os.kill(os.getpid(), how)
        feed(*arguments)

    monkeypatch.setattr(EventReader, "feed", signal_once)
    with FakeOpenAI() as server:
        load = "--clients 1 --input-len 1 --warmup 0 --requests 5000"
        assert main(["bench", "--url", server.url, *load.split()]) == 130
    assert len(server.requests) < 5000


@pytest.mark.parametrize(
    ("sweep", "values"),
    [
        ("max-num-seqs=1, 4,4", [1, 4]),
        ("revision=1.10,main", ["1.10", "main"]),
        ('hf_overrides={"a":1,"b":"2"},{"a":[3,4]}', [{"a": 1, "b": "2"}, {"a": [3, 4]}]),
    ],
)
def test_a_sweep_gives_each_value_as_a_config_would(sweep, values, monkeypatch):
    swept = []
    monkeypatch.setattr(Bench, "run", lambda bench, _: swept.extend(bench.settings))
    main(["bench", "org/m", "--sweep", sweep])
    assert [value for setting in swept for value in setting.values()] == values


@pytest.mark.parametrize(
    ("command", "problem"),
    [
        ("bench", "name a CONFIG"),
        ("bench --url localhost:80", "not a URL"),
        ("bench --url URL --against vllm", "needs a CONFIG"),
        ("bench c.yaml --against triton", "--against takes"),
        ("bench --url URL --sweep max_num_seqs=1,2", "cannot be restarted"),
        ("bench c.yaml --sweep max_num_seqs", "OPTION=VALUE"),
        ("bench c.yaml --sweep max_num_seqs=1,,2", "--sweep:1: not valid YAML"),
        ("bench c.yaml --sweep port=1,2", "HTTP server"),
        ("bench c.yaml --load 1,2,3 --clients 4", "--clients does not go with --load"),
        ("bench c.yaml --clients 8 --requests 4", "cannot keep 8 clients busy"),
        ("bench c.yaml --endpoint agent --rate 2", "--rate does not go with an agent load"),
        ("bench c.yaml --trace t.jsonl --input-len 9", "--input-len does not go with --trace"),
        ("bench c.yaml --trace t.jsonl", "cannot read t.jsonl"),
        ("bench c.yaml --duration 9", "--duration does not go with"),
        ("bench c.yaml --kv-cache --against vllm", "does not go with --kv-cache"),
        ("bench c.yaml --report c.yaml/inside", "cannot write"),
        ("bench --url URL --model-name other", "serves fake, not 'other'"),
        ("tune c.yaml --ttft-p95 1 --tpot-p95 1 --output ./c.yaml", "add --overwrite"),
        ("tune c.yaml --ttft-p95 1 --tpot-p95 1 --rate 3", "finds the load itself"),
        ("tune c.yaml --ttft-p95 1 --tpot-p95 1 --report future", "format_version 2"),
    ],
)
def test_a_mistake_is_named_before_anything_starts(command, problem, capsys):
    Path("c.yaml").write_text("handler:\n  model_path: m\n")
    Path("future.json").write_text('{"format_version": 2}')
    with FakeOpenAI() as server:
        assert main(command.replace("URL", server.url).split()) == 2
    assert problem in capsys.readouterr().err
