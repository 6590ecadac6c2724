"""Writes and reads the tables of `tables.sql`. Each function is one transaction's work."""

from collections.abc import Iterator, Mapping, Sequence
from sqlite3 import Connection
from typing import Any, get_args

from tsvllm.controller.usage.periods import DAY_S, Span, end_of, start_of

COUNTS = ("prompt", "cached", "output", "requests")  # in the order of a worker's usage message
KEPT_S: dict[Span, int] = {"hour": 35 * DAY_S, "day": 400 * DAY_S, "month": 400 * DAY_S}

Group = tuple[int, str, str, str]  # an hour, a key, a model and a team
Hourly = dict[Group, list[int]]  # the COUNTS of each

_ADD = """
    INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (span, start, key, model, team) DO
    UPDATE SET prompt = prompt + excluded.prompt, cached = cached + excluded.cached,
               output = output + excluded.output, requests = requests + excluded.requests
"""
_NO_END = 2**62


def add(connection: Connection, hourly: Hourly, rate_resets_at: Mapping[str, float]) -> None:
    rows = (
        (span, start_of(span, hour), *names, *counts)
        for (hour, *names), counts in hourly.items()
        for span in get_args(Span)
    )
    connection.executemany(_ADD, rows)
    connection.executemany("REPLACE INTO debts VALUES (?, ?)", rate_resets_at.items())


def forget_old(connection: Connection, now: float) -> None:
    for span in get_args(Span):
        oldest = oldest_kept(span, now)
        connection.execute("DELETE FROM usage WHERE span = ? AND start < ?", (span, oldest))
    connection.execute("DELETE FROM requests WHERE time < ?", (oldest_kept("hour", now),))
    connection.execute("DELETE FROM debts WHERE paid_at < ?", (now,))


def oldest_kept(span: Span, now: float) -> int:
    return start_of("day", now - KEPT_S[span])


def debts(connection: Connection) -> dict[str, float]:
    return dict(connection.execute("SELECT key, paid_at FROM debts").fetchall())


def tokens_by_key(connection: Connection, span: Span, start: int) -> dict[str, int]:
    query = "SELECT key, sum(prompt + output) FROM usage WHERE span = ? AND start = ? GROUP BY key"
    return dict(connection.execute(query, (span, start)).fetchall())


def sums(
    connection: Connection, since: int, longest: Span, columns: Sequence[str], key: str | None
) -> Iterator[tuple[Any, ...]]:
    """Yields the `columns` and the sums of the COUNTS. A group may have a row for each span."""
    query = f"""
        SELECT {", ".join([*columns, *(f"sum({count})" for count in COUNTS)])} FROM usage
        WHERE span = :span AND start >= :start AND start < :end AND (:key IS NULL OR key = :key)
        GROUP BY {", ".join(columns)}
    """
    for span, start, end in _fewest_spans(since, longest):
        values = {"span": span, "start": start, "end": end, "key": key}
        yield from map(tuple, connection.execute(query, values))


def _fewest_spans(since: int, longest: Span) -> Iterator[tuple[Span, int, int]]:
    """Covers a period with the fewest rows: hours up to a midnight, then days, then months."""
    spans = get_args(Span)
    for index, span in enumerate(spans[: spans.index(longest)]):
        end = end_of(spans[index + 1], since - 1)
        yield span, since, end
        since = end
    yield longest, since, _NO_END
