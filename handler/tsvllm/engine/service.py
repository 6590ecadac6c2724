"""vLLM's AsyncLLM and its app, which are built once and outlive the engines beneath them."""

import argparse
import copy
import logging
import time
from collections.abc import Callable, Iterable
from typing import Any
from unittest import mock

from prometheus_client import Counter, Histogram

from tsvllm.config import Config
from tsvllm.engine import build
from tsvllm.engine.adapters import Adapters
from tsvllm.engine.app import App
from tsvllm.engine.lifecycle.process import EngineProcess
from tsvllm.engine.lifecycle.supervisor import engine_stopped
from tsvllm.engine.releases import patch
from tsvllm.engine.requests.client import StableClient
from tsvllm.engine.requests.owner import KillsEngines
from tsvllm.engine.requests.records import Record, Records
from tsvllm.errors import RequestError

log = logging.getLogger("tsvllm")

_MODEL = "model_name"
_RESUMED = Counter("tsvllm_resumed", "Requests carried over to a new engine.", [_MODEL])
_GIVEN_UP = Counter("tsvllm_given_up", "Requests that a lost engine ended.", [_MODEL, "reason"])
_PAUSE = Histogram(
    "tsvllm_pause_seconds",
    "From noticing an engine's death until the next one has the open requests.",
    [_MODEL],
    buckets=(0.5, 1, 2, 5, 10, 20, 40, 80, 160, 320),
)


class NeedsNewWorker(Exception):
    """On a release that we do not know, an AsyncLLM cannot be given a second engine."""


class Service:
    def __init__(self, config: Config, args: argparse.Namespace, has_plugin: bool) -> None:
        self.llm: Any = None
        self.app: App | None = None
        self.records = Records()
        self.adapters = Adapters(args, self.records)
        self.on_death: Callable[[], None] = lambda: None
        self.on_app: Callable[[App], None] = lambda app: None
        self._args = self._app_args = args
        self._has_plugin = has_plugin
        self._name = config.served_names[0]
        self._client = StableClient(self.records, lambda: self.on_death())  # noqa: PLW0108
        self._make_client: Callable[..., Any] | None = None
        self._died_at: float | None = None
        _RESUMED.labels(self._name)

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
        args = copy.deepcopy(self._args)
        if self.app is None:
            self._app_args = args  # an engine's config fills in some that the app then reads
            self.llm = self._build_on_stable_client(args) or build.start_engine(args)
            return self._client.latest or self.llm.engine_core
        if self._make_client is None:
            raise NeedsNewWorker
        if args.max_model_len == -1:  # "whatever fits" must not shrink under open requests
            args.max_model_len = self.llm.model_config.max_model_len
        return self._make_client(vllm_config=build.engine_config(args))

    @patch(without="open requests end with their engine, and each new engine needs a new worker")
    def _build_on_stable_client(self, args: argparse.Namespace) -> Any:
        from vllm.v1.engine.core_client import EngineCoreClient

        make = EngineCoreClient.make_async_mp_client

        def make_first(**settings: Any) -> StableClient:
            self._client.latest = make(**settings)
            # Given the renderer, a client warms its media cache up, which is for the first alone.
            self._make_client = lambda **new: make(**settings | new | {"renderer": None})
            return self._client

        with mock.patch.object(EngineCoreClient, "make_async_mp_client", make_first):
            llm = build.start_engine(args)
        self._client.sends_notes = self._has_plugin and _is_all_here(llm.vllm_config)
        if not self._client.sends_notes:
            log.warning(
                "the engine lacks our vLLM plugin: no reply resumes, and no key has a share"
            )
        return llm

    async def build_app(self, engine: EngineProcess) -> None:
        await self.llm.reset_mm_cache()
        tasks = tuple(await self.llm.get_supported_tasks())
        app = App(self._app_args, self.llm, tasks)
        await app.start()
        engine.adapter_ids = {each.lora_int_id for each in app.models.lora_requests.values()}
        self.on_app(app)
        self.app = app

    async def attach(self, engine: EngineProcess) -> None:
        assert self.app is not None
        self._client.latest = engine.client
        await self.adapters.attach(engine, self.app.models)
        if self._died_at is not None:
            _PAUSE.labels(self._name).observe(time.monotonic() - self._died_at)
            _RESUMED.labels(self._name).inc(len({each.owner for each in self.records.all()}))
            self._died_at = None
        if self._make_client:
            await self._client.attach(engine.client)
        self.keep_reading()

    def keep_reading(self) -> None:
        """vLLM's loop over the engine's output ends for good at its first exception."""
        if self.app is None:
            return
        if self._make_client and self.llm.output_handler and self.llm.output_handler.done():
            self.llm.output_handler = None
        self.llm._run_output_handler()

    def detach(self) -> None:
        self._client.detach()
        self.adapters.detach()

    async def engine_died(self) -> None:
        self.detach()
        self._died_at = time.monotonic()
        await self._end(self.records.engine_died(), KillsEngines(), "kills_engines")
        lost = [each for each in self.records.all() if not self._can_resume(each)]
        await self._end(lost, engine_stopped(), "cannot_resume")

    def _can_resume(self, record: Record) -> bool:
        return not record.request.resumable and (self._client.sends_notes or not record.tokens)

    async def fail_all(self, error: RequestError) -> None:
        await self._end(self.records.all(), error, "no_engine")

    async def _end(self, records: Iterable[Record], error: RequestError, reason: str) -> None:
        owners = {record.owner for record in records}
        ids = [each.request.request_id for each in self.records.all() if each.owner in owners]
        for owner in owners:
            _GIVEN_UP.labels(self._name, reason).inc()
            owner.fail(error)
        if ids:
            await self.llm.abort(ids, internal=True)
            await self._client.abort_requests_async(ids)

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


def _is_all_here(vllm_config: Any) -> bool:
    """Processes on other machines are started by others, and do not load our plugin."""
    parallel = vllm_config.parallel_config
    has_all_ranks = parallel.local_engines_only or (
        parallel.data_parallel_size_local == parallel.data_parallel_size
    )
    uses_ray = "ray" in (parallel.distributed_executor_backend, parallel.data_parallel_backend)
    return parallel.nnodes == 1 and has_all_ranks and not uses_ray
