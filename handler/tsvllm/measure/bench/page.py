"""What `bench` shows of its results."""

from collections import Counter
from collections.abc import Sequence
from statistics import median
from typing import Any

from tsvllm.measure.bench.ratios import ratios_to_best
from tsvllm.measure.load.stats import PERCENTILES, Figures, cached_percent, grouped, middle
from tsvllm.measure.load.workload import AGENT, TASKS
from tsvllm.measure.report.page import Chart, Page, Table, cell, curve, new_page
from tsvllm.measure.report.results import Results

BUSY_CLIENT = 0.7  # of one core; above this, replies wait for the client to read them
_NEARLY_ALL = 0.9
_LATENCIES = {"ttft": "TTFT", "tpot": "TPOT", "itl": "ITL", "e2el": "E2EL"}
_RATIOS = {
    "tokens_per_s": "tokens/s",
    "requests_per_s": "requests/s",
    "ttft_p50_ms": "TTFT p50",
    "ttft_p95_ms": "TTFT p95",
    "tpot_p50_ms": "TPOT p50",
    "front_end_us_per_request": "front-end CPU",
}


def bench_page(results: Results) -> Page:
    runs = results["runs"]
    groups = {
        (load, _who(g[0])): g
        for (load, *_), g in grouped(runs, "load", "setting", "server").items()
    }
    note = ", median of the rounds" if any(run["round"] > 1 for run in runs) else ""
    page = new_page("tsvllm bench", results)
    page.findings, page.warnings = [_verdict(results, groups)], _warnings(results, groups)
    page.blocks += [
        _ratios(results),
        _throughput(groups, note),
        _tasks(groups, note),
        *_charts(runs),
    ]
    page.blocks += [_latency(groups, note), _cost(groups, note), _startup(results)]
    return page


def _who(entry: Figures) -> str:
    return f"{entry['server']} {entry['setting']}".strip()


Groups = dict[tuple[str, str], list[Figures]]


def _verdict(results: Results, groups: Groups) -> str:
    def span(entries: list[Figures]) -> str:
        found = sorted(
            median(entry.get("turns_per_s") or entry["tokens_per_s"]) for entry in entries
        )
        return " to ".join(dict.fromkeys(f"{ratio:.2f}" for ratio in (found[0], found[-1])))

    # A server that ended no turn of a trace in the time given has no ratio.
    ratios = [entry for entry in results["ratios"] if entry["tokens_per_s"]]
    if best := ratios_to_best(ratios):
        peers = dict.fromkeys(entry["peers"]["tokens_per_s"] for entry in best)
        default = [entry for entry in ratios if entry["peer"] == "vllm"]
        also = (
            f", and {span(default)} times that of vllm" if default and [*peers] != ["vllm"] else ""
        )
        return (
            f"Our throughput was {span(best)} times that of the best peer on each load "
            f"({', '.join(peers)}){also}."
        )
    speeds = {names: middle(runs, "tokens_per_s") or 0.0 for names, runs in groups.items()}
    if not any(speeds.values()):
        return "No request was answered."
    load, who = fastest = max(speeds, key=lambda names: speeds[names])
    return (
        f"The most was {cell(speeds[fastest])} tokens a second, from {who} at {load}, where 95% "
        f"of first tokens came within {cell(middle(groups[fastest], 'ttft_p95_ms'))} ms."
    )


def _throughput(groups: Groups, note: str) -> Table:
    keys = ("requests_per_s", "tokens_per_s", "ttft_p95_ms", "tpot_p95_ms", "queue_mean_ms")
    rows = []
    for names, runs in groups.items():
        counts = [sum(run[key] for run in runs) for key in ("completed", "failed")]
        busy = middle(runs, "client_cpu")
        rows.append(
            [*names, *counts, *(middle(runs, key) for key in keys), busy and round(busy * 100)]
        )
    header = ["load", "server", "done", "failed", "requests/s", "tokens/s", "TTFT p95", "TPOT p95"]
    return Table(f"Throughput (times in ms{note})", [*header, "mean queue", "client CPU %"], rows)


def _tasks(groups: Groups, note: str) -> Table:
    def row(runs: list[Figures]) -> list[float | None]:
        times = [middle(runs, key) for key in ("ttft_p50_ms", "ttft_p95_ms", "still_waiting")]
        return [middle(runs, "turns_per_s"), cached_percent(runs), *times]

    rows = [[*names, *row(runs)] for names, runs in groups.items() if runs[0]["endpoint"] == TASKS]
    header = ["load", "server", "turns/s", "cached %", "TTFT p50", "TTFT p95", "still waiting"]
    return Table(f"Agents' turns (times in ms{note})", header, rows)


def _latency(groups: Groups, note: str) -> Table:
    rows = [
        [
            *names,
            *(
                " / ".join(cell(middle(runs, f"{key}_p{p}_ms")) for p in PERCENTILES)
                for key in _LATENCIES
            ),
        ]
        for names, runs in groups.items()
    ]
    return Table(
        f"Latency in ms (p50 / p95 / p99{note})", ["load", "server", *_LATENCIES.values()], rows
    )


