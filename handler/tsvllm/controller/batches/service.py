"""A batch's life: validating, in progress, finalizing, and one of four ends."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import deepcopy
from typing import TypeVar

from tsvllm.controller.batches import sending
from tsvllm.controller.batches.input_file import Backlog, InputFile
from tsvllm.controller.batches.records import MESSAGES, Batch, File, Outcome, Problem, now
from tsvllm.controller.batches.results import Results
from tsvllm.controller.batches.sending import Ask, Charge, KeyRevoked, Sender, Shared
from tsvllm.controller.batches.slots import Slots
from tsvllm.controller.batches.store import Store, flush_to_disk, refusing_if_disk_fails
from tsvllm.controller.keys.table import KeyTable
from tsvllm.controller.models.status import ServerStatus
from tsvllm.errors import RequestError

log = logging.getLogger("tsvllm")

T = TypeVar("T")
_MOST_UNFINISHED = 100  # for each key
_TIDY_EVERY_S = 600


class Batches:
    def __init__(
        self,
        store: Store,
        ask: Ask,
        charge: Charge,
        status: Callable[[], ServerStatus],
        keys: KeyTable,
    ) -> None:
        self.store = store
        disk = ThreadPoolExecutor(1, thread_name_prefix="batch-results")
        self._shared = Shared(ask, charge, Slots(status, keys), keys, disk)
        # Reading a whole file takes seconds, and must not hold up other batches' results.
        self._file_reader = ThreadPoolExecutor(1, thread_name_prefix="batch-files")
        self._to_start: asyncio.Queue[Batch] = asyncio.Queue()
        for batch in store.unfinished():
            self._to_start.put_nowait(batch)

    async def create(self, batch: Batch) -> None:
        if len(self.store.unfinished(batch.key)) >= _MOST_UNFINISHED:
            problem = f"This key has {_MOST_UNFINISHED} unfinished batches. Wait, or cancel one."
            raise RequestError(problem, 429)
        # Before the first await, so that it counts at once and its input file cannot be deleted.
        self.store.add(batch)
        with refusing_if_disk_fails():
            try:
                await self.store.check_quota()
                await self.store.save(batch)
            except BaseException:
                await self.store.delete(batch)
                raise
        self._to_start.put_nowait(batch)

    async def cancel(self, batch: Batch) -> None:
        if batch.status in ("validating", "in_progress"):
            batch.move_to("cancelling")
            with suppress(OSError):  # it stops all the same, and is saved when it ends
                await self.store.save(batch)
        elif "cancelling" not in batch.reached:
            raise RequestError(f"The batch is {batch.status}, so it cannot be cancelled.")

    async def run(self) -> None:
        """Carries out every unfinished batch, also those of an earlier run of the server."""
        tasks = set(map(asyncio.create_task, (self._tidy(), self._shared.slots.follow_models())))
        try:
            while True:
                task = asyncio.create_task(self._carry_out(await self._to_start.get()))
                tasks.add(task)
                task.add_done_callback(tasks.discard)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _tidy(self) -> None:
        while True:
            with suppress(OSError):
                await self.store.tidy()
            await asyncio.sleep(_TIDY_EVERY_S)

    async def _carry_out(self, batch: Batch) -> None:
        while True:
            try:
                await self._end(batch, await self._advance(batch))
                break
            except FileNotFoundError:
                batch.fail(Problem("file_missing", "The batch's input file is gone."))
            except OSError as error:
                batch.wait_for(f"The server cannot store the batch: {error.strerror}.")
                await asyncio.sleep(5 * sending.PAUSE_S)
            except Exception:
                log.exception("batch %s failed", batch.id)
                batch.fail(Problem("server_error", "The server's log has the cause."))
                await asyncio.sleep(sending.PAUSE_S)
        with suppress(OSError):
            await self.store.tidy()

    async def _advance(self, batch: Batch) -> str:
        """Runs the batch to its end, and returns its last status.

        It starts from what the files hold, so it can be called again after any interruption.
        """
        results = Results(batch, *map(self.store.path, (batch.output_file_id, batch.error_file_id)))
        path = self.store.path(batch.input_file_id)
        while batch.status != "failed":
            # A request that was cancelled may still be writing its result.
            await asyncio.wrap_future(self._shared.disk.submit(lambda: None))
            done = await self._read_files(results.recover)
            source = await self._read_files(InputFile, path, batch.endpoint)
            backlog = await self._read_files(source.backlog, done)
            if backlog.problems:
                batch.fail(*backlog.problems)
                break
            models = list(backlog.by_model)
            batch.total, batch.model = (
                backlog.total,
                models[0] or None if len(models) == 1 else None,
            )
            if batch.status == "validating":
                batch.move_to("in_progress")
            if batch.tally.ended < batch.total and not _must_stop(batch):
                await self._send(batch, Sender(self._shared, batch, source, results, backlog))
            elif batch.status == "cancelling":
                await self._read_files(_give_up, backlog, source, results, "canceled")
                return "cancelled"
            else:
                batch.move_to("finalizing")
                await self._read_files(_give_up, backlog, source, results, "expired")
                return "expired" if "expired" in batch.tally.outcomes else "completed"
        return "failed"

    async def _send(self, batch: Batch, sender: Sender) -> None:
        """Returns when all is sent, the batch must stop, or it falls behind and needs priority."""
        task = asyncio.create_task(sender.send())
        saved = None
        try:
            while not (task.done() or _must_stop(batch) or batch.is_urgent() > sender.is_urgent):
                batch.wait_for(sender.why_waiting())
                # The counts are saved only so that clients see them right after a restart.
                if saved != batch.tally.ended:
                    saved = batch.tally.ended
                    with suppress(OSError):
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
        await self.store.save(*([] if batch.endpoint == MESSAGES else files), ended)
        done = f"{ended.tally.succeeded} of {ended.total} requests succeeded"
        log.info("batch %s is %s: %s", batch.id, status, done)

    async def _read_files(self, work: Callable[..., T], *arguments: object) -> T:
        return await asyncio.wrap_future(self._file_reader.submit(work, *arguments))


def _must_stop(batch: Batch) -> bool:
    return batch.status != "in_progress" or time.time() >= batch.expires_at


def _give_up(backlog: Backlog, source: InputFile, results: Results, outcome: Outcome) -> None:
    for spans in backlog.by_model.values():
        for span in spans:
            results.add_not_run(source.read(span).custom_id, outcome)
