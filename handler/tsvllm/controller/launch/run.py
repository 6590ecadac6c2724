"""`tsvllm serve`: starts TorchServe and the controller's parts, and drains when told to stop."""

import asyncio
import logging
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import filelock

from tsvllm import keys
from tsvllm.config import Config
from tsvllm.config.server_file import ServerFile
from tsvllm.controller.batches.anthropic_routes import AnthropicRoutes
from tsvllm.controller.batches.openai_routes import OpenAIRoutes
from tsvllm.controller.batches.service import Batches
from tsvllm.controller.batches.store import DEFAULT_QUOTA_GB, Store
from tsvllm.controller.changes.changes import FIRST_VERSION, Changes, has_answered
from tsvllm.controller.changes.file_follower import FileFollower
from tsvllm.controller.controller import Controller
from tsvllm.controller.database import Database
from tsvllm.controller.http import routes
from tsvllm.controller.http.app import serve_routes
from tsvllm.controller.http.management import Management
from tsvllm.controller.keys.table import KeyTable
from tsvllm.controller.launch import ports, welcome
from tsvllm.controller.launch.listen import Listen
from tsvllm.controller.launch.progress import Progress, say, stop_signals
from tsvllm.controller.launch.torchserve import TorchServe
from tsvllm.controller.models.messages import Call
from tsvllm.controller.models.model import Model
from tsvllm.controller.models.plugin import PluginError, PluginGone
from tsvllm.controller.page import routes as page_routes
from tsvllm.controller.settings import Settings
from tsvllm.controller.usage import routes as usage_routes
from tsvllm.controller.usage.ledger import Ledger
from tsvllm.deploy import conflicts
from tsvllm.errors import ConfigError, TsvllmError
from tsvllm.protocol import State

log = logging.getLogger("tsvllm")

# How long to wait for the errors of cut requests to be sent; only a client that has stopped reading
# needs it all.
_LAST_REPLIES_S = 5


ReadFile = Callable[[], ServerFile] | None


def serve(
    configs: list[Config], listen: Listen, state: Path, file: ServerFile, read_again: ReadFile
) -> None:
    """`file` has the command line's flags on top. With no file to read again, it has only those."""
    listen.check()
    max_loaded, ray = file.server.get("max_loaded", 0), file.server.get("ray")
    conflicts.check(configs, max_loaded)
    with ExitStack() as held:
        folder = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="tsvllm-")))
        settings = Settings(state / "model_store", folder, max_loaded, ray=ray, file=file)
        settings.log = state / "logs" / "tsvllm.log"
        properties = listen.properties() | {"tsvllm_controller": folder}
        state.mkdir(parents=True, exist_ok=True, mode=0o700)
        try:
            held.enter_context(filelock.FileLock(state / "lock", blocking=False))
        except filelock.Timeout:
            raise TsvllmError(f"another server uses {state}; pass --state-dir") from None
        management = welcome.port_of(properties, "management")
        held.enter_context(ports.publish_management_port(listen.port, management))
        for stale in state.glob("tmp-????????"):
            if any(stale.glob(".ts.sock.*")):
                shutil.rmtree(stale, ignore_errors=True)
        progress = Progress(settings.log, file.server.get("verbose", False))
        progress.show_own_log()
        progress.step(f"state and logs: {state}")
        progress.record(f"starting with {', '.join(config.name for config in configs)}")
        digests = ",".join(listen.admin_digests())
        environment = {keys.DIGESTS_VARIABLE: digests, "TSVLLM_URL": listen.url}
        environment |= {"TSVLLM_RAY_ADDRESS": ray} if ray else {}
        torchserve = TorchServe(state, properties, environment)
        held.callback(torchserve.stop)
        database = held.enter_context(closing(Database(state)))
        ledger = held.enter_context(closing(Ledger(database)))
        controller = Controller(settings, ledger, torchserve.forks.call)
        quota_gb = file.server.get("batch_quota_gb", DEFAULT_QUOTA_GB)
        store = Store(state / "files", database, quota_gb)
        server = _Server(listen, controller, torchserve, progress, store, read_again)
        asyncio.run(server.run(configs, properties))
    say("Stopped.")
    progress.record("Stopped.")


