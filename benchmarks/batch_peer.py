"""`vllm run-batch` for batch_run.py, with one engine for all files, so that no start is timed."""

import asyncio
import sys
import time
from contextlib import nullcontext
from pathlib import Path

from tsvllm.config import load_config
from tsvllm.engine import vllm_args
from tsvllm.measure.servers import pipe


async def main(answers, config):
    from vllm.entrypoints.launchers import run_batch
    from vllm.entrypoints.launchers.api_server import entry

    sys.argv[1:] = ["-i", "unset", "-o", "unset either", *vllm_args.command_line(config)]
    args = run_batch.parse_args()
    began, make_bar = [], run_batch.BatchProgressTracker.pbar

    def note_start(*arguments, **options):
        """Its bar appears when all is set up and the file is read."""
        began.append(time.perf_counter())
        return make_bar(*arguments, **options)

    run_batch.BatchProgressTracker.pbar = note_start
    async with entry.build_async_engine_client(args) as engine:
        entry.build_async_engine_client = lambda *_, **__: nullcontext(engine)
        pipe.send(answers, "ready")
        while files := await asyncio.to_thread(pipe.next_order):
            args.input_file, args.output_file = files
            await run_batch.main(args)
            pipe.send(answers, time.perf_counter() - began[-1])


if __name__ == "__main__":
    asyncio.run(main(pipe.claim_stdout(), load_config(Path(sys.argv[1]))))
