"""Turns samples into figures, which mean what they do in `vllm bench serve`."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from statistics import fmean, median
from typing import Any

from tsvllm.measure.load.sample import Sample

Figures = dict[str, Any]
PERCENTILES = (50, 95, 99)
_MAX_ERROR_KINDS = 10


def percentile(ordered: Sequence[float], percent: float) -> float:
    """Interpolates between neighbours, as NumPy does."""
    index, share = divmod((len(ordered) - 1) * percent / 100, 1)
    low, high = ordered[int(index)], ordered[min(int(index) + 1, len(ordered) - 1)]
    return low + (high - low) * share


def milliseconds(name: str, seconds: Iterable[float]) -> Figures:
    """A figure is None where nothing was measured, since 0 would look fast."""
    ordered = sorted(seconds)
    figures = {f"{name}_mean_ms": fmean(ordered) * 1000 if ordered else None}
    for percent in PERCENTILES:
        figures[f"{name}_p{percent}_ms"] = percentile(ordered, percent) * 1000 if ordered else None
    return figures


def summarize(samples: Sequence[Sample], duration_s: float) -> Figures:
    """A failed request adds to the time and to `failed`, and to nothing else."""
    good = [sample for sample in samples if sample.error is None]
    errors = Counter(sample.error for sample in samples if sample.error is not None)
    output_tokens = sum(sample.output_tokens for sample in good)
    decoded = [sample for sample in good if sample.output_tokens > 1]
    return {
        "completed": len(good),
        "failed": len(samples) - len(good),
        "errors": dict(errors.most_common(_MAX_ERROR_KINDS)),
        "duration_s": duration_s,
        "input_tokens": sum(sample.input_tokens for sample in good),
        "cached_tokens": sum(sample.cached_tokens for sample in good),
        "output_tokens": output_tokens,
        "requests_per_s": len(good) / duration_s,
        "tokens_per_s": output_tokens / duration_s,
        **milliseconds("ttft", (s.arrivals[0] - s.start for s in good)),
        **milliseconds(
            "tpot", ((s.arrivals[-1] - s.arrivals[0]) / (s.output_tokens - 1) for s in decoded)
        ),
        **milliseconds("itl", (b - a for s in good for a, b in pairwise(s.arrivals))),
        **milliseconds("e2el", (s.arrivals[-1] - s.start for s in good)),
    }


def cached_percent(runs: Sequence[Figures]) -> int:
    return round(100 * total(runs, "cached_tokens") / max(1, total(runs, "input_tokens")))


def total(runs: Iterable[Figures], key: str) -> int:
    return sum(run.get(key, 0) for run in runs)


def middle(runs: Iterable[Figures], key: str) -> float | None:
    """The median over the runs that have this figure."""
    values = [run[key] for run in runs if run.get(key) is not None]
    return median(values) if values else None


def grouped(runs: Iterable[Figures], *keys: str) -> dict[tuple[Any, ...], list[Figures]]:
    groups: dict[tuple[Any, ...], list[Figures]] = {}
    for run in runs:
        groups.setdefault(tuple(run[key] for key in keys), []).append(run)
    return groups
