"""`bench` and `tune` through real TorchServe and real vLLM. No test here judges a speed."""

import json
import os
from contextlib import suppress

import psutil
import pytest

from servers import alive, tsvllm, write_config
from tsvllm.config import load_config


@pytest.fixture
def measure(tmp_path):
    """Runs a command in `tmp_path`, and checks that it leaves no process behind."""

    def run(words, code=0):
        mark = {"MEASURED_IN": str(tmp_path)}
        done = tsvllm(*words.split(), "--report", "out", cwd=tmp_path, env=mark)
        assert done.returncode == code, done.stdout + done.stderr
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                assert not (
                    alive(process) and process.environ().get("MEASURED_IN") == str(tmp_path)
                )
        assert "<svg" in (tmp_path / "out.html").read_text()
        return json.loads((tmp_path / "out.json").read_text()), done.stdout

    return run


def test_our_server_vllm_and_the_bare_engine_get_the_same_work(measure, tiny, tiny_model, tmp_path):
    write_config(tmp_path / "c.yaml", tiny_model)
    peers = "--against vllm --against vllm-multi --against engine --rounds 2"
    # These servers have no tool parser, and so take tools only if told to call none.
    loads = (
        '--load 4,300,8,12 --endpoint completions,chat,agent --extra-body {"tool_choice":"none"}'
    )
    loads += " --load 1,600,4,6,tasks --max-pause 0.01"
    results, shown = measure(f"bench c.yaml --url {tiny.url} {peers} {loads}")
    traces = [run for run in results["runs"] if run["endpoint"] == "tasks"]
    assert [run["completed"] for run in traces] == [6] * 4 * 2
    assert len({(run["input_tokens"], run["cached_tokens"]) for run in traces}) == 1
    assert 0 < traces[0]["cached_percent"] < 90  # the first turn of each round is not cached
    runs = [run for run in results["runs"] if run not in traces]
    assert len(runs) == 4 * 3 * 2
    assert {(run["completed"], run["output_tokens"]) for run in runs} == {(12, 96)}
    plain, chat, agent = (
        {run["input_tokens"] for run in runs if run["endpoint"] == route}
        for route in ("completions", "chat", "agent")
    )
    assert plain == {12 * 300}
    assert (len(chat), len(agent)) == (1, 2)  # the conversations grow from round to round
    assert all(run["cached_tokens"] >= 12 * 300 for run in runs if run["endpoint"] == "agent")
    assert [len(entry["tokens_per_s"]) for entry in results["ratios"]] == [2] * 12
    assert len(results["ratios_to_best"]) == 4
    parts = {run["server"]: run["memory_mb"].keys() for run in runs}
    assert parts[tiny.url] >= {"java", "worker", "engine"}
    assert parts["vllm"] >= {"front end", "engine"} <= parts["engine"]
    assert parts["vllm-multi"] >= {"launcher", "front end", "engine"}
    for run in runs:
        around = [us for part, us in run["cpu_us_per_request"].items() if part != "engine"]
        assert run["front_end_us_per_request"] == pytest.approx(sum(around))
    assert all("queue_mean_ms" in run for run in runs if run["server"] in (tiny.url, "vllm"))
    assert "times that of the best peer" in shown


def test_a_transcript_with_tool_calls_is_replayed_from_the_prefix_cache(measure, tiny, tmp_path):
    call = {"type": "tool_use", "id": "1", "name": "read", "input": {"path": "a.py"}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": "x = 1\n" * 100}
    turn = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    messages = [{"role": "user", "content": "Mend a.py. " * 100}, *turn * 3]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, messages)))
    results, _ = measure(f"bench --url {tiny.url} --transcript t.jsonl --output-len 8")
    [run] = results["runs"]
    assert (run["completed"], run["tokens_per_step"]) == (3, 1)
    assert 0 < run["cached_tokens"] < run["input_tokens"]


def test_the_prefix_cache_is_hit_only_where_it_is_on(measure, tiny, tiny_model, tmp_path):
    write_config(tmp_path / "c.yaml", tiny_model, load_format="dummy")
    lengths = "--input-len 1024 --output-len 4 --rounds 1"
    results, _ = measure(f"bench c.yaml --url {tiny.url} --kv-cache {lengths}")
    assert len(results["turns"]) == 2 * 2 * 8
    for turn in results["turns"]:
        if turn["prefix_cache"] == "off" or turn["turn"] == 1:
            assert turn["cached_tokens"] == 0
        else:
            seen = 1024 if turn["scene"] == "document" else 128 * (turn["turn"] - 1)
            assert turn["cached_tokens"] == seen
    assert len({(row["who"], row["prompt_tokens"]) for row in results["growth"]}) == 3 * 4
    assert all(row["prefill_ms"] > 0 for row in results["growth"])


def test_a_tuned_config_serves_its_clients_and_refuses_more(measure, tiny_model, tmp_path):
    config = write_config(tmp_path / "c.yaml", os.path.relpath(tiny_model, tmp_path))
    config.write_text("# mine\n" + config.read_text())
    before = config.read_text()
    workload = "--input-len 16 --output-len 8"
    results, shown = measure(f"tune c.yaml --ttft-p95 6e4 --tpot-p95 6e4 --clients 1,4 {workload}")
    tuned = load_config(tmp_path / "c.tuned.yaml")
    held = tuned.limits.max_in_flight
    assert held == results["verdict"]["choice"]["clients"]
    assert f"Chosen: max_num_seqs={tuned.engine['max_num_seqs']} " in shown
    assert (config.read_text(), tuned.source.read_text()[:7]) == (before, "# mine\n")
    assert sum(run["cached_tokens"] for run in results["runs"]) == 0

    # The first value is below what vLLM takes, and must not cost the second its turn.
    sweep = f"--sweep max_num_batched_tokens=-5,64 --clients {held},{held * 8} --requests 96"
    results, _ = measure(f"bench c.tuned.yaml {sweep} {workload}", code=1)
    refused, started = results["servers"]
    assert "greater than or equal to 1" in refused["error"]
    assert started["setting"] == "max_num_batched_tokens=64"
    within, beyond = results["runs"]
    assert (within["completed"], within["failed"]) == (96, 0)
    assert beyond["completed"] + beyond["failed"] == 96
    assert [error[:8] for error in beyond["errors"]] == ["HTTP 429"]
