"""Our changes to the engine's processes. Outside a tsvllm worker, vLLM stays as it is."""

import os
from functools import cache
from importlib import import_module
from typing import Any

from tsvllm.engine import vllm_serve
from tsvllm.engine.inside import faults, report, verdicts
from tsvllm.engine.inside.block_hashes import RememberingHasher
from tsvllm.engine.inside.model_runner import patches
from tsvllm.engine.inside.scheduler import Additions

_NAME = "tsvllm"


def register() -> None:
    """vLLM calls this in each of its processes, through the entry point in pyproject.toml."""
    if faults.VARIABLE in os.environ:
        _change_vllm()
    else:
        vllm_serve.keep_choice_of_front_end()


@cache
def _change_vllm() -> None:
    faults.report_logged_exceptions()
    for change, features in (
        (report.answer_the_worker, ()),  # with no answer, the worker turns all of these off
        (extend_scheduler, report.IN_SCHEDULER),
        (patches.resume_in_v1_runner, ["resume"]),
        (patches.answer_in_model_processes, ["sleep", "drafts"]),
        (patches.copy_blocks_for_host_cache, ["host_cache"]),
        (remember_block_hashes, ["hash_cache"]),
        (patches.mend_adapters_on_cpu, ()),
        (send_media_with_each_request, ()),  # `report` checks whether this took effect
    ):
        with verdicts.checking(*features):
            change()


def enable() -> None:
    """Call this in the worker, before it imports vLLM."""
    if "VLLM_PLUGINS" in os.environ:
        os.environ["VLLM_PLUGINS"] += f",{_NAME}"


def extend_scheduler() -> None:
    from vllm.config import SchedulerConfig

    usual_class = SchedulerConfig.get_scheduler_cls

    def extended_class(config: Any) -> type:
        usual = usual_class(config)
        verdicts.check_overrides(Additions, usual)
        return type(usual.__name__, (Additions, usual), {})

    SchedulerConfig.get_scheduler_cls = extended_class


def send_media_with_each_request() -> None:
    """By default, an image that the engine has seen travels as a hash, and dies with the engine.

    This picks the mode that vLLM itself uses with several API servers, in which the worker keeps
    the processed media.
    """
    home: Any = import_module("vllm.multimodal.registry").MultiModalRegistry
    if not hasattr(home, "_get_cache_type"):
        home = import_module("vllm.multimodal.cache.factories")
    usual_mode = home._get_cache_type

    def mode(*args: Any, **kwargs: Any) -> str | None:
        usual = usual_mode(*args, **kwargs)
        return "processor_only" if usual == "lru" else usual

    home._get_cache_type = mode


def remember_block_hashes() -> None:
    from vllm.v1.engine import core

    usual_hasher = core.get_request_block_hasher

    def hasher(block_size: int, *args: Any, **kwargs: Any) -> Any:
        return RememberingHasher(usual_hasher(block_size, *args, **kwargs), block_size)

    core.get_request_block_hasher = hasher
