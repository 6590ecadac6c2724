"""Starts and stops the servers of a measurement, all from one config."""

import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib import metadata
from pathlib import Path

from tsvllm.config import Config, dump_config
from tsvllm.engine import vllm_args
from tsvllm.engine.lifecycle import preload
from tsvllm.engine.releases import release
from tsvllm.errors import TsvllmError
from tsvllm.measure import progress
from tsvllm.measure.load.api import Access
from tsvllm.measure.servers.child import Child, free_ports
from tsvllm.measure.servers.targets import EngineAlone, Server, Target

OURS = "tsvllm"
PEERS = ("vllm", "vllm-multi", "vllm-rust", "engine")
_DEVICE_SHARE = 0.9
STARTUP_TIMEOUT_S = 1800
_RUST_ACCESS_LOG = (0, 35)  # the first release on which turning it off was checked


def sharing_device(config: Config, engines: int) -> Config:
    """Lowers an engine's share of the memory until `engines` of them fit side by side."""
    if engines < 2:
        return config
    share = config.engine.get("gpu_memory_utilization")
    if share is None:
        if "kv_cache_memory_bytes" in vllm_args.effective_options(config).keys() - config.engine:
            return config  # a CPU, where the cache has a small fixed size
    elif not isinstance(share, (int, float)) or share * engines <= 1:
        return config
    return config.with_engine(gpu_memory_utilization=round((share or _DEVICE_SHARE) / engines, 3))


def _vllm_serve(config: Config, peer: str) -> list[str]:
    rust = peer == "vllm-rust"
    if rust:  # it refuses what it does not implement, and this default of ours is one such option
        config = config.with_engine(allowed_media_domains=["*"])
    words = vllm_args.command_line(config)
    if not rust or release() >= _RUST_ACCESS_LOG:
        words.append("--disable-uvicorn-access-log")
    if peer == "vllm-multi":
        words.append("--api-server-count=4")
    model = next(word for word in words if word.startswith("--model="))
    words.remove(model)
    has_command = any(metadata.distributions(name="vllm"))
    module = "vllm.entrypoints.cli.main" if has_command else "tsvllm.engine.vllm_serve"
    return ["-m", module, "serve", model.removeprefix("--model="), *words]


class Launcher:
    """Holds the servers' configs, state and logs in a folder, which stays if anything failed."""

    def __init__(
        self, access: Access, timeout_s: float | None = None, more_keys: Sequence[str] = ()
    ) -> None:
        """`timeout_s` is for each start. Our own server also takes `more_keys`."""
        self.access = access
        self._timeout_s = timeout_s or STARTUP_TIMEOUT_S
        self._more_keys = more_keys
        self.keep_logs = False
        self._folder: Path | None = None
        self._started = 0
        self._ports: set[int] = set()

    def __enter__(self) -> "Launcher":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._folder is None:
            return
        if self.keep_logs or (kind and issubclass(kind, Exception)):
            progress.say(f"The servers' logs are in {self._folder}")
        else:
            shutil.rmtree(self._folder, ignore_errors=True)

    def child(self, name: str, config: Config, module: str) -> Child:
        """Runs a module of ours that takes a config's path and talks through `pipe`."""
        place = self._place(name, config)
        return self._spawn(name, ["-m", module, f"{place}.yaml"], place, piped=True)

    def _place(self, name: str, config: Config) -> Path:
        self._folder = self._folder or Path(tempfile.mkdtemp(prefix="tsvllm-measure-"))
        self._started += 1
        place = self._folder / f"{self._started}-{name}"
        place.with_suffix(".yaml").write_text(dump_config(config.with_full_paths()), "utf-8")
        return place

    def _spawn(self, name: str, arguments: list[str], place: Path, piped: bool = False) -> Child:
        kind = name.partition("+")[0]
        env = dict(os.environ, VLLM_USE_RUST_FRONTEND=str(int(kind == "vllm-rust")))
        if not preload.ASKS_FOR_SPAWN:  # our own import of vLLM may have set it since
            env.pop(preload.START_METHOD, None)
        if self.access.key:
            env["VLLM_API_KEY"] = ",".join(
                [self.access.key, *(self._more_keys if name == OURS else ())]
            )
        part = "launcher" if kind in (OURS, "vllm-multi", "vllm-rust") else "front end"
        return Child([sys.executable, *arguments], env, place.with_suffix(".log"), part, piped)

    def _begin(self, name: str, config: Config) -> Target:
        if name == "engine":
            child = self.child(name, config, "tsvllm.measure.servers.engine_alone")
            return EngineAlone(name, self.access, child)
        place = self._place(name, config)
        port = free_ports(3, self._ports)
        address = ["--host", "127.0.0.1", "--port", str(port)]
        ours = ["-m", "tsvllm", "serve", f"{place}.yaml", "--state-dir", str(place)]
        serve = ours if name == OURS else _vllm_serve(config, name.partition("+")[0])
        child = self._spawn(name, serve + address, place)
        return Server(name, f"http://127.0.0.1:{port}", self.access, child)

    @contextmanager
    def running(
        self,
        names: Sequence[str],
        config: Config,
        timeout_s: float | None = None,
        own: Mapping[str, Config] = {},
    ) -> Iterator[tuple[list[Target], dict[str, str]]]:
        """Gives the servers that started, and why each of the others did not.

        A name such as "vllm+tuned" is a second server of its kind, and may have its `own` config.
        """
        # An engine sizes its cache from the free memory, which another's start would upset.
        together = "kv_cache_memory_bytes" in config.engine
        started: list[Target] = []
        failures: dict[str, str] = {}
        try:
            for group in [names] if together else [[name] for name in names]:
                if OURS in failures:
                    break
                for name in group:
                    progress.say(f"Starting {name}")
                    started.append(self._begin(name, own.get(name, config)))
                failures |= self._wait(
                    started[len(started) - len(group) :], timeout_s or self._timeout_s
                )
            yield [target for target in started if target.name not in failures], failures
        finally:
            stop([target.child for target in started if target.child])

    def _wait(self, starting: list[Target], timeout_s: float) -> dict[str, str]:
        failures = {}
        while starting:
            time.sleep(0.1)
            for target in list(starting):
                assert target.child is not None
                waited_s = time.monotonic() - target.child.started
                try:
                    if not target.ready():
                        if waited_s > timeout_s:
                            raise TsvllmError(f"not ready after {timeout_s:.0f} s")
                        progress.status(f"Waiting for {target.name}: {waited_s:.0f} s")
                        continue
                    target.startup_s = waited_s
                    progress.say(f"{target.name} is ready after {waited_s:.0f} s")
                except TsvllmError as error:
                    self.keep_logs = True
                    failures[target.name] = str(error)
                    progress.say(f"{target.name} did not start: {error}")
                    stop([target.child])
                starting.remove(target)
        return failures


def stop(children: Sequence[Child]) -> None:
    with ExitStack() as stack:  # a second Ctrl-C must not leave the rest running
        for child in children:
            stack.callback(child.stop)
            child.ask_to_stop()
