"""vLLM's AsyncLLM and its app, which are built once and outlive the engines beneath them."""

import argparse
import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from unittest import mock

from tsvllm.config import Config
from tsvllm.engine.adapters import Adapters
from tsvllm.engine.app import App
from tsvllm.engine.checks import engine as engine_checks
from tsvllm.engine.checks import fast_path as fast_path_check
from tsvllm.engine.checks import usage as usage_check
from tsvllm.engine.checks.passed import PassedChecks
from tsvllm.engine.fast_path.service import FastPath, why_not_for
from tsvllm.engine.features import Features
from tsvllm.engine.lifecycle.drafts import Drafts
from tsvllm.engine.lifecycle.host_cache import HostCache
from tsvllm.engine.lifecycle.process import EngineLost, EngineProcess
from tsvllm.engine.options import build
from tsvllm.engine.parsers import reasoning, tools
from tsvllm.engine.parsers.app import Paths, WithTools, may_call_tools
from tsvllm.engine.requests.keeper import Keeper
from tsvllm.errors import RequestError

_CLIENT_FACTORY = "make_async_mp_client"


class NeedsNewWorker(Exception):
    """This vLLM does not let us give an AsyncLLM a second engine."""


class Service:
    def __init__(self, config: Config, args: argparse.Namespace) -> None:
        self.llm: Any = None
        self.app: App | None = None
        self.fast: FastPath | None = None
        self.features = Features()
        self.host_cache = HostCache(args, self.features)
        self.drafts = Drafts(config, self.features)
        self.requests = Keeper(config.served_names[0], self.features)
        self.records = self.requests.records
        self.adapters = Adapters(args, self.records)
        self._config = config
        self._args = self._app_args = args
        self._make_client: Callable[..., Any] | None = None
        self._with_tools: WithTools | None = None
        self._found_reasoning_parser = False
        self._passed = PassedChecks(config)

    @property
    def open(self) -> int:
        return len(self.records)

    @property
    def ranks(self) -> int:
        """How many data-parallel engines, each with a KV cache of its own, a request may pick."""
        parallel = self.llm.vllm_config.parallel_config if self.app else None
        return 1 if not parallel or parallel.local_engines_only else parallel.data_parallel_size

    def start_engine(self) -> Any:
        """Blocks until an engine has loaded, and returns vLLM's client for it."""
        if self.app is None and reasoning.is_left_to_us(self._config, self._args):
            self._found_reasoning_parser = reasoning.add_parser(self._args)
        args = copy.deepcopy(self._args)
        self.drafts.add_to(args)
        if self.app is None:
            return self._start_first_engine(args)
        if self._make_client is None:
            raise NeedsNewWorker
        if args.max_model_len == -1:  # "whatever fits" must not shrink under open requests
            args.max_model_len = self.llm.model_config.max_model_len
        return self._make_client(vllm_config=build.engine_config(args))

    def _start_first_engine(self, args: argparse.Namespace) -> Any:
        """Builds the AsyncLLM around our StableClient, and notes how vLLM made its own client."""
        from vllm.v1.engine.core_client import EngineCoreClient

        stable = self.requests.client
        make: Any = getattr(EngineCoreClient, _CLIENT_FACTORY, None)

        def make_first(**settings: Any) -> Any:
            stable.latest = make(**settings)
            # Given the renderer, a client warms up the media cache, which is needed only once.
            settings |= {"renderer": None} if "renderer" in settings else {}
            self._make_client = lambda **new: make(**settings | new)
            return stable

        self._app_args = args  # an engine's config fills in some that the app then reads
        with mock.patch.object(EngineCoreClient, _CLIENT_FACTORY, make_first, create=True):
            self.llm = build.start_engine(args)
        if self._make_client is None:
            why = f"vLLM no longer calls {_CLIENT_FACTORY}, so each new engine needs a new worker"
            self.features.turn_off("resume", why)
            # Fair sharing still needs our client, which tells the engine each request's API key.
            stable.latest, self.llm.engine_core = self.llm.engine_core, stable
        return stable.latest

    async def build_app(self, engine: EngineProcess) -> None:
        await engine_checks.ask_engine(self.features, engine)
        await self.llm.reset_mm_cache()
        tasks = tuple(await self.llm.get_supported_tasks())
        app = App(self._app_args, self.llm, tasks)
        await app.start()
        engine.adapter_ids = {each.lora_int_id for each in app.models.lora_requests.values()}
        if self._args.enable_lora:
            self.adapters.keep_caches_apart(self.llm)
        if self._found_reasoning_parser:
            reasoning.constrain_raw_prompts_at_once(self.llm)
        with self.features.checking("usage"):
            await usage_check.check(self.llm)
        self.fast = await self._checked_fast_path(app)
        if "generate" in tasks and tools.is_left_to_us(self._config):
            self._with_tools = WithTools(Paths(app.fastapi, self.fast), self.llm, tasks)
        self.app = app

    async def _checked_fast_path(self, app: App) -> FastPath | None:
        with self.features.checking("fast_path"):
            if reason := why_not_for(self._config, app, self.llm):
                self.features.leave_off("fast_path", reason)
                return None
            fast = FastPath(app.fastapi, self.llm, self._config.served_names[0])
            if "fast_path" not in self._passed:
                await fast_path_check.check(fast, app.fastapi, self.llm)
                self._passed.add("fast_path")
            fast.install()
            return fast
        return None

    async def paths_for(self, payload: object) -> Paths:
        assert self.app is not None
        if self._with_tools and may_call_tools(payload):
            return await self._with_tools.paths()
        return Paths(self.app.fastapi, self.fast)

    async def attach(self, engine: EngineProcess) -> None:
        assert self.app is not None
        self.requests.client.latest = engine.client
        with suppress(EngineLost):  # the supervisor will see that too
            await engine_checks.ask_engine(self.features, engine)
            await self.host_cache.start(engine, self.llm.vllm_config)
            await self.drafts.start(engine)
            await engine_checks.run_trials(self.features, engine, self.llm, self._passed)
            # This tells the engine which features have failed their checks.
            await engine_checks.ask_engine(self.features, engine)
        await self.adapters.attach(engine, self.app.models)
        await self.requests.attach(self.llm)

    def detach(self) -> None:
        self.requests.client.detach()
        self.adapters.detach()

    async def engine_died(self) -> None:
        self.adapters.detach()
        await self.requests.engine_died()

    async def fail_all(self, error: RequestError) -> None:
        await self.requests.fail_all(error)

    def settings(self) -> dict[str, Any] | None:
        """What vLLM made of the config."""
        if self.app is None:
            return None
        config = self.llm.vllm_config
        return {
            "tasks": self.app.tasks,
            "dtype": str(config.model_config.dtype).removeprefix("torch."),
            "max_model_len": config.model_config.max_model_len,
            "max_num_seqs": config.scheduler_config.max_num_seqs,
            "max_num_batched_tokens": config.scheduler_config.max_num_batched_tokens,
            "enable_prefix_caching": config.cache_config.enable_prefix_caching,
        }
