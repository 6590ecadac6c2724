"""Has a fork server make the processes that vLLM would spawn, which would each import it again.

A worker keeps a copy of itself, from before it had threads, as the server for its engines. An
engine does the same for its own workers. So each process is a descendant of the one that asked.
"""

import ctypes
import io
import logging
import os
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing import popen_forkserver, reduction, resource_tracker, spawn, util
from multiprocessing.context import SpawnProcess, set_spawning_popen
from typing import Any

from setproctitle import setproctitle

from tsvllm.engine.inside import plugin
from tsvllm.engine.lifecycle import preload, startup_plan
from tsvllm.system import forks, numa
from tsvllm.system.processes import FORK_SERVER

log = logging.getLogger("tsvllm")

_OMP_PAUSE_HARD = 2
# To bind a child to a NUMA node, vLLM has `multiprocessing` run a script in place of Python. That
# script passes this variable to `numactl`.
_NUMACTL_ARGUMENTS = "_VLLM_INTERNAL_NUMACTL_ARGS"
_spawn = SpawnProcess._Popen
_server: socket.socket | None = None


def start_fork_server() -> None:
    """Forks the server for this process's children. vLLM must be imported, and nothing started."""
    global _server  # noqa: PLW0603 - multiprocessing has one way to spawn for the whole process
    with suppress(OSError, AttributeError):
        # A fork would wait for ever for the idle threads that OpenMP keeps.
        ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all(_OMP_PAUSE_HARD)
    setproctitle(f"{FORK_SERVER} for engines")
    _server = forks.fork_a_server()
    setproctitle(" ".join(sys.orig_argv))


def enable(idle_threads: int = 0) -> None:
    """Imports vLLM, and forks its processes from now on. Where that is unsafe, the log says so."""
    preload.import_vllm()
    if changed := preload.changed_variables():
        reason = f"{', '.join(changed)} changed after vLLM was imported"
    else:
        reason = "" if _server else preload.why_not_fork(idle_threads)
    if reason:
        _say_spawned(reason)
        return
    if _server is None:
        start_fork_server()
    _replace_spawning()


def _say_spawned(reason: object) -> None:
    log.warning("engines are spawned and not forked, so each imports vLLM again: %s", reason)


def _replace_spawning() -> None:
    from vllm.model_executor.models import registry

    SpawnProcess._Popen = staticmethod(_fork_or_spawn)  # type: ignore[assignment]
    if usual := getattr(registry, "_run_in_subprocess", None):
        registry._run_in_subprocess = partial(_inspect_model, usual)


def _inspect_model(usual: Callable[..., Any], function: Callable[[], Any]) -> Any:
    import cloudpickle  # type: ignore[import-untyped]

    assert _server is not None
    with suppress(forks.NoFork):
        return forks.call(_server, cloudpickle.dumps(function))
    return usual(function)


def _fork_or_spawn(process: Any) -> Any:
    if not getattr(process._target, "__module__", "").startswith("vllm."):
        return _spawn(process)  # a user's hook is starting this process
    if _is_python_replaced() and not numa.can_bind(os.environ.get(_NUMACTL_ARGUMENTS, "")):
        _say_spawned(f"vLLM runs them through {os.fsdecode(spawn.get_executable())}")
        return _spawn(process)
    try:
        return _ForkedProcess(process)
    except forks.NoFork as error:
        _say_spawned(error)
        return _spawn(process)


def _is_python_replaced() -> bool:
    return os.fsdecode(spawn.get_executable()) != sys.executable


class _ForkedProcess(popen_forkserver.Popen):
    """What `multiprocessing` holds of a child. The arguments travel as to a spawned one."""

    def _launch(self, process: Any) -> None:
        assert _server is not None
        self._fds = [resource_tracker.getfd() or 0]
        pickled = io.BytesIO()
        set_spawning_popen(self)
        try:
            reduction.dump(process, pickled)
        finally:
            set_spawning_popen(None)
        self._fork = forks.Fork(
            _server,
            f"{__name__}:_run",
            pickled.getvalue(),
            dict(os.environ),
            {"sys_path": sys.path, "dir": os.getcwd()},  # noqa: PTH109
            os.environ[_NUMACTL_ARGUMENTS] if _is_python_replaced() else "",
            files=self._fds,
        )
        self.pid, self.sentinel = self._fork.pid, self._fork.fileno()
        self.finalizer = util.Finalize(self, self._fork.close)

    def poll(self, flag: int = os.WNOHANG) -> int | None:
        self.returncode = self._fork.exit_code(0 if flag == os.WNOHANG else None)
        return self.returncode


def _run(
    pickled: bytes,
    environment: dict[str, str],
    preparation: dict[str, Any],
    numactl_arguments: str,
    files: list[int],
) -> int:
    if numactl_arguments:
        numa.bind(numactl_arguments)
    os.environ.clear()
    os.environ.update(environment)
    spawn.prepare(preparation)
    resource_tracker._resource_tracker._fd = files[0]  # type: ignore[attr-defined]
    popen_forkserver.forkserver._forkserver._inherited_fds = files  # type: ignore[attr-defined]
    process = reduction.ForkingPickler.loads(pickled)
    if process.name.startswith("EngineCore"):
        start_fork_server()
        _replace_spawning()
    prepare_engine_process()
    return process._bootstrap(parent_sentinel=None)


def prepare_engine_process() -> None:
    _bind_threads()
    plugin.register()  # vLLM loaded its plugins before there was an engine, and ours did nothing
    startup_plan.enable()


def _bind_threads() -> None:
    """OpenMP read its variables when it was loaded, which was before vLLM set them."""
    import torch

    if cores := os.environ.get("GOMP_CPU_AFFINITY", "").split():
        # A value with ranges is the user's, which OpenMP applied when it was loaded.
        with suppress(ValueError):
            os.sched_setaffinity(0, map(int, cores))
    threads = os.environ.get("OMP_NUM_THREADS", "")
    if threads.isdigit() and int(threads) != torch.get_num_threads():
        torch.set_num_threads(int(threads))
