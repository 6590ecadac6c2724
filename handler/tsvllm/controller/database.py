"""The SQLite file in the state folder. Each package that stores things has a `tables.sql`."""

import asyncio
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from tsvllm.errors import RequestError

FILE_NAME = "tsvllm.db"
FORMAT_VERSION = 1

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class DatabaseError(RequestError):
    """The disk is full, or the file is broken. The transaction has changed nothing."""

    def __init__(self, path: Path | None, cause: object) -> None:
        super().__init__(f"cannot use the database {path}: {cause}", 503)


class Database:
    """Opens the file on first use and again after an error, so it recovers when the disk does.

    With no state folder, as under the stock `torchserve` command, the tables are in memory.
    """

    def __init__(self, state_dir: Path | None, read_only: bool = False) -> None:
        self.path = state_dir.absolute() / FILE_NAME if state_dir else None
        self._read_only = read_only
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="database")
        self._connection: sqlite3.Connection | None = None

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
        self._connection.row_factory = sqlite3.Row
        [version] = self._connection.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise sqlite3.DatabaseError(f"a later tsvllm wrote it, in format {version}")
        if not self._read_only:
            _prepare(self._connection)
        return self._connection

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None


def _prepare(connection: sqlite3.Connection) -> None:
    # With a write-ahead log, a commit outlasts `kill -9` and does not wait for the disk.
    connection.executescript("""
        PRAGMA journal_mode = WAL;
        PRAGMA journal_size_limit = 8000000;
        PRAGMA synchronous = NORMAL;
        PRAGMA foreign_keys = ON;
    """)
    for tables in sorted(Path(__file__).parent.glob("*/tables.sql")):
        connection.executescript(tables.read_text(encoding="utf-8"))
    if connection.execute("PRAGMA user_version").fetchone()[0] == 0:
        connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
