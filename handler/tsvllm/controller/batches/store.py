"""Keeps files and batches in one folder: a file's bytes as `ID`, and each record as `ID.json`.

The folder describes itself, so no fault or old backup of the database can lose a batch. Bytes are
deleted only when a record says that their time has come, never because a record is missing.
"""

import asyncio
import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from sqlite3 import Connection
from typing import Any, TypeVar

import msgspec

from tsvllm.controller.batches.records import KEPT_S, Batch, File, new_id, now
from tsvllm.controller.database import Database, DatabaseError
from tsvllm.errors import RequestError

log = logging.getLogger("tsvllm")

Record = TypeVar("Record", File, Batch)
DEFAULT_QUOTA_GB = 20.0
_BLOCK_BYTES = 4096  # the least that a file takes, so that empty ones count too
_PARTIAL = ".partial"  # ends the name of whatever is still being written


class Store:
    """All records are also in memory, so a check and the change that follows it cannot race."""

    def __init__(self, folder: Path, database: Database, quota_gb: float) -> None:
        try:
            database.run_blocking(_move_records, folder)
        except (DatabaseError, OSError) as error:
            log.error("any batches in the database are left there until the next start: %s", error)
        self.quota_bytes = int(quota_gb * 1e9)
        self._folder = folder
        self._records: dict[str, File | Batch] = {}
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="batch-records")
        self._checking_quota = asyncio.Lock()
        for path in folder.glob(f"*{_PARTIAL}"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        for path in folder.glob("*.json"):
            try:
                kind: Any = File if path.name.startswith("file-") else Batch
                self.add(msgspec.json.decode(path.read_bytes(), type=kind))
            except (OSError, ValueError, msgspec.DecodeError) as error:
                log.error("%s cannot be read, so it and its files are left alone: %s", path, error)

    def path(self, file_id: str) -> Path:
        return self._folder / file_id

    def all(self, kind: type[Record], key: str | None = None) -> list[Record]:
        """Those of one key, or with None of every key, oldest first."""
        found = (each for each in self._records.values() if _is_visible(each, key))
        return sorted((each for each in found if isinstance(each, kind)), key=lambda each: each.id)

    def get(self, kind: type[Record], id: str, key: str | None) -> Record:
        """Another key's record is answered as one that does not exist."""
        if isinstance(record := self._records.get(id), kind) and _is_visible(record, key):
            return record
        raise RequestError(f"There is no {kind.__name__.lower()} with the id {id!r}.", 404)

    def unfinished(self, key: str | None = None) -> list[Batch]:
        return [batch for batch in self.all(Batch, key) if not batch.has_ended]

    def add(self, record: File | Batch) -> None:
        """Adds a record in memory only. `save` writes it to the disk."""
        self._records[record.id] = record

    async def save(self, *records: File | Batch) -> None:
        """Writes them as they are now. One thread writes, so a later save is never overtaken."""
        for id, text in [(record.id, msgspec.json.encode(record)) for record in records]:
            await asyncio.wrap_future(self._writer.submit(_write_record, self._folder, id, text))
        for record in records:
            self.add(record)

    async def delete(self, record: File | Batch) -> None:
        """It writes nothing, so it also works on a full disk."""
        self._records.pop(record.id, None)
        names = {record.id}
        if isinstance(record, Batch):
            names = {record.output_file_id, record.error_file_id}
        await self._unlink([*self._unused(names), f"{record.id}.json"])

    async def tidy(self) -> None:
        """Deletes what has expired, and the input that was kept only for a batch that has ended."""
        ended = [batch for batch in self.all(Batch) if batch.has_ended]
        inputs = self._unused(batch.input_file_id for batch in ended)
        await self._unlink(id for id in inputs if not self.path(f"{id}.json").exists())
        old = [b for b in ended if max(b.expires_at, *b.reached.values()) + KEPT_S <= now()]
        for record in [*old, *(each for each in self._records.values() if _has_expired(each))]:
            await self.delete(record)

    def _unused(self, file_ids: Iterable[str]) -> set[str]:
        running = {batch.input_file_id for batch in self.unfinished()}
        return set(file_ids) - running - self._records.keys()

    async def _unlink(self, names: Iterable[str]) -> None:
        def unlink() -> None:
            for name in names:
                self.path(name).unlink(missing_ok=True)

        await asyncio.to_thread(unlink)

    @contextmanager
    def upload(self) -> Iterator[Path]:
        """Yields a folder to write into. It is deleted at the end, but for what `keep` took."""
        folder = self.path(new_id("file-") + _PARTIAL)
        with refusing_if_disk_fails():
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.mkdir()
            try:
                yield folder
            except BaseException:
                folder.with_suffix("").unlink(missing_ok=True)
                raise
            finally:
                shutil.rmtree(folder, ignore_errors=True)

    async def check_quota(self, more_bytes: int = 0, upload: Path | None = None) -> None:
        """Raises if all files, with those that are still arriving, would pass the quota.

        A refused `upload` is deleted before the next check, so that it does not count there.
        """
        async with self._checking_quota:
            if await asyncio.to_thread(self._used_bytes) + more_bytes > self.quota_bytes:
                if upload:
                    shutil.rmtree(upload)
                quota = f"The server's files would pass its quota of {self.quota_bytes / 1e9:g} GB"
                advice = "Delete files that you have read."
                raise RequestError(f"{quota} (--batch-quota-gb). {advice}", 413)

    def _used_bytes(self) -> int:
        """An upload may get its lasting name during the count, so it is sought under both."""
        sizes = {}
        for id in {path.name.partition(".")[0] for path in self._folder.glob("file-*")}:
            with suppress(FileNotFoundError):
                sizes[id] = sum(path.stat().st_size for path in self.path(id + _PARTIAL).iterdir())
            with suppress(FileNotFoundError):
                sizes[id] = self.path(id).stat().st_size
        return sum(max(size, _BLOCK_BYTES) for size in sizes.values())


def _has_expired(record: File | Batch) -> bool:
    return isinstance(record, File) and record.expires_at is not None and record.expires_at <= now()


def _is_visible(record: File | Batch, key: str | None) -> bool:
    return key in (None, record.key) and not _has_expired(record)


@contextmanager
def refusing_if_disk_fails() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RequestError(f"The server cannot store it: {error.strerror or error}.", 507) from None


def flush_to_disk(path: Path) -> int:
    """Returns the file's size."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        return os.fstat(file.fileno()).st_size


def keep(path: Path) -> Path:
    """Moves a whole file out of its upload's folder, and returns its lasting path."""
    flush_to_disk(path)
    return path.replace(path.parent.with_suffix(""))


def _write_record(folder: Path, id: str, text: bytes) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    partial = folder / f"{id}.json{_PARTIAL}"
    partial.write_bytes(text)
    flush_to_disk(partial)
    partial.replace(partial.with_suffix(""))


def _move_records(connection: Connection, folder: Path) -> None:
    """Migrates a database of version 1, whose tables `files` and `batches` held the records."""
    # Files go first, since `tidy` deletes a finished batch's input if that has no record.
    query = "SELECT name FROM sqlite_master WHERE name IN ('files', 'batches') ORDER BY name DESC"
    for [table] in connection.execute(query).fetchall():
        for id, text in connection.execute(f"SELECT id, record FROM {table}").fetchall():
            if not (folder / f"{id}.json").exists():
                _write_record(folder, id, text.encode())
        connection.execute(f"DROP TABLE {table}")
