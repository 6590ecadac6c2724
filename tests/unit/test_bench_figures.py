"""Our figures against vLLM's own benchmark code, on the same timings."""

import asyncio
import random
from array import array
from itertools import accumulate
from types import SimpleNamespace

import pytest

from tsvllm.measure.bench.ratios import ratios, ratios_to_best
from tsvllm.measure.load.driver import arrival_times, drive
from tsvllm.measure.load.sample import Sample
from tsvllm.measure.load.stats import PERCENTILES, summarize
from tsvllm.measure.load.workload import Load, Words


@pytest.mark.imports_vllm
def test_figures_equal_those_of_vllm_bench_serve():
    from vllm.benchmarks.lib.endpoint_request_func import RequestFuncOutput
    from vllm.benchmarks.serve import calculate_metrics

    rng = random.Random(0)
    samples, outputs = [], []
    for _ in range(200):
        start, failed = rng.random(), rng.random() < 0.1
        gaps = [rng.expovariate(50) for _ in range(rng.randint(1, 12))]
        tokens = len(gaps) + rng.randint(0, 2)  # an event may hold several
        arrivals = array("d", (start + offset for offset in accumulate(gaps)))
        samples.append(Sample(start, arrivals, 9, tokens, error="refused" if failed else None))
        timings = {"start_time": start, "ttft": gaps[0], "itl": gaps[1:], "latency": sum(gaps)}
        outputs.append(
            RequestFuncOutput(success=not failed, output_tokens=tokens, prompt_len=9, **timings)
        )
    theirs, _ = calculate_metrics([], outputs, 3.0, None, list(PERCENTILES), {})
    ours = summarize(samples, 3.0)
    assert (ours["completed"], ours["failed"]) == (theirs.completed, theirs.failed)
    assert ours["requests_per_s"] == pytest.approx(theirs.request_throughput)
    assert ours["tokens_per_s"] == pytest.approx(theirs.output_throughput)
    for name in ("ttft", "tpot", "itl", "e2el"):
        assert ours[f"{name}_mean_ms"] == pytest.approx(getattr(theirs, f"mean_{name}_ms"))
        found = [ours[f"{name}_p{percent}_ms"] for percent in PERCENTILES]
        assert found == pytest.approx([x for _, x in getattr(theirs, f"percentiles_{name}_ms")])


def test_a_run_of_failures_has_no_latency():
    figures = summarize([Sample(0, error="refused")] * 3, 1.0)
    assert (figures["errors"], figures["tokens_per_s"], figures["ttft_p95_ms"]) == (
        {"refused": 3},
        0,
        None,
    )


def test_ratios_pair_rounds_and_leave_out_one_with_failures():
    def run(server, number, speed, failed=0):
        figures = dict.fromkeys(("requests_per_s", "ttft_p50_ms", "ttft_p95_ms"), 1.0)
        figures |= {"tokens_per_s": speed, "tpot_p50_ms": None, "failed": failed}
        return figures | {"server": server, "round": number, "setting": "", "load": "a"}

    runs = [run("us", 1, 30), run("peer", 1, 10), run("peer", 2, 40), run("us", 2, 20)]
    (found,) = ratios([*runs, run("us", 3, 90), run("peer", 3, 1, failed=1)], "us")
    assert (found["peer"], found["tokens_per_s"], found["tpot_p50_ms"]) == ("peer", [3, 0.5], [])


def test_the_best_peer_is_chosen_for_each_figure_and_is_never_the_bare_engine():
    figures = {"vllm": ([2, 2.2], [0.9]), "rust": ([0.8, 0.9], [0.5]), "engine": ([0.1], [9])}
    (best,) = ratios_to_best(
        [
            {"setting": "", "load": "a", "peer": peer, "tokens_per_s": speed, "ttft_p50_ms": wait}
            for peer, (speed, wait) in figures.items()
        ]
    )
    assert best["peers"] == {"tokens_per_s": "rust", "ttft_p50_ms": "vllm"}
    assert (best["tokens_per_s"], best["ttft_p50_ms"]) == ([0.8, 0.9], [0.9])


def test_arrivals_are_seeded_and_keep_the_rate():
    times = arrival_times(500, 25, seed=1)
    assert (
        times == sorted(times) == arrival_times(500, 25, seed=1) != arrival_times(500, 25, seed=2)
    )
    assert times[-1] == pytest.approx(20)


def test_an_overload_never_has_more_in_flight_than_its_cap():
    in_flight, most = set(), []

    async def send(request, _):
        in_flight.add(request)
        most.append(len(in_flight))
        await asyncio.sleep(0.02)
        in_flight.remove(request)
        return Sample(0, array("d", [1]), 1, 1)

    sender = SimpleNamespace(encode=int, connect=lambda _: asyncio.sleep(0), send=send)
    load = Load(3, 1, 1, 20, rate=5000, turn_away=True)
    assert asyncio.run(drive(sender, range(20), load, seed=0))["completed"] == 20
    assert max(most) == 3


def test_random_prompts_keep_their_length_when_some_words_take_two_tokens():
    def count_tokens(text):
        return 1 + sum(1 + (len(word) > 4) for word in text.split())

    words = Words.fitted(count_tokens)
    assert count_tokens(words.text(300 - words.special_tokens, random.Random(0))) == 300
