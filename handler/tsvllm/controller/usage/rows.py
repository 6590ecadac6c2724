"""Writes and reads the table of requests. Each public function is one transaction's work."""

from collections.abc import Sequence
from sqlite3 import Connection
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple, replace

from tsvllm.protocol import CLIENT_LEFT, Row

FORMAT_VERSION = 1
# A key has this many rows for failures, and as many again for its other requests.
KEPT = 1000

_COLUMNS = Row.__struct_fields__
_SHOWN = [name for name in _COLUMNS if name not in ("job", "is_final")]
_EARLIER = f"SELECT {', '.join(_COLUMNS)} FROM requests WHERE job = ?"
_ADD = f"REPLACE INTO requests ({', '.join(_COLUMNS)}) VALUES ({', '.join('?' * len(_COLUMNS))})"
_TRIM = f"""
    DELETE FROM requests WHERE rowid IN (
        SELECT rowid FROM requests WHERE key = ? AND (status >= 400) = ?
        ORDER BY rowid DESC LIMIT -1 OFFSET {KEPT})
"""


class Search(Struct):
    failed: bool = False
    key: str | None = None
    id: str | None = None
    limit: int = KEPT  # 0 is no limit


def add(connection: Connection, rows: Sequence[Row]) -> None:
    groups = set()
    for row in rows:
        earlier = connection.execute(_EARLIER, (row.job,)).fetchone()
        whole = _join(Row(*earlier), row) if earlier else row
        connection.execute(_ADD, astuple(whole))
        groups.add((whole.key, whole.status >= 400))
    connection.executemany(_TRIM, groups)


def _join(earlier: Row, later: Row) -> Row:
    """Makes one row of two reports on a request, in whichever order they have come.

    The plugin knows what the client got, and a worker knows the tokens and the times. Of two
    workers, the one that answered counts, and not the one that failed before it.
    """
    other, best = sorted((earlier, later), key=lambda row: (row.is_final, row.status < 400))
    if best.status == CLIENT_LEFT and other.status < 400:
        return other  # some clients hang up at the last event, just ahead of the stream's end
    if best.is_final:
        return replace(other, status=best.status, error=best.error, is_final=True)
    return best


def find(connection: Connection, search: Search) -> dict[str, Any]:
    """The newest rows that match, as the JSON of `tsvllm requests`."""
    query = f"""
        SELECT {", ".join(_SHOWN)} FROM requests
        WHERE (?1 = 0 OR status >= 400) AND (?2 IS NULL OR key = ?2) AND (?3 IS NULL OR id = ?3)
        ORDER BY time DESC LIMIT coalesce(nullif(?4, 0), -1)
    """
    rows = connection.execute(query, astuple(search))
    return {"format_version": FORMAT_VERSION, "rows": list(map(dict, rows))}
