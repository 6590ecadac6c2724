"""Has vLLM reuse the size of KV cache that an earlier start on this GPU has measured.

vLLM leaves the options that set this size out of its key, so a changed share of the device would be
ignored. We add all of the model's options to the key, and otherwise leave the feature off. It also
stays off for several ranks, each of which would decide alone whether to skip a measurement that
they make together, and for a model with media, whose encoder would lose the memory kept for it.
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
    if config.devices_per_worker > 1:
        return
    chosen_by_us = (args.gpu_memory_utilization, args.enable_sleep_mode, args.enable_lora)
    options = repr((sorted(config.engine.items()), chosen_by_us))
    os.environ[_DIGEST] = hashlib.sha256(options.encode()).hexdigest()[:16]


def enable() -> None:
    """Call this in each of an engine's processes."""
    if not (digest := os.environ.get(_DIGEST)):
        return
    with suppress(ImportError, AttributeError):
        from vllm.v1.worker import startup_plan

        usual = startup_plan.compute_plan_fingerprint

        def with_options(config: Any, *args: Any, **kwargs: Any) -> str:
            if config.model_config.is_multimodal_model:  # only here is the model's kind known
                startup_plan._load_plan = lambda fingerprint: None
            return f"{usual(config, *args, **kwargs)}-{digest}-{bool(config.speculative_config)}"

        startup_plan.compute_plan_fingerprint = with_options
        os.environ.setdefault("VLLM_ENABLE_STARTUP_PLAN", "1")
