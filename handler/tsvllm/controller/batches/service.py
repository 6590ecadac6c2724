"""A batch's life: validating, in progress, finalizing, and one of four ends."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import deepcopy
from pathlib import Path

from tsvllm.controller.batches import sending
from tsvllm.controller.batches.lines import InputFile, Plan
from tsvllm.controller.batches.places import Places
from tsvllm.controller.batches.records import MESSAGES, Batch, File, Outcome, Problem, now
from tsvllm.controller.batches.results import Results
from tsvllm.controller.batches.sending import Ask, KeyRevoked, Result, Sender, Sending
from tsvllm.controller.batches.store import Store, flush_to_disk
from tsvllm.controller.database import Database, DatabaseError
from tsvllm.controller.keys.table import KeyTable
from tsvllm.controller.status import ServerStatus
from tsvllm.errors import RequestError

log = logging.getLogger("tsvllm")

DEFAULT_QUOTA_GB = 20.0
_MOST_UNFINISHED = 100  # for each key
_TIDY_EVERY_S = 600


class Batches:
    def __init__(
        self,
        database: Database,
        folder: Path,
        ask: Ask,
        status: Callable[[], ServerStatus],
        keys: KeyTable,
        quota_gb: float = DEFAULT_QUOTA_GB,
    ) -> None:
        self.store = Store(database, folder, int(quota_gb * 1e9))
        disk = ThreadPoolExecutor(1, thread_name_prefix="batch-lines")
        self._sending = Sending(ask, Places(status, keys), keys, disk)
        # Reading a whole file takes seconds, and must not hold up other batches' lines.
        self._whole_files = ThreadPoolExecutor(1, thread_name_prefix="batch-files")
        # These are newer than what the database has of them.
        self._unfinished: dict[str, Batch] = {}
        self._changed = asyncio.Event()

    def current(self, stored: Batch) -> Batch:
        return self._unfinished.get(stored.id, stored)

    async def create(self, batch: Batch) -> None:
        if sum(other.key == batch.key for other in self._unfinished.values()) >= _MOST_UNFINISHED:
            problem = f"This key has {_MOST_UNFINISHED} unfinished batches. Wait, or cancel one."
            raise RequestError(problem, 429)
        await self.store.check_room()
        await self.store.save(batch)
        self._unfinished.setdefault(batch.id, batch)
        self._changed.set()

    async def cancel(self, stored: Batch) -> Batch:
        batch = stored if stored.has_ended else self._unfinished.setdefault(stored.id, stored)
        if batch.status in ("validating", "in_progress"):
            batch.move_to("cancelling")
            await self.store.save(batch)
        elif "cancelling" not in batch.reached:
            raise RequestError(f"The batch is {batch.status}, so it cannot be cancelled.")
        return batch

    async def run(self) -> None:
        """Carries out every unfinished batch, also those of an earlier run of the server."""
        tasks: dict[str, asyncio.Task[None]] = {}
        keeping = asyncio.create_task(self._keep_up())
        try:
            while True:
                self._changed.clear()
                tasks = {id: task for id, task in tasks.items() if not task.done()}
                for id in sorted(self._unfinished.keys() - tasks.keys()):
                    tasks[id] = asyncio.create_task(self._carry_out(self._unfinished[id]))
                await self._changed.wait()
        finally:
            for task in (keeping, *tasks.values()):
                task.cancel()
            await asyncio.gather(keeping, *tasks.values(), return_exceptions=True)

    async def _keep_up(self) -> None:
        has_loaded, tidy_at = False, 0.0
        while True:
            with suppress(DatabaseError, OSError):  # a client that asks is told of it
                if not has_loaded:
                    stored = {batch.id: batch for batch in await self.store.unfinished()}
                    self._unfinished, has_loaded = stored | self._unfinished, True
                    self._changed.set()
                if time.monotonic() >= tidy_at:
                    tidy_at = time.monotonic() + _TIDY_EVERY_S
                    await self.store.tidy()
            await asyncio.sleep(1)
            self._sending.places.resize()

    async def _carry_out(self, batch: Batch) -> None:
        while True:
            try:
                await self._advance(batch)
                break
            except FileNotFoundError:
                self._fail(batch, Problem("file_missing", "The batch's input file is gone."))
            except (DatabaseError, OSError) as error:
                cause = error.strerror if isinstance(error, OSError) else error
                batch.wait_for(f"The server cannot store the batch: {cause}.")
                await asyncio.sleep(5 * sending.PAUSE_S)
            except Exception:
                log.exception("batch %s failed", batch.id)
                self._fail(batch, Problem("server_error", "The server's log has the cause."))
                await asyncio.sleep(sending.PAUSE_S)
        del self._unfinished[batch.id]
        with suppress(DatabaseError, OSError):
            await self.store.tidy()

    def _fail(self, batch: Batch, *problems: Problem) -> None:
        batch.problems = list(problems)
        batch.move_to("failed")

    async def _advance(self, batch: Batch) -> None:
        """Starts from what the files hold, so it can be called again after any interruption."""
        if batch.status == "failed":
            return await self._end(batch, "failed")
        source = await self._slowly(lambda: InputFile(self.store.path(batch.input_file_id)))
        results = Results(batch, *map(self.store.path, (batch.output_file_id, batch.error_file_id)))
        while True:
            await self._sending.on_disk(lambda: None)  # a cancelled line may still be writing
            plan = await self._slowly(lambda: source.plan(batch.endpoint, results.recover()))
            if plan.problems:
                self._fail(batch, *plan.problems)
                return await self._end(batch, "failed")
            models = list(plan.lines_by_model)
            batch.total, batch.model = plan.total, models[0] or None if len(models) == 1 else None
            if batch.status == "validating":
                batch.move_to("in_progress")
            if batch.tally.ended == batch.total or _must_stop(batch):
                break
            await self._send(batch, source, results, plan)
        is_cancelled = batch.status == "cancelling"
        if not is_cancelled:
            batch.move_to("finalizing")
        outcome: Outcome = "canceled" if is_cancelled else "expired"
        await self._slowly(lambda: _give_up(plan, source, results, outcome))
        ran_out = "expired" if "expired" in batch.tally.lines else "completed"
        await self._end(batch, "cancelled" if is_cancelled else ran_out)

    async def _send(self, batch: Batch, source: InputFile, results: Results, plan: Plan) -> None:
        """Returns when all is sent, when the batch must stop, or when it falls due."""
        was_due = batch.is_due()
        task = asyncio.create_task(
            Sender(self._sending, batch, source, results, was_due).send(plan)
        )
        saved = None
        try:
            while not (task.done() or _must_stop(batch) or batch.is_due() > was_due):
                if saved != batch.tally.ended:  # only for what is shown right after a restart
                    saved = batch.tally.ended
                    with suppress(DatabaseError):
                        await self.store.save(batch)
                await asyncio.wait([task], timeout=sending.PAUSE_S)
        finally:
            task.cancel()
            [fault] = await asyncio.gather(task, return_exceptions=True)
        if isinstance(fault, KeyRevoked):
            batch.problems = [Problem("key_revoked", "The batch's key is revoked or has expired.")]
            batch.move_to("cancelling")
            await self.store.save(batch)
        elif isinstance(fault, Exception):
            raise fault

    async def _end(self, batch: Batch, status: str) -> None:
        """Clients see the end only when it is stored, together with its files."""
        ended = deepcopy(batch)
        ended.wait_for(None)
        ended.move_to(status)
        files = []
        for file_id, kind in ended.result_files().items():
            with suppress(FileNotFoundError):
                size = await asyncio.to_thread(flush_to_disk, self.store.path(file_id))
                name, until = f"{batch.id}_{kind}.jsonl", now() + batch.output_kept_s
                files.append(File(file_id, batch.key, name, "batch_output", size, now(), until))
        await self.store.save(ended, *([] if batch.endpoint == MESSAGES else files))
        done = f"{ended.tally.succeeded} of {ended.total} lines succeeded"
        log.info("batch %s is %s: %s", batch.id, status, done)

    async def _slowly(self, work: Callable[[], Result]) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._whole_files, work)


def _must_stop(batch: Batch) -> bool:
    return batch.status != "in_progress" or time.time() >= batch.expires_at


def _give_up(plan: Plan, source: InputFile, results: Results, outcome: Outcome) -> None:
    for lines in plan.lines_by_model.values():
        for line in lines:
            results.add_not_run(source.read(line)[0], outcome)