class _Server:
    def __init__(
        self,
        listen: Listen,
        controller: Controller,
        torchserve: TorchServe,
        progress: Progress,
        store: Store,
        read_again: ReadFile,
    ) -> None:
        self._listen = listen
        self._controller = controller
        self._torchserve = torchserve
        self._progress = progress
        self._catalog, self._plugin = controller.catalog, controller.plugin
        self._catalog.stage.opening = True
        self._ledger = ledger = controller.ledger
        self._changes = Changes(controller)
        self._file = FileFollower(controller, self._changes, read_again) if read_again else None
        keys_file = Path(listen.keys) if listen.keys else None
        self._keys = KeyTable(keys_file, ledger.spending, self._publish_keys)
        ask = self._plugin.ask_model
        self._batches = Batches(store, ask, ledger.charge_batch, controller.status, self._keys)
        self._signals: list[signal.Signals] = []
        # Why the server must stop, though it can still finish its open requests.
        self._fault = ""

    async def run(self, configs: list[Config], properties: dict[str, object]) -> None:
        """Until a signal comes, or a part fails."""
        folder = self._controller.settings.private_folder
        for number in stop_signals():
            asyncio.get_running_loop().add_signal_handler(number, self._signals.append, number)
        # In a terminal, SIGHUP means that the terminal has closed. To a service it means "reload".
        if signal.SIGHUP not in stop_signals() or not any(map(os.isatty, range(3))):
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._read_files_again)
        await self._plugin.listen(folder / "link")
        served = routes.routes(self._controller) + usage_routes.routes(self._controller)
        changes = self._changes
        served += page_routes.routes(self._controller, changes, self._keys, self._batches)
        served += OpenAIRoutes(self._batches).routes + AnthropicRoutes(self._batches).routes
        served += Management(self._controller, changes, self._file).routes
        work: list[Coroutine[Any, Any, None]] = [
            self._start_and_follow(configs, properties),
            serve_routes(served, folder / "http"),
            self._controller.run(),
            self._ledger.run(),
            self._publish_keys_once_connected(),
        ]
        parts = list(map(asyncio.ensure_future, work))
        try:
            await self._watch(parts)
            parts[0].cancel()
            await asyncio.wait(parts[:1], timeout=1)  # batches cancel their requests
            await self._drain()
            if self._fault:
                raise TsvllmError(self._fault)
        except TsvllmError as error:
            self._progress.record(f"stopping: {error}")
            raise
        finally:
            # Threads that wait for a fork would hold up the end of the loop.
            self._torchserve.stop()

    def _read_files_again(self) -> None:
        """The keys file and the TLS files are read every second anyway."""
        log.info("SIGHUP: the server reads its files again, and serves on")
        if self._file:
            self._file.read_again()

    def _publish_keys(self, entries: list[dict[str, Any]]) -> None:
        self._plugin.send(Call(keys=entries))

    async def _publish_keys_once_connected(self) -> None:
        await self._plugin.connected.wait()
        await self._keys.run()

    async def _start_and_follow(self, configs: list[Config], properties: dict[str, object]) -> None:
        models = [Model(config.name, FIRST_VERSION, config) for config in configs]
        await self._register(models)
        try:
            await self._load(models)
        except ConfigError:
            raise
        except TsvllmError as error:
            raise self._progress.error(str(error)) from None
        await self._catalog.enter_stage(started=True)
        self._progress.finish_loading()
        say(welcome.text(self._listen, properties, self._catalog), sys.stdout)
        await asyncio.gather(*(part.run() for part in (self._batches, self._file) if part))

    async def _register(self, models: list[Model]) -> None:
        """From here on, a request for one of them waits for it."""
        registrar = self._controller.registrar
        await registrar.package(models)
        await self._plugin.connected.wait()
        for model in models:
            model.takes_requests = True
            # All workers start now, so that a wrong option of the last model is reported before the
            # first has loaded.
            model.keeps_workers = not model.config.on_demand
            self._catalog.add(model)
            await registrar.register(model)
        await self._catalog.enter_stage(opening=False)

    async def _load(self, models: list[Model]) -> None:
        pinned = [model for model in models if not model.config.on_demand]
        if on_demand := [model for model in models if model.config.on_demand]:
            self._progress.step(f"checking {', '.join(model.name for model in on_demand)}")
            await self._controller.registrar.describe(on_demand)
        while not all(has_answered(model) for model in pinned if model in self._catalog):
            await self._controller.next_report()
        for model in pinned:
            if model in self._catalog:  # or someone has removed it already
                self._progress.step(f"loading {model.name}")
                await self._changes.wait_until_loaded(model)
                self._require_usage(model)
        for model in models:
            model.is_checked, model.keeps_workers = True, False

    def _require_usage(self, model: Model) -> None:
        limited = [e["name"] for e in self._keys.entries() if e["tokens_per_minute"] or e["budget"]]
        if limited and (why := model.last_status.features.get("usage", True)) is not True:
            problem = f"the key '{limited[0]}' has a limit on tokens"
            raise TsvllmError(f"{problem}, and those of {model.name} cannot be counted: {why}")

    async def _watch(self, parts: list["asyncio.Task[None]"]) -> None:
        """Returns when it is time to stop."""
        checked_at = 0.0
        while not (self._signals or self._fault):
            await asyncio.sleep(0.1)
            self._progress.follow()
            if self._torchserve.process.poll() is not None:
                raise TsvllmError(self._torchserve.describe_exit())
            for part in parts:
                if part.done() and not isinstance(part.exception(), PluginGone):
                    part.result()
            if time.monotonic() - checked_at > 1:
                checked_at = time.monotonic()
                self._torchserve.note_descendants()
                self._progress.check_log()
                self._exit_if_all_gave_up()
                self._fault = self._why_no_worker_can_start()

    def _why_no_worker_can_start(self) -> str:
        """Workers that run need none of these files, so their loss matters only at a start."""
        for model in self._catalog:
            if any(replica.report.status is None for replica in model.replicas):
                needed = [*self._torchserve.needed_for_workers, model.package]
                if lost := next((path for path in needed if path and not path.exists()), None):
                    problem = f"no worker of {model.name} can start, as {lost} has been deleted"
                    return f"{problem}. Start the server again, which makes it anew."
        return ""

    def _exit_if_all_gave_up(self) -> None:
        """Exits once every model has failed for good, so that a service manager can restart us.

        A model that never served, such as one that `add` could not load, is no reason to exit.
        """
        models = [model for model in self._catalog if model.is_serving]
        if models and all(m.is_pinned and m.has_served and m.state is State.FAILED for m in models):
            raise self._progress.error(f"gave up: {models[0].replicas[0].cause}")

    async def _drain(self) -> None:
        name = self._signals[0].name if self._signals else "a fault"
        # Before the server has started, there is nobody to tell.
        with suppress(PluginError):
            await self._catalog.enter_stage(draining=True)
        timeout_s = max((m.config.limits.drain_timeout_s for m in self._catalog), default=0)
        if waiting := self._open():
            said = f"{waiting} requests get {timeout_s:g} s. Signal again to cut them."
            self._tell(f"Stopping: {said} ({name})")
        else:
            self._tell(f"Stopping on {name}.")
        with suppress(PluginError):
            await self._wait_until_idle(timeout_s, signals=0 if self._fault else 1)
            if left := self._open():
                self._tell(f"Cutting {left} requests.")
            await self._catalog.enter_stage(cutting=True)
            self._torchserve.end_workers()
            await self._wait_until_idle(_LAST_REPLIES_S, len(self._signals))

    async def _wait_until_idle(self, timeout_s: float, signals: int) -> None:
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline and len(self._signals) == signals:
            await asyncio.sleep(0.1)
            await self._controller.refresh()
            if not (self._open() or self._catalog.report.unsent):
                return

    def _open(self) -> int:
        return sum(model.open for model in self._catalog)

    def _tell(self, text: str) -> None:
        say(text)
        self._progress.record(text)
