"""`tsvllm serve`: packages, starts TorchServe, waits, and drains when told to stop."""

import fcntl
import json
import multiprocessing
import shlex
import shutil
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path
from typing import Any

from tsvllm import keys
from tsvllm.config import Config
from tsvllm.controller import ports
from tsvllm.controller.admin import FIRST_VERSION, Admin, Unreachable, has_started
from tsvllm.controller.listen import Listen
from tsvllm.controller.progress import Progress, say
from tsvllm.controller.signals import Interrupted, Signals
from tsvllm.controller.status import ServerStatus
from tsvllm.controller.torchserve import TorchServe
from tsvllm.deploy import conflicts
from tsvllm.deploy.check import model_folder, placement
from tsvllm.deploy.package import packaging
from tsvllm.engine import vllm_args
from tsvllm.errors import TsvllmError
from tsvllm.protocol import State
from tsvllm.system import machine

_LAST_REPLIES_S = 5  # for the errors of cut requests to leave; only a stalled reader takes it all
_JSON = "application/json"
_EXAMPLES: dict[str, dict[str, Any]] = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 32},
    "/v1/embeddings": {"input": "Hello"},
    "/v1/rerank": {"query": "a pet", "documents": ["a cat", "a car"]},
    "/classify": {"input": "Hello"},
}


@dataclass(frozen=True)
class Options:
    listen: Listen
    state: Path
    on_demand: bool
    max_loaded: int
    verbose: bool


