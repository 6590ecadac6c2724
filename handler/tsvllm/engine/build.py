"""Builds vLLM's engine and app as `vllm serve` does. vLLM's start-up internals stay in here."""

import argparse
import asyncio
import gc
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from types import SimpleNamespace
from typing import Any

import psutil
from prometheus_client import REGISTRY

from tsvllm.config import Config
from tsvllm.engine import vllm_args
from tsvllm.system import cores
from tsvllm.system.processes import kill_all, wait_until_gone
from tsvllm.worker.process import guardian as keeper

_STOP_TIMEOUT_S = 30
# One thread for good: a child can be tied to the life of the thread that started it.
_BUILDER = ThreadPoolExecutor(1, "engine-builder")


def engine_arguments(config: Config) -> argparse.Namespace:
    """Readies this process for an engine, and returns vLLM's parsed arguments."""
    # Keys are checked before vLLM sees a request, and a redirect could leave the allowed domains.
    os.environ.pop("VLLM_API_KEY", None)
    os.environ.setdefault("VLLM_MEDIA_URL_ALLOW_REDIRECTS", "0")
    args = vllm_args.parse(config)
    if configure_logging := vllm_args.vllm_function("configure_logging_from_args"):
        configure_logging(args)
    return args


def start_engine(args: argparse.Namespace) -> Any:
    """Starts an AsyncLLMEngine and blocks until it has loaded. Any one loop may then use it."""
    from vllm import AsyncEngineArgs, AsyncLLMEngine
    from vllm.usage.usage_lib import UsageContext

    engine_args = AsyncEngineArgs.from_cli_args(args)
    if propagate := vllm_args.vllm_function("propagate_flash_late_interaction"):
        propagate(args, engine_args)
    usage = UsageContext.OPENAI_API_SERVER
    return AsyncLLMEngine.from_vllm_config(
        vllm_config=engine_args.create_engine_config(usage_context=usage),
        usage_context=usage,
        enable_log_requests=engine_args.enable_log_requests,
        aggregate_engine_logging=engine_args.aggregate_engine_logging,
        disable_log_stats=engine_args.disable_log_stats,
    )


class Service:
    """One life of the engine, with vLLM's app around it."""

    def __init__(self) -> None:
        self.engine: Any = None
        self.app: Any = None
        self.tasks: tuple[str, ...] = ()
        self._lifespan = AsyncExitStack()
        self._processes: set[psutil.Process] = set()
        self._others = set(psutil.Process().children(recursive=True))
        # Counted from the first look: requests may be waiting as soon as a long load ends.
        self._last_progress: float | None = None

    async def start(self, args: argparse.Namespace) -> None:
        from vllm.entrypoints.launchers.api_server.app_state import init_app_state
        from vllm.entrypoints.launchers.app import build_app
        from vllm.platforms import current_platform

        try:
            loop = asyncio.get_running_loop()
            self.engine = await loop.run_in_executor(_BUILDER, start_engine, args)
        finally:
            self._processes = self._new_processes()
        self._watch_progress()
        await self.engine.reset_mm_cache()
        self.tasks = tuple(await self.engine.get_supported_tasks())
        self.app = build_app(args, self.tasks, self.engine.model_config)
        await init_app_state(self.engine, self.app.state, args, self.tasks)
        # vLLM's error handler tells uvicorn to exit when the engine dies.
        self.app.state.server = SimpleNamespace(should_exit=False)
        self.app.middleware_stack = self.app.build_middleware_stack()
        _drop_http_metrics()
        await self._lifespan.enter_async_context(self.app.router.lifespan_context(self.app))
        if current_platform.is_cpu():
            cores.avoid_those_of(self._processes)

    def _new_processes(self) -> set[psutil.Process]:
        found = set()
        for child in set(psutil.Process().children(recursive=True)) - self._others:
            with suppress(psutil.Error):
                # Python's resource tracker and our keeper serve later engines too.
                command = " ".join(child.cmdline())
                if "resource_tracker" not in command and keeper.__file__ not in command:
                    found.add(child)
        return found

    def _watch_progress(self) -> None:
        next_output = self.engine.engine_core.get_output_async

        async def next_output_noted() -> Any:
            output = await next_output()
            self._last_progress = time.monotonic()
            return output

        self.engine.engine_core.get_output_async = next_output_noted

    @property
    def model_names(self) -> list[str]:
        """Every name that a request's `model` may have: aliases, then adapters."""
        models = self.app.state.openai_serving_models
        return [path.name for path in models.base_model_paths] + list(models.lora_requests)

    @property
    def ranks(self) -> int:
        """How many data-parallel engines, each with a KV cache of its own, a request may pick."""
        parallel = self.engine.vllm_config.parallel_config
        return 1 if parallel.local_engines_only else parallel.data_parallel_size

    def find_route(self, method: str, path: str) -> Any:
        """FastAPI's route, or None: vLLM adds only those that the model can serve."""
        scope = {"type": "http", "method": method, "path": path, "root_path": "", "headers": []}
        found = (route for route in self.app.routes if route.matches(dict(scope))[0].name == "FULL")
        return next(found, None)

    def settings(self) -> dict[str, Any]:
        """What vLLM made of the config."""
        config = self.engine.vllm_config
        return {
            "tasks": self.tasks,
            "dtype": str(config.model_config.dtype).removeprefix("torch."),
            "max_model_len": config.model_config.max_model_len,
            "max_num_seqs": config.scheduler_config.max_num_seqs,
            "max_num_batched_tokens": config.scheduler_config.max_num_batched_tokens,
            "enable_prefix_caching": config.cache_config.enable_prefix_caching,
        }

    def fault(self, stall_s: float) -> str | None:
        """Why the engine counts as dead, if it does. Call this often."""
        if self.engine.errored:
            return "the engine's process exited"
        now = time.monotonic()
        has_work = self.engine.output_processor.has_unfinished_requests()
        if self._last_progress is None or not has_work:
            self._last_progress = now
        elif now - self._last_progress > stall_s:
            return f"the engine made no progress for {stall_s:g} s (limits.engine_stall_s)"
        return None

    async def stop(self) -> None:
        """Frees the device. A hung engine ignores a polite request, so it gets none."""
        processes = self._processes | self._new_processes()
        kill_all(processes)
        with suppress(Exception):
            await self._lifespan.aclose()
        if self.engine is not None:
            with suppress(Exception):
                await asyncio.to_thread(self.engine.shutdown)
        await asyncio.to_thread(wait_until_gone, processes, _STOP_TIMEOUT_S)
        gc.unfreeze()  # vLLM froze the heap, this engine included


def _drop_http_metrics() -> None:
    """vLLM's `http_*` series would miss every request on the fast path; ours replace them."""
    for collector, names in list(REGISTRY._collector_to_names.items()):
        if any(name.startswith("http_") for name in names):
            REGISTRY.unregister(collector)
