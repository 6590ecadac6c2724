"""The controller that the plugin starts under the stock `torchserve` command. It stores nothing."""

import asyncio
import logging
import os
import shutil
import sys
import threading
from pathlib import Path

from tsvllm.controller.changes.changes import Changes
from tsvllm.controller.controller import Controller
from tsvllm.controller.database import Database
from tsvllm.controller.http import routes
from tsvllm.controller.http.app import serve_routes
from tsvllm.controller.http.management import Management
from tsvllm.controller.settings import Settings
from tsvllm.controller.usage import routes as usage_routes
from tsvllm.controller.usage.ledger import Ledger
from tsvllm.system.processes import call_in_child


def _exit_with_the_plugin(folder: Path) -> None:
    sys.stdin.read()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


async def _main(folder: str, model_store: str, max_loaded: str, model_api: str) -> None:
    settings = Settings(Path(model_store).absolute(), Path(folder), max_loaded=int(max_loaded))
    settings.allows_changes = model_api == "true"
    threading.Thread(target=_exit_with_the_plugin, args=(Path(folder),), daemon=True).start()
    controller = Controller(settings, Ledger(Database(None)), call_in_child)
    await controller.plugin.listen(settings.private_folder / "link")
    served = routes.routes(controller) + Management(controller, Changes(controller), None).routes
    http = serve_routes(served + usage_routes.routes(controller), settings.private_folder / "http")
    await asyncio.gather(controller.run(), controller.ledger.run(), http)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    asyncio.run(_main(*sys.argv[1:]))
