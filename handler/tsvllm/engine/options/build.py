"""Builds vLLM's engine from a config, as `vllm serve` does."""

import argparse
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tsvllm.config import Config
from tsvllm.engine.options import vllm_args
from tsvllm.errors import TsvllmError


def engine_arguments(config: Config) -> argparse.Namespace:
    """Readies this process for an engine, and returns vLLM's parsed arguments."""
    # Keys are checked before vLLM sees a request, and a redirect could leave the allowed domains.
    os.environ.pop("VLLM_API_KEY", None)
    os.environ.setdefault("VLLM_MEDIA_URL_ALLOW_REDIRECTS", "0")
    os.environ.setdefault("VLLM_MAX_COMPLETION_PROMPTS", str(config.limits.max_prompts))
    args = vllm_args.parse(config)
    if configure_logging := vllm_args.vllm_function("configure_logging_from_args"):
        configure_logging(args)
    return args


@contextmanager
def naming_failed_imports() -> Iterator[None]:
    """vLLM imports a model's code in a child process, and then only says that this failed."""
    from vllm import ModelRegistry

    try:
        yield
    except ValueError as error:
        if "failed to be inspected" in str(error):
            for architecture, model in ModelRegistry.models.items():
                try:
                    if repr(architecture) in str(error):
                        model.load_model_cls()
                except Exception as cause:
                    problem = f"vLLM cannot load {architecture}: {_failed_import(cause)}"
                    raise TsvllmError(problem) from cause
        raise


def _failed_import(error: BaseException) -> str:
    while error.__cause__:  # Transformers wraps the error in one that names no module
        error = error.__cause__
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    modules = [
        frame.f_globals["__name__"] for frame in frames if frame.f_code.co_name == "<module>"
    ]
    return f"importing {modules[-1] if modules else 'it'} raised {type(error).__name__}: {error}"


def engine_config(args: argparse.Namespace) -> Any:
    """Builds a VllmConfig.

    Each engine needs its own, since it holds ports and what the engine measures at its start.
    """
    from vllm import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext

    engine_args = AsyncEngineArgs.from_cli_args(args)
    if propagate := vllm_args.vllm_function("propagate_flash_late_interaction"):
        propagate(args, engine_args)
    with naming_failed_imports():
        config = engine_args.create_engine_config(usage_context=UsageContext.OPENAI_API_SERVER)
    if (transfer := config.kv_transfer_config) and hasattr(args, "kv_engine_id"):
        transfer.engine_id = args.kv_engine_id  # see lifecycle/connector.py
    return config


def start_engine(args: argparse.Namespace) -> Any:
    """Starts an AsyncLLMEngine and blocks until it has loaded. Any one loop may then use it."""
    from vllm import AsyncLLMEngine
    from vllm.usage.usage_lib import UsageContext

    return AsyncLLMEngine.from_vllm_config(
        vllm_config=engine_config(args),
        usage_context=UsageContext.OPENAI_API_SERVER,
        enable_log_requests=args.enable_log_requests,
        aggregate_engine_logging=args.aggregate_engine_logging,
        disable_log_stats=args.disable_log_stats,
    )
