"""Has vLLM reuse the size of KV cache that an earlier start on this GPU has measured.

vLLM leaves the options that set this size out of its key, so a changed share of the device would be
ignored. We add all of the model's options to the key, and otherwise leave the feature off.
"""

import argparse
import hashlib
import os
from contextlib import suppress
from typing import Any

from tsvllm.config import Config

_DIGEST = "TSVLLM_ENGINE_OPTIONS"


def note_options(config: Config, args: argparse.Namespace) -> None:
    """Call this in the worker, once the arguments are final."""
    options = (sorted(config.engine.items()), args.gpu_memory_utilization, args.enable_sleep_mode)
    os.environ[_DIGEST] = hashlib.sha256(repr((options, args.enable_lora)).encode()).hexdigest()[
        :16
    ]


def enable() -> None:
    """Call this in each of an engine's processes."""
    if not (digest := os.environ.get(_DIGEST)):
        return
    with suppress(ImportError, AttributeError):
        from vllm.v1.worker import startup_plan

        usual = startup_plan.compute_plan_fingerprint

        def with_options(*args: Any, **kwargs: Any) -> str:
            return f"{usual(*args, **kwargs)}-{digest}"

        startup_plan.compute_plan_fingerprint = with_options
        os.environ.setdefault("VLLM_ENABLE_STARTUP_PLAN", "1")
