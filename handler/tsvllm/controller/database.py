"""The SQLite file in the state folder.

Each package that stores things has a `tables.sql`. Its `from_version_N.sql` migrates those tables
from that version of the database to the next.
"""

import asyncio
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from tsvllm.errors import RequestError

FILE_NAME = "tsvllm.db"
FORMAT_VERSION = 2  # 1 also held the records of batches, which `batches/store.py` moves out

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class DatabaseError(RequestError):
    """The disk is full, or the file is broken. The transaction has changed nothing."""

    def __init__(self, path: Path | None, cause: object) -> None:
        super().__init__(f"cannot use the database {path}: {cause}", 503)


class Database:
    """Opens the file on first use, and again after an error or when it has been moved away.

    With no state folder, as under the stock `torchserve` command, the tables are in memory.
    """

    def __init__(self, state_dir: Path | None, read_only: bool = False) -> None:
        self.path = state_dir.absolute() / FILE_NAME if state_dir else None
        self._read_only = read_only
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="database")
        self._connection: sqlite3.Connection | None = None
        self._inode = 0

    async def run(
        self,
        work: Callable[Concatenate[sqlite3.Connection, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """Calls `work(connection, ...)` as one transaction, off the event loop.

        Transactions run one at a time, in the order of the calls. One that was asked for is
        carried out even if its caller is cancelled.
        """
        done = self._thread.submit(self._transact, lambda opened: work(opened, *args, **kwargs))
        return await asyncio.shield(asyncio.wrap_future(done))

    def run_blocking(self, work: Callable[..., Result], *args: object) -> Result:
        return self._thread.submit(self._transact, lambda opened: work(opened, *args)).result()

    def close(self) -> None:
        self._thread.submit(self._disconnect)
        self._thread.shutdown()

    def _transact(self, work: Callable[[sqlite3.Connection], Result]) -> Result:
        try:
            if self._connection and self._inode != _inode_of(self.path):
                # SQLite would go on writing to a file that nobody opens again. This makes that file
                # whole, since its write-ahead log may not have moved with it.
                self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
                self._disconnect()
            with self._connection or self._connect() as connection:
                return work(connection)
        except (sqlite3.IntegrityError, sqlite3.ProgrammingError):
            raise  # the statement is at fault, and the file is not
        except sqlite3.DatabaseError as error:
            self._disconnect()
            raise DatabaseError(self.path, error) from None

    def _connect(self) -> sqlite3.Connection:
        mode = "ro" if self._read_only else "rwc"
        address = f"{self.path.as_uri()}?mode={mode}" if self.path else ":memory:"
        self._connection = sqlite3.connect(address, uri=True)
        self._inode = _inode_of(self.path)
        [version] = self._connection.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise sqlite3.DatabaseError(f"a later tsvllm wrote it, in format {version}")
        if self._read_only and version < FORMAT_VERSION:  # so a copy is migrated
            with closing(self._connection) as stored:
                self._connection = sqlite3.connect(":memory:")
                stored.backup(self._connection)
        self._connection.row_factory = sqlite3.Row
        if not self._read_only or version < FORMAT_VERSION:
            _prepare(self._connection, version)
        return self._connection

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None


def _inode_of(path: Path | None) -> int:
    try:
        return path.stat().st_ino if path else 0
    except OSError:
        return 0


def _prepare(connection: sqlite3.Connection, version: int) -> None:
    # With a write-ahead log, a commit outlasts `kill -9` and does not wait for the disk.
    connection.executescript("""
        PRAGMA journal_mode = WAL;
        PRAGMA journal_size_limit = 8000000;
        PRAGMA synchronous = NORMAL;
        PRAGMA foreign_keys = ON;
    """)
    if version < FORMAT_VERSION:
        steps = [f"from_version_{each}" for each in range(version, FORMAT_VERSION) if version]
        folder = Path(__file__).parent
        files = [file for name in [*steps, "tables"] for file in folder.glob(f"*/{name}.sql")]
        script = "\n".join(file.read_text(encoding="utf-8") for file in files)
        connection.executescript(f"BEGIN; {script} PRAGMA user_version = {FORMAT_VERSION}; COMMIT;")
