"""A report before it has a form: the terminal shows its text and tables, and HTML all of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from textwrap import fill
from typing import Any

from tsvllm.measure.load.stats import Figures, grouped, middle
from tsvllm.measure.load.workload import counted

Point = tuple[float, float, str]  # x, y, and the words beside it
_TERMS = (
    "TTFT is the time to the first token of a reply, and TPOT is the time for each output token "
    "after it. ITL is the gap between two events of a stream, and E2EL is the time for a whole "
    "reply. p95 is the value that 95% of them stayed within, and p50 is the median."
)


@dataclass
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    in_terminal: bool = True

    def cells(self) -> list[list[str]]:
        return [[cell(value) for value in row] for row in self.rows]

    def is_text(self, column: int) -> bool:
        return any(isinstance(row[column], str) for row in self.rows)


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


def cell(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        size = abs(value)
        return f"{value:,.{0 if size >= 100 or not size else 1 if size >= 10 else 2}f}"
    return f"{value:,}" if type(value) is int else str(value)


def new_page(command: str, results: Mapping[str, Any]) -> Page:
    model = (results["engine_options"] or {}).get("model") or results.get("model")
    machine = results["machine"]
    parts = [results.get("shape"), *machine["gpus"]]
    parts += [f"{machine['cores']} cores of {machine['cpu']}", f"tsvllm {machine['tsvllm']}"]
    parts += [machine["vllm"] and f"vLLM {machine['vllm']}", results["date"]]
    return Page(f"{command}: {model}" if model else command, "; ".join(filter(None, parts)))


def curve(runs: Sequence[Figures], level: str, x: str, y: str) -> list[Point]:
    """A point for each value of `level`, rising: the medians of its runs."""
    points: list[Point] = []
    for (value,), group in sorted(grouped(runs, level).items()):
        across, up = middle(group, x), middle(group, y)
        if across is not None and up is not None:
            label = {"clients": counted(value, "client"), "rate": f"{value:g}/s"}.get(level, "")
            # Only the first has the unit, so that close points stay legible.
            points.append((across, up, f"{value:g}" if points and label else label))
    return points


def render_text(page: Page) -> str:
    parts = [_table(x) for x in page.blocks if isinstance(x, Table) and x.rows and x.in_terminal]
    notes = page.findings + [f"Warning: {warning}" for warning in page.warnings]
    return "\n\n".join(filter(None, [page.title, *parts, fill(page.terms, 100), "\n".join(notes)]))


def _table(table: Table) -> str:
    rows = [list(table.header), *table.cells()]
    for column in range(len(table.header)):
        width = max(len(row[column]) for row in rows)
        pad = str.ljust if table.is_text(column) else str.rjust
        for row in rows:
            row[column] = pad(row[column], width)
    return "\n".join([table.title, *("  ".join(row).rstrip() for row in rows)])
