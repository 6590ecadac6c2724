"""`tsvllm serve`: packages, starts TorchServe, waits, and drains when told to stop."""

import fcntl
import json
import multiprocessing
import shlex
import shutil
import signal
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from tsvllm import keys
from tsvllm.config import Config
from tsvllm.deploy.check import model_folder, placement
from tsvllm.deploy.package import packaging
from tsvllm.deploy.serve.admin import Admin, LoadFailed, Unreachable, has_loaded, open_requests
from tsvllm.deploy.serve.listen import Listen
from tsvllm.deploy.serve.progress import Progress, say
from tsvllm.deploy.serve.torchserve import TorchServe
from tsvllm.engine import vllm_args
from tsvllm.errors import ConfigError, TsvllmError
from tsvllm.system import machine

VERSION = "1.0"
_LAST_REPLIES_S = 5  # for the errors of cut requests to leave; only a stalled reader takes it all
_JSON = "application/json"
_EXAMPLES: dict[str, dict[str, Any]] = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 32},
    "/v1/embeddings": {"input": "Hello"},
    "/v1/rerank": {"query": "a pet", "documents": ["a cat", "a car"]},
    "/classify": {"input": "Hello"},
}


def serve(configs: list[Config], listen: Listen, state: Path, verbose: bool) -> None:
    listen.check()
    _check_names(configs)
    for config in configs:
        model_folder.check_files(config)
    configs = placement.place(configs, machine.gpus())
    settings = listen.properties() | {
        "tsvllm_models": len(configs),
        "max_request_size": min(max(c.limits.max_body_bytes for c in configs), 2**31 - 1),
    }
    if len(configs) > 1:
        _check_options(configs[1:])
    state.mkdir(parents=True, exist_ok=True, mode=0o700)
    with (state / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TsvllmError(f"another server uses {state}; pass --state-dir") from None
        _Run(configs, listen, state, verbose).run(settings)


def _check_names(configs: list[Config]) -> None:
    names = Counter(name for c in configs for name in {*c.served_names, *c.adapters})
    for name, count in (names | Counter(c.name for c in configs)).items():
        if count > 1:
            raise ConfigError(f"two models are named '{name}'; give each a served_model_name")


def _parse(config: Config) -> None:
    vllm_args.parse(config)


def _check_options(configs: list[Config]) -> None:
    """A worker checks its own, but only once the models before it have loaded."""
    # In a child, so that we do not carry vLLM's memory for as long as we run.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        list(child.map(_parse, configs))


class _Stopped(Exception):
    pass


class _Run:
    def __init__(self, configs: list[Config], listen: Listen, state: Path, verbose: bool) -> None:
        self.configs = {config.name: config for config in configs}
        self.listen = listen
        self.state = state
        self.log = state / "logs" / "tsvllm.log"
        self.progress = Progress(self.log, verbose)
        self.admin = Admin(listen.port, next(iter(listen.api_key), None))
        self.signals = 0

    def run(self, settings: dict[str, object]) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._on_signal)
        self.progress.step(f"state and logs: {self.state}")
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
        except _Stopped:
            self._drain()
        finally:
            self.server.stop()

    def _on_signal(self, number: int, frame: object) -> None:
        self.signals += 1

    def _pause(self, seconds: float, loading: bool) -> None:
        time.sleep(seconds)
        self.progress.follow(loading)
        if self.signals:
            raise _Stopped
        if self.server.process.poll() is not None:
            raise TsvllmError(self.server.last_words())

    def _load(self) -> None:
        for name, config in self.configs.items():
            packaging.package(config, self.state / "model_store" / name, name, VERSION)
        while True:
            self._pause(0.05, loading=True)
            with suppress(Unreachable):
                self.admin.status()
                break
        # One at a time: an engine sizes its cache by the memory that is free as it starts.
        for name, config in self.configs.items():
            self.progress.step(f"loading {name}")
            self.admin.register(name)
            while not self._has_loaded(name, config):
                self._pause(0.2, loading=True)
        self.progress.follow(loading=True)

    def _has_loaded(self, name: str, config: Config) -> bool:
        try:
            return has_loaded(self.admin.model(name, VERSION), config)
        except Unreachable:
            return False  # the next pause says why
        except LoadFailed as error:
            raise self.progress.explain(name, error) from None

    def _announce(self, settings: dict[str, object]) -> None:
        listen = self.listen
        ports = f"management {listen.port + 1}, metrics {listen.port + 2}"
        lines = [f"Ready: {listen.url}/v1 ({ports}, gRPC {settings['grpc_inference_port']})"]
        key = ' -H "Authorization: Bearer $VLLM_API_KEY"' if listen.api_key else ""
        for model in self.admin.status()["models"]:
            name = model["names"][0]
            if path := next((path for path in _EXAMPLES if path in model["routes"]), None):
                body = shlex.quote(
                    json.dumps({"model": name, **_EXAMPLES[path]}, ensure_ascii=False)
                )
                lines.append(f"curl {listen.url}{path}{key} -H 'Content-Type: {_JSON}' -d {body}")
            else:
                lines.append(f"curl {listen.url}/v1/models{key}")
        print("\n".join(lines), flush=True)

    def _watch(self) -> None:
        while True:
            self.server.note_descendants()
            for _ in range(10):
                self._pause(0.1, loading=False)
            with suppress(Unreachable):
                workers = [w for model in self.admin.status()["models"] for w in model["workers"]]
                if workers and all(worker["state"] == "gave_up" for worker in workers):
                    raise TsvllmError(f"gave up: {workers[0]['cause']}\nThe log is {self.log}")

    def _drain(self) -> None:
        with suppress(Unreachable):
            models = self.admin.call("POST", "/tsvllm/drain")["models"]
            timeout_s = max((model["drain_timeout_s"] for model in models), default=0)
            if waiting := sum(map(open_requests, models)):
                say(f"Stopping: {waiting} requests get {timeout_s:g} s. Signal again to cut them.")
            self._wait_until_idle(timeout_s, self.signals)
            self.admin.call("POST", "/tsvllm/drain", cut="true")
            self.server.end_workers()
            self._wait_until_idle(_LAST_REPLIES_S, self.signals)

    def _wait_until_idle(self, timeout_s: float, signals: int) -> None:
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline and self.signals == signals:
            time.sleep(0.1)
            status = self.admin.status()
            if not status["unsent"] and not any(map(open_requests, status["models"])):
                return
