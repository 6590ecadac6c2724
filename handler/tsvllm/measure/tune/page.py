"""What `tune` shows of its results: the choice, and why."""

from tsvllm.measure.bench.page import BUSY_CLIENT
from tsvllm.measure.load.stats import Figures, grouped, middle
from tsvllm.measure.load.workload import counted
from tsvllm.measure.report.page import Chart, Page, Table, cell, curve, new_page
from tsvllm.measure.report.results import Results
from tsvllm.measure.tune.search import CONFIRM, OVERLOAD, SEARCH

_NAMES = {"ttft_p95_ms": "TTFT p95", "tpot_p95_ms": "TPOT p95"}
_PHASES = {SEARCH: "", CONFIRM: " (fresh runs)", OVERLOAD: " (overload)"}
_FIGURES = ("tokens_per_s", *_NAMES)
_HEADER = ["setting", "clients", "tokens/s", *_NAMES.values()]


def tune_page(results: Results) -> Page:
    verdict = results.get("verdict") or {}
    runs, choice = results["runs"], verdict.get("choice")
    page = new_page("tsvllm tune", results)
    page.findings = _findings(results) if verdict else []
    page.warnings = [
        f"{x['setting']} did not start: {x['error']}" for x in results["starts"] if "error" in x
    ]
    if not results["complete"]:
        cause = "the budget ran out" if verdict.get("out_of_time") else "the search is not finished"
        page.warnings.append(f"{cause}; run the same command again to go on from here")
    if any(run["client_cpu"] > BUSY_CLIENT for run in runs):
        page.warnings.append("the client used most of a core in some runs, so it may be the limit")
    for key, name in _NAMES.items():
        series = {
            setting + _PHASES[phase]: curve(group, "clients", key, "tokens_per_s")
            for (setting, phase), group in grouped(runs, "setting", "phase").items()
        }
        mark = (choice[key], choice["tokens_per_s"]) if choice and choice[key] else None
        title = f"Throughput against {name}"
        page.blocks.append(
            Chart(title, f"{name}, ms", "output tokens/s", series, results["targets"][key], mark)
        )
    page.blocks += [_best_by_setting(verdict), _all_levels(runs)]
    return page


def _standing(entry: Figures, verdict: Figures) -> str:
    winner = verdict["winner"]
    if not entry["met"]:
        return "misses the targets"
    if entry["setting"] == winner["setting"]:
        return "best"
    ratio = entry["tokens_per_s"] / winner["tokens_per_s"]
    return "tie" if ratio * (1 + verdict["tie"]) >= 1 else f"{1 - ratio:.0%} slower"


def _best_by_setting(verdict: Figures) -> Table:
    rows = [
        [x["setting"], x["clients"], *(x[key] for key in _FIGURES), _standing(x, verdict)]
        for x in verdict.get("best_by_setting", [])
    ]
    return Table("Each engine at its best client count (times in ms)", [*_HEADER, "standing"], rows)


def _all_levels(runs: list[Figures]) -> Table:
    rows = []
    for (phase, setting), same in grouped(runs, "phase", "setting").items():
        for (clients,), group in sorted(grouped(same, "clients").items()):
            figures = [middle(group, key) for key in (*_FIGURES, "queue_mean_ms")]
            rows.append(
                [phase, setting, clients, *figures, len(group), sum(x["failed"] for x in group)]
            )
    header = ["phase", *_HEADER, "mean queue", "runs", "failed"]
    return Table("Everything tried (medians; times in ms)", header, rows, in_terminal=False)


def _clients(entry: Figures) -> str:
    return counted(entry["clients"], "client")


def _obstacle(entry: Figures, targets: Figures) -> str:
    if entry["binding"] == "failed":
        return f"requests failed ({entry['worst']})"
    target = targets[entry["binding"]]
    reached = f"{_NAMES[entry['binding']]} reached {cell(entry['worst'])} ms"
    reached += " under overload" * entry["worst_is_overload"]
    if entry["worst"] <= target:
        return f"{reached}, within the noise of its target of {target:g} ms"
    return f"{reached}, {entry['worst'] / target - 1:.0%} over its target of {target:g} ms"


def _findings(results: Results) -> list[str]:
    verdict, targets = results["verdict"], results["targets"]
    choice, winner, nearest = verdict["choice"], verdict["winner"], verdict["nearest"]
    if not choice:
        if not nearest:
            return ["No setting was measured."]
        where = f"{nearest['setting']} with {_clients(nearest)}"
        if verdict["out_of_time"] and nearest["met"]:
            return [f"The best so far is {where}, but there was no time to confirm it."]
        scope = "No setting tried so far" if verdict["out_of_time"] else "No setting"
        return [
            f"{scope} meets both targets. The nearest is {where}: {_obstacle(nearest, targets)}."
        ]
    latencies = [
        f"{name} {cell(choice[key])} ms (target {targets[key]:g})" for key, name in _NAMES.items()
    ]
    found = [
        f"Chosen: {choice['setting']}, with limits.max_in_flight={results['max_in_flight']}.",
        f"{choice['runs']} runs on new prompts with {_clients(choice)} each met both targets: "
        f"{cell(choice['tokens_per_s'])} tokens/s, {', '.join(latencies)}.",
    ]
    overloaded = [f"{name} {cell(choice['overload'][key])} ms" for key, name in _NAMES.items()]
    found.append(f"Under overload, with the excess turned away: {', '.join(overloaded)}.")
    if results["compiled"]:
        found.append("The model was compiled for this setting, so no other was tried.")
    elif beyond := verdict["beyond_winner"]:
        found.append(f"Why no larger batch: with {_clients(beyond)}, {_obstacle(beyond, targets)}.")
    else:
        found.append(f"Why no larger batch: none that was tried beat {_clients(winner)}.")
    if beyond := verdict["beyond_choice"]:
        found.append(
            f"Why no more in flight: with {_clients(beyond)}, {_obstacle(beyond, targets)}."
        )
    if ties := [x["setting"] for x in verdict["best_by_setting"] if _standing(x, verdict) == "tie"]:
        found.append(f"A tie, within the noise of {verdict['tie']:.0%}: {'; '.join(ties)}.")
    found.append(f"Engine starts: {len(results['starts'])}. Wrote {results['output']}.")
    return found
