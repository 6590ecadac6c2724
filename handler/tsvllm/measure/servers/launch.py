"""Starts and stops the servers of a measurement, all from one config."""

import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib import metadata, util
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from tsvllm.config import Config, dump_config
from tsvllm.engine.lifecycle import preload
from tsvllm.engine.options import vllm_args
from tsvllm.errors import TsvllmError
from tsvllm.measure import progress
from tsvllm.measure.load.client import Access
from tsvllm.measure.servers.child import Child, StartFailed, stop
from tsvllm.measure.servers.targets import Server, Target

OURS = "tsvllm"
PEERS = ("vllm", "vllm-multi", "vllm-rust", "engine")
STARTUP_TIMEOUT_S = 1800
_DEVICE_SHARE = 0.9


def sharing_device(config: Config, engines: int) -> Config:
    """Lowers an engine's share of the memory until `engines` of them fit side by side."""
    if engines < 2:
        return config
    share = config.engine.get("gpu_memory_utilization")
    if share is None:
        if "kv_cache_memory_bytes" in vllm_args.effective_options(config).keys() - config.engine:
            return config  # this is a CPU, on which we give the cache a small fixed size
    elif not isinstance(share, (int, float)) or share * engines <= 1:
        return config
    return config.with_engine(gpu_memory_utilization=round((share or _DEVICE_SHARE) / engines, 3))


def vllm_serve(config: Config, peer: str = "vllm") -> list[str]:
    """The command that serves this config's engine with one of vLLM's own front ends."""
    if peer == "vllm-rust":  # it refuses options that it lacks, and this default of ours is one
        config = config.with_engine(allowed_media_domains=["*"])
    words = vllm_args.command_line(config)
    if peer != "vllm-rust" or _rust_has_access_log():
        words.append("--disable-uvicorn-access-log")
    if peer == "vllm-multi":
        words.append("--api-server-count=4")
    model = next(word for word in words if word.startswith("--model="))
    words.remove(model)
    has_command = any(metadata.distributions(name="vllm"))
    module = "vllm.entrypoints.cli.main" if has_command else "tsvllm.engine.vllm_serve"
    return [sys.executable, "-m", module, "serve", model.removeprefix("--model="), *words]


def _rust_has_access_log() -> bool:
    with suppress(OSError):
        program = Path(getattr(util.find_spec("vllm"), "origin", "vllm")).with_name("vllm-rs")
        usage = subprocess.run([program, "serve", "-h"], capture_output=True, check=False).stdout
        return b"--disable-access-log [" in usage
    return False


class Launcher:
    """Holds the servers' configs, state and logs in a folder, which stays if anything failed."""

    def __init__(self, access: Access, timeout_s: float | None = None) -> None:
        self.keep_logs = False
        self._access = access
        self._timeout_s = timeout_s or STARTUP_TIMEOUT_S
        self._folder = Path(tempfile.mkdtemp(prefix="tsvllm-measure-"))
        self._children: list[Child] = []
        # A server binds its port long after we chose it, so these lie below those that the system
        # gives to clients. tsvllm also takes the two ports after its own.
        self._ports = iter(random.sample(range(21000, 32000, 3), 3000))

    def __enter__(self) -> "Launcher":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.stop()
        has_failed = self.keep_logs or (kind and issubclass(kind, Exception))
        if has_failed and any(self._folder.iterdir()):
            progress.say(f"The servers' logs are in {self._folder}")
        else:
            shutil.rmtree(self._folder, ignore_errors=True)

    def stop(self) -> None:
        stop(self._children)
        self._children.clear()

    def start(
        self, names: Sequence[str], config: Config | None, timeout_s: float | None = None
    ) -> list[Target]:
        """Stops what ran before, and starts these. A URL stands for a server that is running.

        A server that does not start has an `error`. If that is ours, no more are started.
        """
        self.stop()
        targets: dict[str, Target] = {}
        own_host = urlsplit(names[0]).hostname or "127.0.0.1"
        for url in (name for name in names if "://" in name):
            is_withheld = self._access.is_key_implicit and urlsplit(url).hostname != own_host
            access = replace(self._access, key=None) if is_withheld else self._access
            targets[url] = Server(url, url, access)
            targets[url].is_ready()
        others = [name for name in names if name not in targets]
        # An engine sizes its cache from the free memory, which another's start would upset.
        together = config and "kv_cache_memory_bytes" in config.engine
        for group in [others] if together else [[name] for name in others]:
            assert config is not None
            if not (OURS in targets and targets[OURS].error):
                targets |= {name: self._begin(name, config) for name in group}
                self._wait([targets[name] for name in group], timeout_s or self._timeout_s)
        return [targets[name] for name in names if name in targets]

    def start_one(self, name: str, config: Config | None, timeout_s: float | None = None) -> Any:
        """As `start`, for one target without which the caller cannot go on."""
        [target] = self.start([name], config, timeout_s)
        if target.error:
            raise StartFailed(target.error)
        return target

    def _begin(self, name: str, config: Config) -> Target:
        progress.say(f"Starting {name}")
        folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=self._folder))
        file, port = str(folder / "config.yaml"), next(filter(_is_free, self._ports))
        env = dict(os.environ, VLLM_USE_RUST_FRONTEND=str(int(name == "vllm-rust")))
        if isinstance(token := config.engine.get("hf_token"), str):  # `ps` shows a command line
            env["HF_TOKEN"], config = token, config.with_engine(hf_token=True)
        Path(file).write_text(dump_config(config.with_full_paths()), "utf-8")
        if not preload.ASKS_FOR_SPAWN:  # then it was our own import of vLLM that set this variable
            env.pop(preload.START_METHOD, None)
        if self._access.key:
            env["VLLM_API_KEY"] = self._access.key
        if is_helper := name in ("engine", "transformers"):
            command = [sys.executable, "-m", "tsvllm.measure.servers.helper", name, file]
        else:
            ours = [sys.executable, "-m", "tsvllm", "serve", file, f"--state-dir={folder}/state"]
            command = ours if name == OURS else vllm_serve(config, name)
            command += ["--host", "127.0.0.1", "--port", str(port)]
        # What the report calls the process that we start. Its descendants are known by their names.
        part = "launcher" if name in (OURS, "vllm-multi", "vllm-rust") else "front end"
        self._children.append(child := Child(command, env, folder / "output.log", part))
        if is_helper:
            return Target(name, self._access, child)
        return Server(name, f"http://127.0.0.1:{port}", self._access, child)

    def _wait(self, targets: list[Target], timeout_s: float) -> None:
        while starting := [each for each in targets if not (each.startup_s or each.error)]:
            time.sleep(0.1)
            for target in starting:
                assert target.child is not None
                waited_s = time.monotonic() - target.child.started
                progress.status(f"Waiting for {target.name}: {waited_s:.0f} s")
                try:
                    if target.is_ready():
                        target.startup_s = waited_s
                        progress.say(f"{target.name} is ready after {waited_s:.0f} s")
                    elif waited_s > timeout_s:
                        raise TsvllmError(f"not ready after {timeout_s:.0f} s")
                except TsvllmError as error:
                    self.keep_logs, target.error = True, str(error)
                    progress.say(f"{target.name} did not start: {error}")
                    stop([target.child])


def _is_free(port: int) -> bool:
    with suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False
