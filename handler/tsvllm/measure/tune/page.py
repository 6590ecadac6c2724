"""What `tune` stores and shows of a search's end: the choice, and why."""

from functools import partial
from typing import Any

from tsvllm.measure.bench.page import BUSY_CLIENT
from tsvllm.measure.load.stats import Figures, middle, total
from tsvllm.measure.load.workload import counted
from tsvllm.measure.report.page import Page, cell, curves, name_of, new_page, setting_label, summary
from tsvllm.measure.report.results import Results
from tsvllm.measure.tune.levels import Level
from tsvllm.measure.tune.search import CONFIRM, OVERLOAD, SEARCH, Search

_LATENCIES = ("ttft_p95_ms", "tpot_p95_ms")
_FIGURES = ("tokens_per_s", *_LATENCIES)
_PHASES = {SEARCH: "", CONFIRM: " (fresh runs)", OVERLOAD: " (overload)"}


def verdict(search: Search) -> Figures:
    choice, winner = search.choice, search.winner
    confirmed = list(search.levels[CONFIRM].values())
    nearest = min(confirmed, key=lambda x: x.worst_strain) if confirmed else winner
    return {
        "choice": _entry(choice),
        "beyond_choice": _entry(choice and search.limit(choice, CONFIRM)),
        "winner": _entry(winner),
        "beyond_winner": _entry(winner and search.limit(winner, SEARCH)),
        "nearest": None if choice else _entry(nearest),
        "best_by_setting": [_entry(search.best(setting)) for setting in search.settings()],
        "tie": search.tie,
        "out_of_time": search.out_of_time,
    }


def _entry(level: Level | None) -> Figures | None:
    if level is None:
        return None
    entry = {"setting": setting_label(level.setting.options()), "clients": level.clients}
    entry |= {key: middle(level.runs, key) for key in _FIGURES}
    worst = level.worst
    return entry | {
        "runs": len(level.runs),
        "met": level.strain <= 1,
        "overload": level.overload and {key: level.overload[key] for key in _LATENCIES},
        "worst_is_overload": worst is level.overload,
        "binding": level.binding,
        "worst": next(iter(worst["errors"])) if worst["failed"] else worst[level.binding],
    }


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
    lines = [run | {"line": run["setting"] + _PHASES[run["phase"]]} for run in runs]
    for key in _LATENCIES:
        chart = curves("Each setting", lines, "line", "clients", key, "tokens_per_s")
        chart.x_target = results["targets"][key]
        chart.choice = (choice[key], choice["tokens_per_s"]) if choice and choice[key] else None
        page.blocks.append(chart)
    title, bests = "Each engine at its best (times in ms)", verdict.get("best_by_setting", [])
    standing = {"standing": lambda group: _standing(group[0], verdict)}
    page.blocks.append(summary(title, bests, ("setting", "clients"), _FIGURES, standing))
    title, by = "Everything tried (medians; times in ms)", ("phase", "setting", "clients")
    counts: dict[str, Any] = {"runs": len, "failed": partial(total, key="failed")}
    tried = sorted(runs, key=lambda run: (run["phase"] != SEARCH, *(run[key] for key in by)))
    table = summary(title, tried, by, (*_FIGURES, "queue_mean_ms"), counts)
    table.in_terminal = False
    page.blocks.append(table)
    return page


def _standing(entry: Figures, verdict: Figures) -> str:
    winner = verdict["winner"]
    if not entry["met"]:
        return "misses the targets"
    if entry["setting"] == winner["setting"]:
        return "best"
    ratio = entry["tokens_per_s"] / winner["tokens_per_s"]
    return "tie" if ratio * (1 + verdict["tie"]) >= 1 else f"{1 - ratio:.0%} slower"


def _clients(entry: Figures) -> str:
    return counted(entry["clients"], "client")


def _obstacle(entry: Figures, targets: Figures) -> str:
    if entry["binding"] == "failed":
        return f"requests failed ({entry['worst']})"
    target = targets[entry["binding"]]
    reached = f"{name_of(entry['binding'])} reached {cell(entry['worst'])} ms"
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
    latencies = [f"{name_of(x)} {cell(choice[x])} ms (target {targets[x]:g})" for x in _LATENCIES]
    found = [
        f"Chosen: {choice['setting']}, with limits.max_in_flight={results['max_in_flight']}.",
        f"{choice['runs']} runs on new prompts with {_clients(choice)} each met both targets: "
        f"{cell(choice['tokens_per_s'])} tokens/s, {', '.join(latencies)}.",
    ]
    overloaded = [f"{name_of(key)} {cell(choice['overload'][key])} ms" for key in _LATENCIES]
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
