"""Builds vLLM's AsyncLLM once, with the first engine. Later engines are started without one."""

import argparse
from collections.abc import Callable
from typing import Any
from unittest import mock

from tsvllm.engine.features import Features
from tsvllm.engine.options import build
from tsvllm.engine.requests.client import StableClient

_FACTORY = "make_async_mp_client"


class NeedsNewWorker(Exception):
    """This vLLM does not let us give an AsyncLLM a second engine."""


class Builder:
    def __init__(self, client: StableClient, features: Features) -> None:
        self._client = client
        self._features = features
        self._make_client: Callable[..., Any] | None = None

    def first(self, args: argparse.Namespace) -> Any:
        """Blocks until an engine has loaded, and returns the AsyncLLM."""
        from vllm.v1.engine.core_client import EngineCoreClient

        make: Any = getattr(EngineCoreClient, _FACTORY, None)

        def make_first(**settings: Any) -> StableClient:
            self._client.latest = make(**settings)
            # A client that is given the renderer warms up the media cache, which is needed only
            # once.
            settings |= {"renderer": None} if "renderer" in settings else {}
            self._make_client = lambda **new: make(**settings | new)
            return self._client

        with mock.patch.object(EngineCoreClient, _FACTORY, make_first, create=True):
            llm = build.start_engine(args)
        if self._make_client is None:
            self._features.turn_off(
                "resume", f"vLLM no longer calls {_FACTORY}, so each new engine needs a new worker"
            )
            # Our client is installed even so, since it tells the engine each request's API key,
            # which fair sharing needs.
            self._client.latest, llm.engine_core = llm.engine_core, self._client
        return llm

    def another(self, args: argparse.Namespace) -> Any:
        """Blocks until an engine has loaded, and returns vLLM's client for it."""
        if self._make_client is None:
            raise NeedsNewWorker
        return self._make_client(vllm_config=build.engine_config(args))