def _ratios(results: Results) -> Table:
    def spread(values: Sequence[float]) -> str | None:
        if len(values) < 2:
            return f"{values[0]:.2f}" if values else None
        return f"{median(values):.2f} ({min(values):.2f}-{max(values):.2f})"

    def row(entry: Figures, peer: str) -> list[str | None]:
        cells = {key: spread(entry.get(key, ())) for key in _RATIOS}
        peers = entry.get("peers", {})
        cells |= {key: f"{cells[key]} {peers[key]}" for key in _RATIOS if key in peers}
        return [entry["load"], f"{peer} {entry['setting']}".strip(), *cells.values()]

    rows = []
    for group in grouped(results["ratios"], "setting", "load").values():
        if sum(entry["peer"] != "engine" for entry in group) > 1:
            rows += [row(best, "the best") for best in ratios_to_best(group)]
        rows += [row(entry, entry["peer"]) for entry in group]
    title = "Ours divided by the peer's: median of the rounds (lowest-highest)"
    return Table(title, ["load", "peer", *_RATIOS.values()], rows)


def _cost(groups: Groups, note: str) -> Table:
    def by_part(runs: list[Figures], key: str) -> list[Any]:
        totals = [run[key] for run in runs if key in run]
        parts = {part: middle(totals, part) or 0.0 for part in totals[-1]}
        listed = ", ".join(f"{part} {cell(value)}" for part, value in parts.items() if value >= 0.5)
        return [float(sum(parts.values())), listed]

    rows = [
        [
            *names,
            middle(runs, "front_end_us_per_request"),
            *by_part(runs, "cpu_us_per_token"),
            *by_part(runs, "memory_mb"),
        ]
        for names, runs in groups.items()
        if any("memory_mb" in run for run in runs)
    ]
    header = [
        "load",
        "server",
        "front end, a request",
        "all, a token",
        "by process",
        "memory",
        "by process",
    ]
    return Table(f"CPU in microseconds, and memory in MB (PSS{note})", header, rows)


def _startup(results: Results) -> Table:
    rows = [
        [_who(x), x["startup_s"], x["memory_share"]] for x in results["servers"] if "startup_s" in x
    ]
    together = "kv_cache_memory_bytes" in (results["engine_options"] or {})
    title = "Start-up" + " (all at once)" * (
        together and len({x["server"] for x in results["servers"]}) > 1
    )
    return Table(title, ["server", "seconds", "gpu_memory_utilization"], rows)


def _charts(runs: Sequence[Figures]) -> list[Chart]:
    charts = []
    for (shape,), same_shape in grouped(runs, "shape").items():
        level, across = (
            ("rate", "requests offered a second")
            if same_shape[0]["rate"]
            else ("clients", "clients")
        )
        for x, x_label, y, y_label in (
            (level, across, "tokens_per_s", "output tokens/s"),
            (level, across, "queue_mean_ms", "mean queue time, ms"),
            ("ttft_p95_ms", "TTFT p95, ms", "tokens_per_s", "output tokens/s"),
            ("tpot_p95_ms", "TPOT p95, ms", "tokens_per_s", "output tokens/s"),
        ):
            if x == level and len(grouped(same_shape, level)) < 2:
                continue
            series = {
                _who(line[0]): curve(line, level, x, y)
                for line in grouped(same_shape, "server", "setting").values()
            }
            up, along = (label.partition(",")[0] for label in (y_label, x_label))
            title = f"{up[0].upper()}{up[1:]} against {along} ({shape})"
            charts.append(Chart(title, x_label, y_label, series))
    return charts


def _warnings(results: Results, groups: Groups) -> list[str]:
    found = [f"{_who(x)} failed: {x['error']}" for x in results["servers"] if "error" in x]
    if not results["complete"]:
        found.append("the run is not finished; this is what it had measured")
    for (load, who), runs in groups.items():
        errors: Counter[str] = sum((Counter(run["errors"]) for run in runs), Counter())
        notes = [f"{count} failed with: {error}" for error, count in errors.most_common(3)]
        if (busy := max(run["client_cpu"] or 0 for run in runs)) > BUSY_CLIENT:
            notes.append(f"the client used {busy:.0%} of a core, so it may be the limit")
        if preemptions := sum(run.get("preemptions", 0) for run in runs):
            notes.append(f"the KV cache was full: {preemptions} preemptions")
        if runs[0]["endpoint"] == AGENT:
            if any(
                run["cached_tokens"] < _NEARLY_ALL * run["input_len"] * run["completed"]
                for run in runs
            ):
                notes.append(
                    "the conversations were not reported cached; is the KV cache too small?"
                )
        elif runs[0]["endpoint"] != TASKS and any(map(_mostly_cached, runs)):
            notes.append("the server had seen these prompts and cached them; use another --seed")
        found += [f"{who} ({load}): {note}" for note in notes]
    return found


def _mostly_cached(run: Figures) -> bool:
    """A chat template's own tokens are cached in any run, so only the random ones count."""
    uncached = run["input_tokens"] - run["cached_tokens"]
    random_tokens = (run["input_len"] or 0) * run["completed"]
    return run["cached_tokens"] > 0 and uncached < _NEARLY_ALL * random_tokens
