"""A report's findings, tables and charts. The terminal shows the first two, and HTML all."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tsvllm.measure.load.stats import Figures, grouped, middle
from tsvllm.measure.load.workload import counted

Runs = Sequence[Figures]
Point = tuple[float, float, str]  # x, y, and the words beside it
_TERMS = (
    "TTFT is the time to the first token of a reply, and TPOT is the time for each output token "
    "after it. ITL is the gap between two events of a stream, and E2EL is the time for a whole "
    "reply. p95 is the value that 95% of them stayed within, and p50 is the median."
)
_NAMES = {"rate": "requests offered a second", "queue_mean_ms": "mean queue"}
_NAMES |= {"cached_percent": "cached %", "front_end_us_per_request": "front-end CPU"}


@dataclass
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    labels: int  # this many columns at the left say what a row is about, and the rest are figures
    in_terminal: bool = True

    def cells(self) -> list[list[str]]:
        return [[cell(value) for value in row] for row in (self.header, *self.rows)]


@dataclass
class Chart:
    title: str
    x_label: str
    y_label: str
    series: Mapping[str, Sequence[Point]]
    x_target: float | None = None
    choice: tuple[float, float] | None = None


@dataclass
class Page:
    title: str
    about: str
    findings: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    blocks: list[Table | Chart] = field(default_factory=list)
    terms: str = _TERMS


def new_page(command: str, results: Mapping[str, Any]) -> Page:
    model = (results["engine_options"] or {}).get("model") or results.get("model")
    machine = results["machine"]
    parts = [results.get("shape"), *machine["gpus"]]
    parts += [f"{machine['cores']} cores of {machine['cpu']}", f"tsvllm {machine['tsvllm']}"]
    parts += [machine["vllm"] and f"vLLM {machine['vllm']}", results["date"]]
    page = Page(f"{command}: {model}" if model else command, "; ".join(filter(None, parts)))
    if not results["complete"]:
        page.warnings.append("the run is not finished; this is what it had measured")
    return page


def name_of(key: str) -> str:
    """How a report names a figure, such as "TTFT p95" for `ttft_p95_ms`."""
    name = _NAMES.get(key, key.removesuffix("_ms").replace("_per_", "/").replace("_", " "))
    return name.replace("ttft", "TTFT").replace("tpot", "TPOT")


def cell(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        size = abs(value)
        return f"{value:,.{0 if size >= 100 or not size else 1 if size >= 10 else 2}f}"
    return f"{value:,}" if type(value) is int else str(value)


def summary(
    title: str,
    runs: Runs,
    by: Sequence[str],
    medians: Sequence[str],
    more: Mapping[str, Callable[[Runs], Any]] = {},
) -> Table:
    """A row for each group of runs that agree in `by`, with `medians` and then `more` columns."""
    rows = [
        [*labels, *(middle(group, key) for key in medians), *(of(group) for of in more.values())]
        for labels, group in grouped(runs, *by).items()
    ]
    return Table(title, [*map(name_of, [*by, *medians]), *more], rows, len(by))


def curves(about: str, runs: Runs, line: str, level: str, x: str, y: str) -> Chart:
    """A curve for each value of `line`, with a point for each `level`: the medians of its runs."""
    series: dict[str, list[Point]] = {name: [] for (name,) in grouped(runs, line)}
    for (name, value), group in sorted(grouped(runs, line, level).items()):
        across, up = middle(group, x), middle(group, y)
        if across is not None and up is not None:
            label = {"clients": counted(value, "client"), "rate": f"{value:g}/s"}.get(level, "")
            # Only the first point has the unit, so that close points stay legible.
            series[name].append((across, up, f"{value:g}" if series[name] and label else label))
    x_label, y_label = (name_of(key) + ", ms" * key.endswith("_ms") for key in (x, y))
    return Chart(f"{about}: {name_of(y)} against {name_of(x)}", x_label, y_label, series)


def setting_label(setting: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in setting.items())


def run_line(run: Figures) -> str:
    """A run's main figures, to be printed as soon as it ends."""
    keys = ["tokens_per_s", "ttft_p95_ms", "tpot_p95_ms"]
    if "turns_per_s" in run:
        keys = ["turns_per_s", "cached_percent", "ttft_p50_ms", "ttft_p95_ms", "still_waiting"]
    keys += ["tokens_per_step"] * (run.get("tokens_per_step", 1) > 1)
    parts = [f"{name_of(key)} {cell(run[key])}" + " ms" * key.endswith("_ms") for key in keys]
    return ", ".join(parts + [f"{run['failed']} FAILED"] * bool(run["failed"]))
