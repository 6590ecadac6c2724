"""A report of usage, as `tsvllm usage` and the page ask for it."""

import csv
import io
from dataclasses import dataclass
from sqlite3 import Connection
from typing import Any

from tsvllm.controller.usage import store
from tsvllm.controller.usage.periods import Span, read_moment, start_of, write_moment
from tsvllm.errors import ConfigError

FORMAT_VERSION = 1
FIGURES = ("requests", "prompt", "cached", "output")
_GROUPS = ("day", "hour", "team", "key", "model")
# A spreadsheet takes a cell that starts with one of these for a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")

Report = dict[str, Any]


@dataclass(frozen=True)
class Question:
    since: int
    until: float  # when it was asked
    by: tuple[str, ...]
    key: str | None  # only this key's usage; None is everyone's


def read_question(since: str, by: str, now: float, key: str | None = None) -> Question:
    named = {word.strip().lower() for word in by.split(",")}
    if not named <= set(_GROUPS) or {"day", "hour"} <= named:
        problem = "--by takes key, model, team, day or hour, or several such as key,day"
        raise ConfigError(f"{problem}; it cannot take {by!r}")
    start = start_of("hour", read_moment("--since", since, now, direction=-1))
    if start < store.oldest_kept("hour", now):
        shortest: Span = "hour" if "hour" in named else "day"
        start = max(start_of("day", start), store.oldest_kept(shortest, now))
    return Question(start, now, tuple(group for group in _GROUPS if group in named), key)


def answer(connection: Connection, question: Question) -> Report:
    by = question.by
    period: Span | None = "hour" if "hour" in by else "day" if "day" in by else None
    columns = ["start", *by[1:]] if period else by
    rows: dict[tuple[str, ...], dict[str, Any]] = {}
    for found in store.sums(connection, question.since, period or "month", columns, question.key):
        group, counts = found[: len(by)], found[len(by) :]
        if period:
            start = write_moment(group[0])
            group = (start if period == "hour" else start.partition("T")[0], *group[1:])
        row = rows.setdefault(group, dict(zip(by, group, strict=True)) | dict.fromkeys(FIGURES, 0))
        for name, count in zip(store.COUNTS, counts, strict=True):
            row[name] += count
    return {
        "format_version": FORMAT_VERSION,
        "since": write_moment(question.since),
        "until": write_moment(question.until),
        "by": list(by),
        "rows": [rows[group] for group in sorted(rows)],
    }


def as_csv(report: Report) -> str:
    columns = [*report["by"], *FIGURES]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(columns)
    writer.writerows([_as_text(row[column]) for column in columns] for row in report["rows"])
    return text.getvalue()


def _as_text(cell: str | int) -> str | int:
    is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{cell}" if is_formula else cell
