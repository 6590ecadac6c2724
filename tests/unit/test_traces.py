"""Reading, making up and playing the traces of agents."""

import json
import random
import sys
import threading
from itertools import islice, pairwise, takewhile
from operator import eq
from pathlib import Path
from statistics import median, quantiles

import pytest

from fake_openai import FakeOpenAI, token
from tsvllm.cli import main
from tsvllm.errors import ConfigError
from tsvllm.measure.load import traces
from tsvllm.measure.load.replay import Script
from tsvllm.measure.load.traces import Turn, fitting_turns, read_traces, scale_to_fit

LINES = "[[0,0,400,8],[2.0,380,440,4],[4.5,440,800,8]]\n[[0,0,200,4],[8,40,120,4]]\n"


@pytest.fixture(autouse=True)
def trace_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib", None)  # charts take seconds
    Path("t.jsonl").write_text(LINES)


def bench(server, options):
    code = main(["bench", "--url", server.url, *options.split()])
    return code, json.loads(Path("tsvllm-bench.json").read_text())["runs"]


def shared(first, second):
    return sum(takewhile(bool, map(eq, first, second)))


@pytest.mark.parametrize(
    "saved",
    [
        LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        LINES.encode("utf-16"),
        LINES.replace("400", '"400"').replace("440", "440.0").encode(),
        json.dumps([json.loads(line) for line in LINES.split()], indent=2).encode(),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_turns(saved):
    Path("saved.jsonl").write_bytes(saved)
    found = read_traces(Path("saved.jsonl"))
    assert found == read_traces(Path("t.jsonl"))
    assert found[0][2] == Turn(pause_s=4.5, shared_tokens=440, prompt_tokens=800, reply_tokens=8)


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ('{"prompt": "a"}', "t.jsonl:3: each line is a list of turns"),
        ("[[0,0,5]]", "t.jsonl:3, turn 1: each line"),
        ("[[0,0,5,1],[-1,0,5,1]]", "t.jsonl:3, turn 2: expected four numbers"),
        ("[[NaN,0,5,1]]", "expected four numbers"),
        ("[[0,9,5,1]]", "more tokens than its prompt has"),
        ("[[0,0,5", "t.jsonl:3: not JSON"),
    ],
)
def test_a_wrong_line_is_named(line, problem):
    Path("t.jsonl").write_text(LINES + line)
    with pytest.raises(ConfigError, match=problem):
        read_traces(Path("t.jsonl"))


def test_prompts_have_the_lengths_and_prefixes_of_the_trace():
    turns = fitting_turns(traces.made_up_traces(300, 5, 1)[:9], 1, 10**6, seed=0)
    turns[5] = turns[5]._replace(shared_tokens=17)
    played = [body for _, body in islice(Script(turns, 1, 0, {}).of_agent(0), 2 * len(turns))]
    lengths = [(len(body["prompt"]), body["max_tokens"]) for body in played]
    wanted = [(turn.prompt_tokens, turn.reply_tokens) for turn in turns] * 3
    first = next(n for n in range(len(turns)) if wanted[n : n + len(lengths)] == lengths)
    for number, (before, body) in enumerate(pairwise(played), first + 1):
        # A random token or two after the shared ones may be equal by chance.
        extra = shared(before["prompt"], body["prompt"]) - turns[number % len(turns)].shared_tokens
        assert 0 <= extra <= 3


def test_agents_start_spread_over_the_turns_as_the_seed_says():
    turns = [Turn(10, 0, length, 1) for length in range(1, 801)]

    def starts(seed):
        first_turns = [next(Script(turns, 8, seed, {}).of_agent(n)) for n in range(8)]
        return [(pause_s, len(body["prompt"])) for pause_s, body in first_turns]

    assert starts(1) == starts(1) != starts(2)
    assert [(length - 1) // 100 for _, length in starts(1)] == list(range(8))
    assert len({pause_s for pause_s, _ in starts(1) if pause_s < 10}) == 8


def test_the_built_in_traces_are_as_long_and_as_patient_as_a_coding_agent():
    made = traces.made_up_traces(traces.PROMPT_TOKENS, traces.REPLY_TOKENS, traces.PAUSE_S)
    turns = [turn for trace in made for turn in trace[1:]]
    assert median(turn.prompt_tokens for turn in turns) == pytest.approx(104_000, rel=0.05)
    assert median(turn.reply_tokens for turn in turns) == pytest.approx(236, rel=0.05)
    assert median(turn.shared_tokens / turn.prompt_tokens for turn in turns) > 0.97
    pauses = quantiles((turn.pause_s for turn in turns), n=20)
    assert [pauses[9], pauses[14], pauses[17]] == pytest.approx([13, 56, 260], rel=0.15)


def test_the_default_scale_fits_nearly_all_turns_to_any_context():
    made = traces.made_up_traces(traces.PROMPT_TOKENS, traces.REPLY_TOKENS, traces.PAUSE_S)[:30]
    for context in (random.Random(seed).randrange(512, 200_000) for seed in range(10)):
        turns = fitting_turns(made, scale_to_fit(made, context), context, seed=0)
        assert 0.94 * sum(map(len, made)) < len(turns)
        assert 0.8 * context < max(turn.tokens for turn in turns) <= context


def test_a_turn_after_one_that_is_left_out_shares_only_what_both_did():
    trace = [Turn(0, 0, 90, 1), Turn(0, 30, 500, 1), Turn(0, 80, 95, 1)]
    assert [turn.shared_tokens for turn in fitting_turns([trace], 1, 100, seed=0)] == [0, 30]


def test_each_server_gets_the_same_scaled_turns_and_no_warm_up(capsys):
    options = "--trace t.jsonl --agents 1 --scale 0.01 --requests 5"
    with FakeOpenAI() as ours, FakeOpenAI() as peer:
        code, runs = bench(ours, f"{options} --against {peer.url}")
    prompts = [request["prompt"] for request in ours.requests]
    assert prompts == [request["prompt"] for request in peer.requests]
    assert sorted(map(len, prompts)) == [1, 2, 4, 4, 8]
    assert (code, [run["completed"] for run in runs]) == (0, [5, 5])
    assert capsys.readouterr().err.count(", cached % 0, TTFT p50 ") == 2


@pytest.mark.parametrize("has_first_token", [False, True])
def test_a_request_that_is_open_at_the_end_counts_with_what_it_has_waited(has_first_token):
    released = threading.Event()

    def starve(handler, *_):
        if has_first_token:
            handler.stream(token(), whole=False)
        released.wait(60)

    Path("t.jsonl").write_text("[[3600,0,5,2]]")
    with FakeOpenAI() as ours, FakeOpenAI(starve) as peer:
        options = f"--trace t.jsonl --agents 3 --duration 2 --max-pause 0.01 --against {peer.url}"
        code, (served, starved) = bench(ours, options)
        released.set()
    assert served["turns_per_s"] == served["completed"] / served["duration_s"] > 0
    assert (code, starved["turns_per_s"], starved["failed"]) == (0, 0, 0)
    assert starved["still_waiting"] == (0 if has_first_token else 3)
    assert (starved["ttft_p50_ms"] > 700 * starved["duration_s"]) != has_first_token
