"""Result files as release 0.1.0 wrote them."""

from pathlib import Path

from tsvllm.commands.measuring import render_text
from tsvllm.config import Config
from tsvllm.measure.bench.page import bench_page
from tsvllm.measure.load.workload import Load, Workload
from tsvllm.measure.report.results import Report
from tsvllm.measure.tune.page import tune_page
from tsvllm.measure.tune.trials import fingerprint

FOLDER = Path(__file__).parents[1] / "support/released"


def stored(kind):
    return Report(str(FOLDER / kind), kind, None, Workload()).earlier()


def test_an_old_bench_result_still_gives_a_report():
    results = stored("bench")
    ratio = results["ratios"][0]["tokens_per_s"][0]
    assert f"Our throughput was {ratio:.2f} times" in render_text(bench_page(results))


def test_an_old_search_still_loads_and_would_be_continued():
    results = stored("tune")
    assert len(tune_page(results).blocks[-1].rows) == 2
    found = fingerprint(Config({"model": "org/m"}), Workload(), Load(1, 256, 128, 16))
    assert found == "75cb955946077dec469b91fd33cbff4cf24f4e23bc0571bcea2955bddcc442ed"
