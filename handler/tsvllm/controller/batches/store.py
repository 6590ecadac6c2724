"""Keeps the records in the database, and the files' bytes in a folder, each under its id."""

import asyncio
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from sqlite3 import Connection
from typing import Any, TypeVar

import msgspec

from tsvllm.controller.batches.records import ENDED, KEPT_S, MESSAGES, Batch, File, new_id, now
from tsvllm.controller.database import Database
from tsvllm.errors import RequestError

Record = TypeVar("Record", File, Batch)
_BLOCK_BYTES = 4096  # the least that a file takes, so that empty ones count too
_TABLES = {File: "files", Batch: "batches"}
_STATUS, _ENDPOINT, _EXPIRES_AT, _PURPOSE = (
    f"json_extract(record, '$.{name}')" for name in ("status", "endpoint", "expires_at", "purpose")
)
_UNFINISHED = f"{_STATUS} NOT IN {ENDED}"


class Store:
    def __init__(self, database: Database, folder: Path, quota_bytes: int) -> None:
        self._database = database
        self._folder = folder
        self.quota_bytes = quota_bytes
        self._being_written: set[str] = set()

    def path(self, file_id: str) -> Path:
        return self._folder / file_id

    @contextmanager
    def new_file(self) -> Iterator[Path]:
        """A place for a file's bytes. Unless a record names it by the end, `tidy` deletes it."""
        path = self.path(new_id("file-"))
        self._being_written.add(path.name)
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            yield path
        except BaseException as error:
            with suppress(OSError):
                path.unlink()
            if isinstance(error, OSError):
                raise RequestError(f"The server cannot store it: {error.strerror}.", 507) from None
            raise
        finally:
            self._being_written.remove(path.name)

    async def check_room(self, more_bytes: int = 0) -> None:
        """Raises if the files, with those that are still arriving, would pass the quota."""
        if await asyncio.to_thread(self._used_bytes) + more_bytes > self.quota_bytes:
            quota = f"The server's files would pass its quota of {self.quota_bytes / 1e9:g} GB"
            raise RequestError(f"{quota} (--batch-quota-gb). Delete files that you have read.", 413)

    def _used_bytes(self) -> int:
        used = 0
        for name in self._names():
            with suppress(FileNotFoundError):
                used += max(self.path(name).stat().st_size, _BLOCK_BYTES)
        return used

    def _names(self) -> list[str]:
        return [path.name for path in self._folder.glob("file-*")]

    async def save(self, *records: File | Batch) -> None:
        """All of them or none, as they are at the moment of the call."""
        rows = [(_TABLES[type(r)], r.id, r.key, msgspec.json.encode(r).decode()) for r in records]

        def write(connection: Connection) -> None:
            for table, *row in rows:
                connection.execute(f"REPLACE INTO {table} VALUES (?, ?, ?)", row)

        await self._database.run(write)

    async def delete(self, record: File | Batch) -> None:
        """The bytes go first, since the database cannot change while the disk is full."""
        if isinstance(record, File):
            names = {record.id} - {batch.input_file_id for batch in await self.unfinished()}
        else:
            names = {record.output_file_id, record.error_file_id}
        await self._unlink(names)
        statement = f"DELETE FROM {_TABLES[type(record)]} WHERE id = ?"
        await self._database.run(lambda opened: opened.execute(statement, [record.id]).close())

    async def _unlink(self, names: set[str]) -> None:
        for name in names:
            await asyncio.to_thread(self.path(name).unlink, missing_ok=True)

    async def get(self, kind: type[Record], id: str, key: str | None) -> Record:
        """Another key's record is answered as one that does not exist. None is any key."""
        if found := await self._select(kind, "id = ? AND key = coalesce(?, key)", [id, key]):
            return found[0]
        raise RequestError(f"There is no {kind.__name__.lower()} with the id {id!r}.", 404)

    async def files(
        self, key: str, purpose: str | None, after: str | None, oldest_first: bool, limit: int
    ) -> list[File]:
        where = f"key = ? AND {_PURPOSE} = coalesce(?, {_PURPOSE})"
        return await self._page(File, where, [key, purpose], after, oldest_first, limit)

    async def batches(
        self, key: str | None, of_messages: bool, after: str | None, oldest_first: bool, limit: int
    ) -> list[Batch]:
        where = f"({_ENDPOINT} = ?) = ?" + ("" if key is None else " AND key = ?")
        values = [MESSAGES, of_messages, *([] if key is None else [key])]
        return await self._page(Batch, where, values, after, oldest_first, limit)

    async def unfinished(self) -> list[Batch]:
        return await self._select(Batch, f"{_UNFINISHED} ORDER BY id", [])

    async def _page(
        self,
        kind: type[Record],
        where: str,
        values: list[Any],
        after: str | None,
        oldest_first: bool,
        limit: int,
    ) -> list[Record]:
        if after:
            where, values = f"{where} AND id {'>' if oldest_first else '<'} ?", [*values, after]
        order = f"ORDER BY id {'ASC' if oldest_first else 'DESC'} LIMIT ?"
        return await self._select(kind, f"{where} {order}", [*values, limit])

    async def _select(self, kind: type[Record], where: str, values: Sequence[Any]) -> list[Record]:
        if kind is File:
            where = f"coalesce({_EXPIRES_AT} > {now()}, 1) AND {where}"
        return await self._database.run(_select, kind, where, values)

    async def tidy(self) -> None:
        """Forgets what has expired, and deletes the bytes that no record needs."""
        # In this order, a file that is listed is either still being written or has its record.
        names = set(await asyncio.to_thread(self._names)) - self._being_written
        await self._unlink(names - await self._database.run(_needed_files))
        await self._database.run(_forget_expired)


def _select(
    connection: Connection, kind: type[Record], where: str, values: Sequence[Any] = ()
) -> list[Record]:
    rows = connection.execute(f"SELECT record FROM {_TABLES[kind]} WHERE {where}", values)
    return [msgspec.json.decode(record, type=kind) for [record] in rows]


def _needed_files(connection: Connection) -> set[str]:
    rows = connection.execute(f"SELECT id FROM files WHERE coalesce({_EXPIRES_AT} > ?, 1)", [now()])
    needed = {id for [id] in rows}
    # The results of Anthropic's batches are no files of the API's, and last as their batch does.
    for batch in _select(connection, Batch, f"{_UNFINISHED} OR {_ENDPOINT} = ?", [MESSAGES]):
        needed |= {batch.output_file_id, batch.error_file_id}
        needed |= set() if batch.has_ended else {batch.input_file_id}
    return needed


def _forget_expired(connection: Connection) -> None:
    connection.execute(f"DELETE FROM files WHERE {_EXPIRES_AT} <= ?", [now()])
    old = f"{_EXPIRES_AT} <= ? AND NOT {_UNFINISHED}"
    connection.execute(f"DELETE FROM batches WHERE {old}", [now() - KEPT_S])


def flush_to_disk(path: Path) -> int:
    """Returns the file's size."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        return os.fstat(file.fileno()).st_size
