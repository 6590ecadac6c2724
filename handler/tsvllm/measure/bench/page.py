"""What `bench` shows of its results."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from statistics import median

from tsvllm.measure.bench.ratios import COMPARED, ratios_to_best
from tsvllm.measure.load.stats import PERCENTILES, Figures, grouped, middle, total
from tsvllm.measure.load.workload import AGENT, TASKS
from tsvllm.measure.report.page import (
    Chart,
    Page,
    Runs,
    Table,
    cell,
    curves,
    name_of,
    new_page,
    summary,
)
from tsvllm.measure.report.results import Results

BUSY_CLIENT = 0.7  # of one core; above this, replies wait for the client to read them
_NEARLY_ALL = 0.9
_ROW = ("load", "server")


def bench_page(results: Results) -> Page:
    runs, servers = (list(map(_with_setting, results[key])) for key in ("runs", "servers"))
    page = new_page("tsvllm bench", results)
    page.findings.append(_verdict(results["ratios"], runs))
    page.warnings += [f"{x['server']} failed: {x['error']}" for x in servers if "error" in x]
    for (load, server), group in grouped(runs, *_ROW).items():
        page.warnings += [f"{server} ({load}): {warning}" for warning in _warnings(group)]
    note = ", median of the rounds" if any(run["round"] > 1 for run in runs) else ""
    page.blocks = [_ratios(results["ratios"]), *_tables(runs, note), *_charts(runs)]
    started = [server for server in servers if "startup_s" in server]
    is_together = "kv_cache_memory_bytes" in (results["engine_options"] or {})
    has_peers = len(started) > len(grouped(started, "setting"))
    title = "Start-up (all at once)" if is_together and has_peers else "Start-up"
    rows = [[x["server"], x["startup_s"], x["memory_share"]] for x in started]
    page.blocks.append(Table(title, ["server", "seconds", "gpu_memory_utilization"], rows, 1))
    return page


def _with_setting(entry: Figures) -> Figures:
    return entry | {"server": f"{entry['server']} {entry['setting']}".strip()}


def _verdict(all_ratios: Runs, runs: Runs) -> str:
    def span(entries: Runs) -> str:
        found = sorted(median(x.get("turns_per_s") or x["tokens_per_s"]) for x in entries)
        return " to ".join(dict.fromkeys(f"{ratio:.2f}" for ratio in (found[0], found[-1])))

    # A server that ended no turn of a trace in the time given has no ratio.
    ratios = [entry for entry in all_ratios if entry["tokens_per_s"]]
    if best := ratios_to_best(ratios):
        peers = ", ".join(dict.fromkeys(entry["peers"]["tokens_per_s"] for entry in best))
        said = f"Our throughput was {span(best)} times that of the best peer on each load ({peers})"
        if peers != "vllm" and (default := [x for x in ratios if x["peer"] == "vllm"]):
            said += f", and {span(default)} times that of vllm"
        return f"{said}."
    groups = grouped(runs, *_ROW).values()
    fastest = max(groups, key=lambda group: middle(group, "tokens_per_s") or 0, default=[])
    if not (speed := middle(fastest, "tokens_per_s")):
        return "No request was answered."
    return (
        f"The most was {cell(speed)} tokens a second, from {fastest[0]['server']} at "
        f"{fastest[0]['load']}, where 95% of first tokens came within "
        f"{cell(middle(fastest, 'ttft_p95_ms'))} ms."
    )


def _ratios(ratios: Runs) -> Table:
    keys = [key for key in COMPARED if any(entry.get(key) for entry in ratios)]

    def spread(values: Sequence[float], peer: str) -> str | None:
        extremes = f" ({min(values):.2f}-{max(values):.2f})" if len(values) > 1 else ""
        return f"{median(values):.2f}{extremes} {peer}".strip() if values else None

    rows = []
    for group in grouped(ratios, "setting", "load").values():
        has_several = sum(entry["peer"] != "engine" for entry in group) > 1
        for entry in [*(ratios_to_best(group) if has_several else ()), *group]:
            peer = f"{entry.get('peer', 'the best')} {entry['setting']}".strip()
            cells = [spread(entry.get(x, ()), entry.get("peers", {}).get(x, "")) for x in keys]
            rows.append([entry["load"], peer, *cells])
    title = "Ours divided by the peer's: median of the rounds (lowest-highest)"
    return Table(title, ["load", "peer", *map(name_of, keys)], rows, 2)


def _tables(runs: Runs, note: str) -> Iterator[Table]:
    speeds = ["requests_per_s", "tokens_per_s", "ttft_p95_ms", "tpot_p95_ms", "queue_mean_ms"]
    speeds += ["tokens_per_step"] * any(run.get("tokens_per_step", 1) > 1 for run in runs)
    counts = {key: partial(total, key=key) for key in ("completed", "failed")}
    busy = {"client CPU %": lambda group: round(100 * (middle(group, "client_cpu") or 0)) or None}
    yield summary(f"Throughput (times in ms{note})", runs, _ROW, speeds, counts | busy)
    turns = ("turns_per_s", "cached_percent", "ttft_p50_ms", "ttft_p95_ms", "still_waiting")
    of_traces = [run for run in runs if run["endpoint"] == TASKS]
    yield summary(f"Agents' turns (times in ms{note})", of_traces, _ROW, turns)
    latencies = {x.upper(): partial(_percentiles, name=x) for x in ("ttft", "tpot", "itl", "e2el")}
    yield summary(f"Latency in ms (p50 / p95 / p99{note})", runs, _ROW, (), latencies)
    costs = {"CPU a token": "cpu_us_per_token", "memory": "memory_mb"}
    columns = {name: partial(_by_process, key=key) for name, key in costs.items()}
    local = [run for run in runs if "memory_mb" in run]
    title = f"CPU in microseconds, the front end's for each request, and memory in MB (PSS{note})"
    yield summary(title, local, _ROW, ["front_end_us_per_request"], columns)


def _percentiles(runs: Runs, name: str) -> str:
    return " / ".join(cell(middle(runs, f"{name}_p{percent}_ms")) for percent in PERCENTILES)


def _by_process(runs: Runs, key: str) -> str:
    parts = {part: middle((run[key] for run in runs), part) or 0.0 for part in runs[-1][key]}
    listed = ", ".join(f"{part} {cell(value)}" for part, value in parts.items() if value >= 0.5)
    return f"{cell(sum(parts.values()))} ({listed})"


def _charts(runs: Runs) -> Iterator[Chart]:
    for (shape,), group in grouped(runs, "shape").items():
        level = "rate" if group[0]["rate"] else "clients"
        if len(grouped(group, level)) > 1:
            for y in ("tokens_per_s", "queue_mean_ms"):
                yield curves(shape, group, "server", level, level, y)
        for x in ("ttft_p95_ms", "tpot_p95_ms"):
            yield curves(shape, group, "server", level, x, "tokens_per_s")


def _warnings(runs: Runs) -> Iterator[str]:
    errors: Counter[str] = sum((Counter(run["errors"]) for run in runs), Counter())
    yield from (f"{count} failed with: {error}" for error, count in errors.most_common(3))
    if (busy := max(run["client_cpu"] or 0 for run in runs)) > BUSY_CLIENT:
        yield f"the client used {busy:.0%} of a core, so it may be the limit"
    if preemptions := total(runs, "preemptions"):
        yield f"the KV cache was full: {preemptions} preemptions"
    endpoint = runs[0]["endpoint"]
    if endpoint == AGENT and any(run["cached_tokens"] < _random_tokens(run) for run in runs):
        yield "the conversations were not reported cached; is the KV cache too small?"
    if endpoint not in (AGENT, TASKS) and any(
        0 < run["cached_tokens"] > run["input_tokens"] - _random_tokens(run) for run in runs
    ):
        yield "the server ignores cache_salt and had cached these prompts; use another --seed"


def _random_tokens(run: Figures) -> float:
    """A lower bound on the prompt tokens that `bench` generated at random.

    The other tokens, such as a chat template's, are always cached.
    """
    return _NEARLY_ALL * (run["input_len"] or 0) * run["completed"]
