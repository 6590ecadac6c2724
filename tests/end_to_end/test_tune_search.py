"""The search, on simulated engines with noise."""

import json
from functools import partial
from itertools import product, takewhile

import pytest

from simulated_engine import Device, SimulatedEngines, exact_run
from tsvllm.config import Config
from tsvllm.measure.load.workload import Load, Workload
from tsvllm.measure.report.html import render_html
from tsvllm.measure.report.results import Report
from tsvllm.measure.servers.child import StartFailed
from tsvllm.measure.tune.config_file import space_of
from tsvllm.measure.tune.levels import Setting, Targets
from tsvllm.measure.tune.page import tune_page, verdict
from tsvllm.measure.tune.search import Search, Space
from tsvllm.measure.tune.trials import Trials

WIDE = Space(Setting(256, 2048))
GRID = [Setting(*x) for x in product((8, 16, 32, 64, 128, 256), (256, 512, 2048, 8192))]
GRID_CLIENTS = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)


def search(engines, targets, space=WIDE, budget_s=1e9, results=None, save=lambda: None):
    results = {} if results is None else results
    trials = Trials(
        engines, lambda n: Load(n, 1, 1, 1), results, save, budget_s, lambda: engines.now
    )
    done = Search(trials.measure, targets, space)
    done.run()
    return done


def page_of(engines, targets, **options):
    results = Report("unwritten", "tune", None, Workload()).results
    done = search(engines, targets, results=results, **options)
    results |= {
        "verdict": verdict(done),
        "targets": vars(targets),
        "complete": not done.out_of_time,
    }
    results |= {"shape": "", "compiled": False, "max_in_flight": 0, "output": "out.yaml"}
    return done, tune_page(json.loads(json.dumps(results)))


@pytest.mark.parametrize(
    ("device", "targets"),
    [
        pytest.param(Device(), Targets(300, 50), id="TTFT binds"),
        pytest.param(Device(), Targets(500, 20), id="both bind"),
        pytest.param(Device(input_len=2000), Targets(3000, 15), id="TPOT binds"),
        pytest.param(Device(input_len=3000, step_ms=20), Targets(1000, 200), id="long prompts"),
        pytest.param(Device(fits_seqs=40), Targets(2000, 50), id="little memory"),
        pytest.param(Device(thrash_seqs=48), Targets(20000, 500), id="a peak"),
        pytest.param(Device(100, 10, 1, input_len=64), Targets(1000, 200), id="a CPU"),
    ],
)
def test_it_comes_within_5_percent_of_a_grid_with_a_third_of_its_starts(device, targets):
    def meets(setting, clients, share=1.0):
        runs = (exact_run(device, setting, clients, overloaded) for overloaded in (False, True))
        return all(targets.strain(run) <= share for run in runs)

    # A point of the grid that is within the noise of a target would miss it in another run.
    best = max(
        exact_run(device, setting, clients)["tokens_per_s"]
        for setting in GRID
        if setting.max_num_seqs <= device.fits_seqs
        for clients in takewhile(partial(meets, setting, share=3), GRID_CLIENTS)
        if clients <= 2 * setting.max_num_seqs and meets(setting, clients, 0.95)
    )
    for seed in range(10):
        engines = SimulatedEngines(device, seed=seed)
        choice = search(engines, targets).choice
        without_noise = exact_run(device, choice.setting, choice.clients)
        assert without_noise["tokens_per_s"] >= 0.95 * best
        assert meets(choice.setting, choice.clients)
        assert len(engines.starts) <= len(GRID) / 3
        assert len(set(engines.draws)) == len(engines.draws), "prompts were used twice"


def test_heavy_noise_leaves_a_choice_that_truly_meets_the_targets():
    targets = Targets(300, 50)
    for seed in range(20):
        choice = search(SimulatedEngines(Device(), noise=0.15, seed=seed), targets).choice
        assert targets.strain(exact_run(Device(), choice.setting, choice.clients)) <= 1


def test_max_in_flight_is_lowered_where_only_clients_in_step_meet_the_targets():
    done, page = page_of(SimulatedEngines(Device(input_len=2000)), Targets(3000, 15))
    assert done.choice.clients < done.winner.clients
    assert any("no more in flight" in line and "under overload" in line for line in page.findings)


def test_a_difference_within_the_noise_is_a_tie_and_changes_nothing():
    done, page = page_of(SimulatedEngines(Device(step_ms=0.1)), Targets(300, 500))
    assert done.choice.setting.max_num_batched_tokens == 2048
    assert any(line.startswith("A tie") and "8192" in line for line in page.findings)
    drawn = render_html(page)
    assert (drawn.count(">chosen<"), drawn.count(">target 300<"), drawn.count(">target 500<")) == (
        2,
        1,
        1,
    )


def test_the_target_that_cannot_be_met_is_named_with_how_near_it_came():
    done, page = page_of(SimulatedEngines(Device(), noise=0), Targets(1000, 4))
    assert done.choice is None
    assert "1 client: TPOT p95 reached 5.05 ms, 26% over its target of 4 ms" in page.findings[0]


def test_running_out_of_memory_is_a_failed_trial():
    done, page = page_of(SimulatedEngines(Device(fits_seqs=40)), Targets(2000, 50))
    assert done.choice.setting.max_num_seqs == 32
    assert "max_num_seqs=256" in page.warnings[0]
    assert "out of memory" in page.warnings[0]


def test_a_failure_that_no_setting_mends_ends_the_search_at_once():
    class Broken(SimulatedEngines):
        def start(self, setting, _):
            self.starts.append(setting)
            raise StartFailed("no such model")

    engines = Broken(Device())
    with pytest.raises(StartFailed, match="no such model"):
        search(engines, Targets(1, 1))
    assert len(engines.starts) == 1


@pytest.mark.parametrize(("budget_s", "confirmed"), [(50, False), (130, False), (300, True)])
def test_it_keeps_to_its_budget(budget_s, confirmed):
    engines = SimulatedEngines(Device())
    done, page = page_of(engines, Targets(300, 50), budget_s=budget_s)
    assert engines.now <= budget_s
    assert bool(done.choice) == confirmed
    assert "the budget ran out" in page.warnings[-1]


@pytest.mark.parametrize("seed", range(20))
def test_a_short_budget_on_a_noisy_machine_still_confirms_a_choice(seed):
    engines = SimulatedEngines(Device(), noise=0.2, seed=seed)
    assert search(engines, Targets(300, 50), budget_s=225).choice


@pytest.mark.parametrize("stop_after", [2, 15, 35])
def test_an_interrupted_search_goes_on_to_the_same_choice(stop_after):
    device, targets = Device(fits_seqs=200), Targets(300, 50)
    whole, first, second = (SimulatedEngines(device) for _ in range(3))
    expected = search(whole, targets).choice
    results = {}

    def save():
        if len(results["runs"]) == stop_after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        search(first, targets, results=results, save=save)
    assert search(second, targets, results=json.loads(json.dumps(results))).choice == expected
    assert first.draws + second.draws == whole.draws
    assert len(first.starts) + len(second.starts) <= len(whole.starts) + 1


def test_a_compiled_model_keeps_its_settings(tmp_path):
    compiled = {"batch_size": 4, "max_seq_len": 4096, "prefill_chunk_size": 128}
    (tmp_path / "rbln_config.json").write_text(json.dumps(compiled))
    space = space_of(Config({"model": str(tmp_path)}), None, None)
    engines = SimulatedEngines(Device())
    choice = search(engines, Targets(500, 50), space).choice
    assert engines.starts == [choice.setting]
    assert choice.setting.max_num_seqs == 4
    assert choice.clients > 4
