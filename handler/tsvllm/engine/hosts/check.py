"""Finds what would keep a cluster from running our engines, before anything loads."""

import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import tsvllm
from tsvllm.config import Config
from tsvllm.engine.options.releases import installed_vllm
from tsvllm.errors import ConfigError
from tsvllm.system.processes import call_in_child

ADDRESS_VARIABLE = "TSVLLM_RAY_ADDRESS"
_CONNECT_TIMEOUT_S = 5
_CHECK_TIMEOUT_S = 120
MACHINE_TIMEOUT_S = 60


class Requirements(NamedTuple):
    """The packages' versions and the folders that every machine must share with the head."""

    versions: dict[str, str | None]
    folders: list[str]

    @classmethod
    def of(cls, configs: Iterable[Config]) -> "Requirements":
        paths = [
            path
            for config in configs
            for path in (config.model, *config.with_full_paths().adapters.values())
        ]
        versions = {"vLLM": installed_vllm(), "tsvllm": tsvllm.__version__}
        return cls(versions, sorted({path for path in paths if Path(path).is_absolute()}))

    def inspector(self, variable: str = "") -> Callable[[], tuple[str, str, str]]:
        """A function that gives a machine's name, its problem if any, and its value of `variable`.

        Ray sends a nested function as code, so it also runs where tsvllm is missing.
        """
        versions, folders = self

        def inspect() -> tuple[str, str, str]:
            name = socket.gethostname()
            try:
                import tsvllm.engine.options.releases as there
            except ImportError:
                return name, f"{name} has no tsvllm in the Python that Ray was started with", ""
            found = {"vLLM": there.installed_vllm(), "tsvllm": sys.modules["tsvllm"].__version__}
            problems = [
                f"{name} has {f'{package} {found[package]}' if found[package] else f'no {package}'}"
                f", and the head has {version}"
                for package, version in versions.items()
                if found[package] != version
            ]
            problems += [f"{name} lacks {each}" for each in folders if not Path(each).exists()]
            return name, "; ".join(problems), os.environ.get(variable, "")

        return inspect

    def check_machines(self) -> None:
        """Call this in a process that has joined the cluster. Raises ConfigError."""
        import ray

        inspect = ray.remote(self.inspector())
        asked = {
            inspect.options(**on_machine(node["NodeID"])).remote(): node["NodeManagerHostname"]
            for node in ray.nodes()
            if node["Alive"]
        }
        # A silent machine is no reason to refuse: it gets no engine until it answers.
        answered, _ = ray.wait(list(asked), num_returns=len(asked), timeout=MACHINE_TIMEOUT_S)
        problems = []
        for answer in answered:
            try:
                problems.append(ray.get(answer)[1])
            except ray.exceptions.RayTaskError as error:
                problems.append(f"{asked[answer]} could not be checked: {error.cause!r}")
            except ray.exceptions.RayError:
                continue
        if any(problems):
            raise ConfigError("; ".join(sorted(filter(None, problems))))


def check_cluster(address: str, configs: Iterable[Config]) -> None:
    """Raises ConfigError with every problem. It blocks for some seconds, and imports no Ray."""
    in_driver(address, Requirements.of(configs).check_machines)


def in_driver(address: str, function: Callable[[], None]) -> None:
    """Runs a picklable function in a child that has joined the cluster. Raises its ConfigError."""
    try:
        call_in_child(partial(_as_driver, address, function), _CHECK_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise ConfigError(f"Ray at {address} did not answer in {_CHECK_TIMEOUT_S} s") from None
    except ChildProcessError as error:
        raise ConfigError(f"the check of Ray at {address} crashed: {error}") from None


def connect(address: str) -> Any:
    """Joins the cluster as a driver, and returns the `ray` module. Raises ConfigError."""
    try:
        import ray
    except ImportError:
        raise ConfigError("--ray needs Ray: pip install 'tsvllm[ray]'") from None
    if address != "auto":
        _reach(address)
    try:
        ray.init(address, log_to_driver=False, logging_level="ERROR")
    except Exception as error:
        said = " ".join(str(error).split())[:400]
        if "authentication" in f"{type(error).__name__} {said}".lower():
            advice = "Set RAY_AUTH_MODE and RAY_AUTH_TOKEN as they are for `ray start`"
            raise ConfigError(f"Ray at {address} did not accept our token. {advice}.") from None
        advice = "`ray start` must have been run on this machine too"
        raise ConfigError(f"cannot join Ray at {address} ({advice}): {said}") from None
    return ray


def _reach(address: str) -> None:
    """Fails at once on a wrong address, which Ray itself would go on trying for minutes."""
    host, _, port = address.rpartition(":")
    if not host or not port.isdigit() or int(port) > 65535 or "/" in host:
        raise ConfigError(
            f"--ray takes HOST:PORT, as `ray start` prints it, or auto: not {address}"
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_S).close()
    except OSError as error:
        raise ConfigError(f"Ray is not reachable at {address}: {error.strerror or error}") from None


def on_machine(node: str) -> dict[str, Any]:
    """Ray's options for something small that must run on this machine."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


def _as_driver(address: str, function: Callable[[], None]) -> None:
    connect(address)
    function()
