"""What `bench --kv-cache` shows of its results."""

from typing import Any

from tsvllm.measure.load.stats import Figures, grouped, middle
from tsvllm.measure.report.page import Chart, Page, Table, cell, curve, new_page
from tsvllm.measure.report.results import Results
from tsvllm.measure.servers.launch import OURS

_GROWTH = {"prefill_ms": "Prefill time, ms", "decode_tokens_per_s": "Decode tokens/s"}
_SCENES = {"conversation": "A conversation", "document": "Questions over one document"}


def kv_cache_page(results: Results) -> Page:
    page = new_page("tsvllm bench --kv-cache", results)
    page.warnings += results["errors"]
    if not results["complete"]:
        page.warnings.append("the run is not finished; this is what it had measured")
    _add_growth(page, results["growth"])
    scenes = grouped(results["turns"], "scene")
    for (scene,), turns in scenes.items():
        series = {
            f"prefix cache {mode}": curve(group, "turn", "turn", "ttft_ms")
            for (mode,), group in grouped(turns, "prefix_cache").items()
        }
        page.blocks.append(Chart(_SCENES[scene], "turn", "TTFT, ms", series))
    for (scene,), turns in scenes.items():
        _add_scene(page, _SCENES[scene], turns)
    if scenes and not any(turn["cached_tokens"] for turn in results["turns"]):
        page.warnings.append("the server reported no cached tokens; is its prefix caching off?")
    return page


def _add_growth(page: Page, growth: list[Figures]) -> None:
    by_who = {who: group for (who,), group in grouped(growth, "who").items()}
    for key, label in _GROWTH.items():
        series = {who: curve(x, "prompt_tokens", "prompt_tokens", key) for who, x in by_who.items()}
        page.blocks.append(
            Chart(f"{label.partition(',')[0]} as the prompt grows", "prompt tokens", label, series)
        )
    rows: list[list[Any]] = [
        [tokens, who, *(middle(group, key) for key in _GROWTH)]
        for (tokens, who), group in grouped(growth, "prompt_tokens", "who").items()
    ]
    rows.sort(key=lambda row: row[0])
    header = ["prompt tokens", "", "prefill ms", "decode tokens/s"]
    page.blocks.append(Table("One client, nothing cached beforehand (medians)", header, rows))
    ours = {tokens: rate for tokens, who, _, rate in rows if who == OURS}
    for other in list(by_who)[1:]:
        gains = [
            f"{ours[tokens] / rate:.1f} at {tokens:,} tokens"
            for tokens, who, _, rate in rows
            if who == other and rate and ours[tokens]
        ]
        if gains:
            page.findings.append(f"Our decode speed over that of {other}: {', '.join(gains)}.")


def _add_scene(page: Page, title: str, turns: list[Figures]) -> None:
    rows = []
    groups = grouped(turns, "turn", "prefix_cache")
    for (turn, mode), on in groups.items():
        if mode == "on":
            tokens, cached = (middle(on, key) or 0 for key in ("input_tokens", "cached_tokens"))
            ttft = [middle(groups[turn, "off"], "ttft_ms") or 0.0, middle(on, "ttft_ms") or 0.0]
            rows.append([turn, round(tokens), *ttft, round(100 * cached / tokens)])
    header = ["turn", "prompt tokens", "TTFT ms, cache off", "TTFT ms, cache on", "cached %"]
    page.blocks.append(Table(f"{title} (medians)", header, rows))
    turn, tokens, off_ms, on_ms, share = rows[-1]
    page.findings.append(
        f"{title}, turn {turn}: {share}% of {tokens:,} tokens were cached, and TTFT was "
        f"{cell(on_ms)} ms against {cell(off_ms)} ms uncached ({on_ms / off_ms:.2f} of it)."
    )
