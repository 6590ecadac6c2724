"""A report before it has a form: the terminal shows its text and tables, and HTML all of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Point = tuple[float, float, str]  # x, y, and what it stands for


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
    choice: Point | None = None


@dataclass
class Page:
    title: str
    about: str
    findings: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    blocks: list[Table | Chart] = field(default_factory=list)


def cell(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        size = abs(value)
        return f"{value:,.{0 if size >= 100 or not size else 1 if size >= 10 else 2}f}"
    return f"{value:,}" if type(value) is int else str(value)


def about(results: Mapping[str, Any]) -> str:
    machine = results["machine"]
    parts = [(results["engine_options"] or {}).get("model"), *machine["gpus"]]
    parts += [f"{machine['cores']} cores of {machine['cpu']}", f"tsvllm {machine['tsvllm']}"]
    parts += [machine["vllm"] and f"vLLM {machine['vllm']}", results["date"]]
    return "; ".join(filter(None, parts))


def render_text(page: Page) -> str:
    parts = [_table(x) for x in page.blocks if isinstance(x, Table) and x.rows and x.in_terminal]
    notes = page.findings + [f"Warning: {warning}" for warning in page.warnings]
    return "\n\n".join(filter(None, [*parts, "\n".join(notes)]))


def _table(table: Table) -> str:
    rows = [list(table.header), *table.cells()]
    for column in range(len(table.header)):
        width = max(len(row[column]) for row in rows)
        pad = str.ljust if table.is_text(column) else str.rjust
        for row in rows:
            row[column] = pad(row[column], width)
    return "\n".join([table.title, *("  ".join(row).rstrip() for row in rows)])
