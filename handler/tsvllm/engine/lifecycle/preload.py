"""Imports vLLM once, for every process that is forked from this one, and says if that is safe."""

import ctypes
import gc
import importlib
import importlib.util
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from tsvllm.engine.options import vllm_args
from tsvllm.system import machine
from tsvllm.system.processes import prepare_title

# Frequent young collections cost more than they free: a request's objects are freed by reference
# counting.
_GC_THRESHOLDS = (50_000, 20, 20)
_MODULES = (
    "vllm.v1.engine.async_llm",
    "vllm.v1.engine.core",
    "vllm.v1.executor.multiproc_executor",
    "vllm.entrypoints.launchers.app",
    "vllm.entrypoints.launchers.api_server.app_state",
    "vllm.model_executor.models.llama",  # it brings the layers that most models are made of
)
START_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"
# These take effect after a fork too. CUDA reads its own when it starts.
_READ_AGAIN = {"CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "PATH", "PYTHONPATH", "PWD"}
_CUDA_NOT_INITIALIZED = 3

# The variables that the import has read, with the values that it left them at.
_read_at_import: dict[str, str | None] = {}
ASKS_FOR_SPAWN = os.environ.get(START_METHOD) == "spawn"


@cache
def import_vllm() -> None:
    gc.set_threshold(*_GC_THRESHOLDS)
    gc.disable()
    try:
        with _noting_variables():
            prepare_title()
            vllm_args.option_names()
            from vllm.platforms import current_platform

            kind = {"cpu": "cpu", "cuda": "gpu"}.get(current_platform.device_name)
            for module in (*_MODULES, f"vllm.v1.worker.{kind}_worker") if kind else ():
                with suppress(ImportError):  # whoever needs it then imports it, or reports it
                    importlib.import_module(module)
    finally:
        gc.freeze()  # a collection would write to each object, and so copy the shared pages
        gc.enable()


@contextmanager
def _noting_variables() -> Iterator[None]:
    names = {"LD_PRELOAD", "OMP_NUM_THREADS"}  # these are read from C
    usual = type(os.environ)

    def note(environment: object, name: str) -> str:
        names.add(os.fsdecode(name))
        return usual.__getitem__(os.environ, name)

    os.environ.__class__ = type(usual.__name__, (usual,), {"__getitem__": note})
    try:
        yield
    finally:
        os.environ.__class__ = usual
        _read_at_import.update({name: os.environ.get(name) for name in names - _READ_AGAIN})


def variables() -> dict[str, str]:
    """The environment variables that the import has read or set, which a worker must keep."""
    return {name: value for name, value in _read_at_import.items() if value is not None}


def changed_variables() -> list[str]:
    """The variables that have changed since the import, which a fork would therefore ignore."""
    return sorted(name for name, value in _read_at_import.items() if os.environ.get(name) != value)


def why_not_fork(idle_threads: int = 0) -> str:
    """Why a fork of this process could not run an engine. It is empty if one could."""
    from vllm.platforms import current_platform
    from vllm.platforms.interface import in_wsl

    if ASKS_FOR_SPAWN:
        return f"{START_METHOD} is set to spawn"
    if current_platform.device_name not in ("cpu", "cuda") or current_platform.is_out_of_tree():
        return f"the platform {current_platform.device_name} is not known to survive a fork"
    if in_wsl():
        return "NVIDIA's libraries do not survive a fork under WSL"
    if threading.active_count() > 1 + idle_threads:
        return f"the thread {threading.enumerate()[-1].name} is running"
    if current_platform.is_cuda() and _has_started_cuda():
        return "CUDA has been started"
    return ""


def _has_started_cuda() -> bool:
    """Asks the driver, since a library can start it without PyTorch's knowledge."""
    with suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_NOT_INITIALIZED
    return False


def why_not_share() -> str:
    """Why workers that get different devices cannot share one import. It is empty if they can."""
    if len({card.name for card in machine.gpus()}) > 1:
        return "the GPUs differ, and vLLM remembers the kind of the first"
    return why_not_fork()


def libraries() -> dict[str, str]:
    """The LD_PRELOAD that vLLM gives the CPU engines that it spawns. A fork must inherit it."""
    given = os.environ.get("LD_PRELOAD", "")
    wanted = [
        ("vllm", "libs/libtcmalloc*.so*", ["libtcmalloc"]),
        ("torch", "lib/libgomp*.so*", ["libomp", "libgomp", "libiomp"]),
    ]
    found = [given] if given else []
    for package, pattern, names in wanted if machine.runs_on_cpu() else ():
        spec = importlib.util.find_spec(package)
        if spec and spec.origin and not any(name in given for name in names):
            found += map(str, sorted(Path(spec.origin).parent.glob(pattern))[:1])
    return {"LD_PRELOAD": ":".join(found)} if found else {}