def serve(configs: list[Config], options: Options) -> None:
    listen, state = options.listen, options.state
    listen.check()
    conflicts.check(configs, options.max_loaded)
    for config in configs:
        model_folder.check_files(config)
    configs = placement.place(configs, machine.gpus())
    settings = listen.properties() | {
        "tsvllm_models": len(configs),
        "tsvllm_on_demand": options.on_demand,
        "tsvllm_max_loaded": options.max_loaded,
        "max_request_size": min(max(c.limits.max_body_bytes for c in configs), 2**31 - 1),
    }
    if after_a_load := list(dropwhile(lambda config: config.on_demand, configs))[1:]:
        _check_options(after_a_load)
    state.mkdir(parents=True, exist_ok=True, mode=0o700)
    with (state / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TsvllmError(f"another server uses {state}; pass --state-dir") from None
        management = _port(settings, "management")
        with ports.publish_management_port(listen.port, management):
            _Run(configs, options, Admin(management, listen.admin_key)).run(settings)


def _port(settings: dict[str, object], use: str) -> int:
    return int(str(settings[f"{use}_address"]).rpartition(":")[2])


def _parse(config: Config) -> None:
    vllm_args.parse(config)


def _check_options(configs: list[Config]) -> None:
    """A worker checks its own, but only once the models before it have loaded."""
    # In a child, so that we do not carry vLLM's memory for as long as we run.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        list(child.map(_parse, configs))


class _Run:
    def __init__(self, configs: list[Config], options: Options, admin: Admin) -> None:
        self.configs = {config.name: config for config in configs}
        self.listen = options.listen
        self.state = options.state
        self.progress = Progress(self.state / "logs" / "tsvllm.log", options.verbose)
        self.admin = admin
        self.signals = Signals()

    def run(self, settings: dict[str, object]) -> None:
        self.progress.step(f"state and logs: {self.state}")
        self.progress.record(f"starting with {', '.join(self.configs)}")
        for stale in self.state.glob("tmp-????????"):
            if any(stale.glob(".ts.sock.*")):
                shutil.rmtree(stale, ignore_errors=True)
        digests = ",".join(map(keys.digest, self.listen.api_key))
        environment = {keys.DIGESTS_VARIABLE: digests, "TSVLLM_URL": self.listen.url}
        self.server = TorchServe(self.state, settings, environment)
        try:
            self._load()
            self._announce(settings)
            self._watch()
        except Interrupted as stop:
            self._drain(stop.by.name)
        except Exception as error:
            self.progress.record(f"stopping: {error}")
            raise
        finally:
            self.server.stop()
        self._tell("Stopped.")

    def _tell(self, text: str) -> None:
        say(text)
        self.progress.record(text)

    def _pause(self, seconds: float, loading: bool) -> None:
        time.sleep(seconds)
        self.progress.follow(loading)
        self.signals.check()
        if self.server.process.poll() is not None:
            raise TsvllmError(self.server.last_words())

    def _poll(self) -> ServerStatus | None:
        """One failure says nothing: a busy server may refuse or be slow, and a dead one exits."""
        with suppress(TsvllmError):
            return self.admin.status()
        return None

    def _load(self) -> None:
        for name, config in self.configs.items():
            packaging.package(config, self.state / "model_store" / name, name, FIRST_VERSION)
        while True:
            self._pause(0.05, loading=True)
            with suppress(Unreachable):
                self.admin.status()
                break
        for name, config in self.configs.items():
            self.progress.step(f"{'checking' if config.on_demand else 'loading'} {name}")
            self.admin.register(name)
            # The plugin lists the models in the order in which it first sees them, as here.
            while not self._has_started(name) and not config.on_demand:
                self._pause(0.2, loading=True)
        while not all(map(self._has_started, self.configs)):
            self._pause(0.2, loading=True)
        self.progress.follow(loading=True)

    def _has_started(self, name: str) -> bool:
        if (status := self._poll()) is None:
            return False
        models = [model for model in status.models if model.name == name and model.default]
        # If there is none, someone has removed it already.
        return all(has_started(model, self.configs[name], self.progress) for model in models)

    def _announce(self, settings: dict[str, object]) -> None:
        listen = self.listen
        others = ", ".join(f"{use} {_port(settings, use)}" for use in ("management", "metrics"))
        lines = [f"Ready: {listen.url}/v1 ({others}, gRPC {settings['grpc_inference_port']})"]
        while (status := self._poll()) is None:
            self._pause(0.2, loading=False)
        for model in status.models:
            # What a model on demand can do is known only once it has loaded.
            if path := next((path for path in _EXAMPLES if path in model.routes), None):
                request = {"model": model.served_name, **_EXAMPLES[path]}
                body = shlex.quote(json.dumps(request, ensure_ascii=False))
                lines.append(f"{listen.curl}{path} -H 'Content-Type: {_JSON}' -d {body}")
            else:
                lines.append(f"{listen.curl}/v1/models")
        if resting := [model.served_name for model in status.models if model.on_demand]:
            lines.append(f"Each loads with its first request: {', '.join(resting)}")
        say("\n".join(dict.fromkeys(lines)), sys.stdout)

    def _watch(self) -> None:
        while True:
            self.server.note_descendants()
            self.progress.check_log()
            for _ in range(10):
                self._pause(0.1, loading=False)
            status = self._poll()
            models = status.models if status else []
            workers = [worker for model in models for worker in model.workers]
            # Whatever started us may do better. A model that `add` could not load is no reason.
            all_failed = all(worker.state is State.FAILED for worker in workers)
            gave_up = [worker for worker in workers if worker.started]
            if all_failed and gave_up and not any(model.on_demand for model in models):
                raise self.progress.error(f"gave up: {gave_up[0].cause}")

    def _drain(self, signal_name: str) -> None:
        signals = len(self.signals.received)
        # Before the server has started, there is nobody to tell.
        status = self._poll() if self._ask_to_drain() else None
        models = status.models if status else []
        timeout_s = max((model.drain_timeout_s for model in models), default=0)
        if waiting := sum(model.open for model in models):
            said = f"{waiting} requests get {timeout_s:g} s. Signal again to cut them."
            self._tell(f"Stopping: {said} ({signal_name})")
        else:
            self._tell(f"Stopping on {signal_name}.")
        self._wait_until_idle(timeout_s, signals)
        if status and (status := self._poll()) and (left := sum(m.open for m in status.models)):
            self._tell(f"Cutting {left} requests.")
        if self._ask_to_drain(cut="true"):
            self.server.end_workers()
            self._wait_until_idle(_LAST_REPLIES_S, len(self.signals.received))

    def _ask_to_drain(self, **query: str) -> bool:
        for _ in range(3):
            with suppress(TsvllmError):
                self.admin.call("POST", "/tsvllm/drain", **query)
                return True
            time.sleep(0.2)
        return False

    def _wait_until_idle(self, timeout_s: float, signals: int) -> None:
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline and len(self.signals.received) == signals:
            time.sleep(0.1)
            status = self._poll()
            is_idle = status and not status.unsent and not any(m.open for m in status.models)
            if is_idle or self.server.process.poll() is not None:
                return
