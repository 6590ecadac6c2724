"""Takes token counts and requests' rows as they come, and stores them twice a second."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from operator import add
from sqlite3 import Connection
from typing import Any

from msgspec import Struct

from tsvllm.controller.database import Database, DatabaseError
from tsvllm.controller.usage import rows, store
from tsvllm.controller.usage.periods import Span, start_of
from tsvllm.controller.usage.recent import Recent
from tsvllm.controller.usage.spending import Spending
from tsvllm.errors import message_in
from tsvllm.protocol import Row

log = logging.getLogger("tsvllm")

_WRITE_EVERY_S = 0.5
_RETRY_AFTER_S = 2
_MAX_UNWRITTEN = 100_000  # rows that wait in memory for a database that cannot be written

_Stored = tuple[dict[Span, dict[str, int]], dict[str, float]]  # what `Spending.restore` takes


class NewUsage(Struct):
    """What the plugin has counted since it last reported."""

    tokens: dict[str, dict[str, list[int]]] = {}  # by model, and then as in `protocol.Usage`
    # The time at which each key's usage will have drained from its tokens_per_minute bucket.
    rate_resets_at: dict[str, float] = {}


class Ledger:
    """Counting never waits for the database, and goes on when that is full or broken."""

    def __init__(self, database: Database, clock: Callable[[], float] = time.time) -> None:
        self.spending = Spending(clock())
        self.recent = Recent()
        # Prompt, cached and output tokens by key and model, since the server started.
        self.since_start: dict[tuple[str, str], list[int]] = {}
        self._database = database
        self._clock = clock
        self._unwritten: store.Hourly = {}
        self._rows: list[Row] = []
        self._rate_resets_at: dict[str, float] = {}
        self._writing = asyncio.Lock()
        self._reporting = asyncio.Lock()
        self._is_restored = False
        self._pruned_in_hour = 0
        self._problem = ""
        # This is read before the first request, so that a restart renews no spent budget. If the
        # database cannot be read yet, `write` tries again.
        with suppress(DatabaseError):
            self._restore(database.run_blocking(self._read_spending))

    def take(self, usage: NewUsage) -> None:
        self._rate_resets_at |= usage.rate_resets_at
        for model, tokens in usage.tokens.items():
            self.add(model, tokens)

    def note(self, ended: list[Row]) -> None:
        for row in ended:
            self.recent.add_request(row, self._clock())
            if row.is_final and row.error:
                row.error = message_in(row.error)
        self._rows += ended[: _MAX_UNWRITTEN - len(self._rows)]

    def add(self, model: str, tokens: Mapping[str, Sequence[int]]) -> None:
        """Counts the tokens of interactive requests, in the form of a worker's usage message."""
        for key, counts in tokens.items():
            self._count(key, model, counts, is_known_to_plugin=True)

    def charge_batch(self, key: str, model: str, counts: Sequence[int]) -> None:
        """Counts one result of a batch, against the budgets but not against tokens_per_minute."""
        self._count(key, model, counts, is_known_to_plugin=False)

    def _count(self, key: str, model: str, counts: Sequence[int], is_known_to_plugin: bool) -> None:
        now = self._clock()
        prompt, cached, output, _requests = counts
        self._add_unwritten((start_of("hour", now), key, model, self.spending.team_of(key)), counts)
        self.spending.add(key, prompt + output, now, is_known_to_plugin)
        self.recent.add_tokens(key, prompt, output, now)
        if key:
            before = self.since_start.get((key, model), (0, 0, 0))
            self.since_start[key, model] = list(map(add, before, (prompt, cached, output)))

    async def read(self, work: Callable[..., dict[str, Any]], question: object) -> dict[str, Any]:
        """Answers from the database, once that is up to date."""
        # Reads run one at a time, so that a queue of long ones cannot delay the next write.
        async with self._reporting:
            await self.write()
            return await self._database.run(work, question)

    async def run(self) -> None:
        while True:
            await self.write()
            await asyncio.sleep(_RETRY_AFTER_S if self._problem else _WRITE_EVERY_S)

    async def write(self) -> None:
        async with self._writing:
            try:
                if not self._is_restored:
                    self._restore(await self._database.run(self._read_spending))
                await self._write_counts()
                await self._write_rows()
                await self._prune()
            except DatabaseError as error:
                if str(error) != self._problem:
                    log.error("usage is counted in memory until it can be stored: %s", error)
                self._problem = str(error)
            else:
                if self._problem:
                    log.info("usage is stored again")
                self._problem = ""

    def close(self) -> None:
        """Writes the last counts and rows. The database must still be open."""
        if self._unwritten or self._rows:
            try:
                self._database.run_blocking(store.add, self._unwritten, self._rate_resets_at)
                self._database.run_blocking(rows.add, self._rows)
            except DatabaseError as error:
                log.error("the latest usage is lost: %s", error)

    def _add_unwritten(self, group: store.Group, counts: Sequence[int]) -> None:
        held = self._unwritten.get(group, [0] * len(counts))
        self._unwritten[group] = [sum(pair) for pair in zip(held, counts, strict=True)]
        if len(self._unwritten) > _MAX_UNWRITTEN:
            del self._unwritten[next(iter(self._unwritten))]

    async def _write_counts(self) -> None:
        if not self._unwritten:
            return
        hourly, self._unwritten = self._unwritten, {}
        rate_resets_at = {
            key: self._rate_resets_at[key] for _, key, *_ in hourly if key in self._rate_resets_at
        }
        try:
            await self._database.run(store.add, hourly, rate_resets_at)
        except DatabaseError:
            newer, self._unwritten = self._unwritten, hourly
            for group, counts in newer.items():
                self._add_unwritten(group, counts)
            raise

    async def _write_rows(self) -> None:
        if written := self._rows.copy():
            await self._database.run(rows.add, written)
            del self._rows[: len(written)]

    async def _prune(self) -> None:
        now = self._clock()
        if (hour := start_of("hour", now)) != self._pruned_in_hour:
            await self._database.run(store.forget_old, now)
            self._pruned_in_hour = hour

    def _read_spending(self, connection: Connection) -> _Stored:
        starts = self.spending.starts.items()
        used = {span: store.tokens_by_key(connection, span, start) for span, start in starts}
        return used, store.debts(connection)

    def _restore(self, stored: _Stored) -> None:
        self.spending.restore(*stored)
        self._is_restored = True
