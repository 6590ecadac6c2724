"""Decides whether a model gets speculative decoding, with drafts from each request's context."""

import argparse
import copy
from importlib.util import find_spec
from typing import Any

from tsvllm.config import Config
from tsvllm.engine.features import Features
from tsvllm.engine.lifecycle.process import EngineProcess

NAME = "drafts"
_SPECULATOR = "vllm.v1.worker.gpu.spec_decode.suffix"
# The most drafts for each range of batch sizes. Up to about 256 tokens, a step's time goes to
# reading the weights, and beyond that each further token costs as much as it may gain.
_MOST_DRAFTS = [(1, 16, 15), (17, 32, 7), (33, 64, 3)]
_MOST_DRAFTS_WITH_STATE = 7  # ReplaySSM checks no more in a step
_OWN_SPECULATION = ("speculative_config", "spec_method", "spec_model", "spec_tokens")


class Drafts:
    def __init__(self, config: Config, features: Features) -> None:
        self._config = config
        self._features = features
        self._options: dict[str, Any] | None = None  # until the first engine starts

    @property
    def are_tried(self) -> bool:
        return bool(self._options) and NAME not in self._features.off

    def add_to(self, args: argparse.Namespace) -> None:
        """Call this with each engine's own arguments. It blocks, since it reads the model."""
        if self._options is None:
            self._options = {}
            if reason := _why_not(self._config, args) or self._choose_options(args):
                self._features.leave_off(NAME, reason)
        if self.are_tried:
            vars(args).update(copy.deepcopy(self._options))

    def _choose_options(self, args: argparse.Namespace) -> str:
        """Returns the reason if this model should have no drafts."""
        from vllm import AsyncEngineArgs

        model = AsyncEngineArgs.from_cli_args(copy.deepcopy(args)).create_model_config()
        has_state = model.is_hybrid or model.is_attention_free
        if model.runner_type != "generate" or model.is_encoder_decoder or model.is_diffusion:
            return "the model does not write a token at a time from a context"
        if has_state and not (args.use_replayssm or model.supports_replayssm):
            return "this model would keep a state in the KV cache for each draft"
        self._options = {"use_replayssm": True} if has_state else {}
        self._options["speculative_config"] = {
            "method": "suffix",
            "num_speculative_tokens": _MOST_DRAFTS_WITH_STATE if has_state else _MOST_DRAFTS[0][-1],
            "num_speculative_tokens_per_batch_size": schedule(args.max_num_seqs),
            "suffix_decoding_corpus_tokens": 0,  # that corpus would hold the replies of all keys
        }
        _allow_beam_allowlists()
        return ""

    def give_up(self, reason: str) -> None:
        self._features.turn_off(NAME, reason)

    async def start(self, engine: EngineProcess) -> None:
        """Call this for each new engine. A check of `checks/trials.py` then gives the verdict."""
        if self.are_tried:
            with self._features.trying(NAME):
                await engine.call("tsvllm_start_drafts")


def schedule(max_num_seqs: int | None) -> list[tuple[int, int, int]]:
    """A full batch has no drafts, or vLLM would make no CUDA graph for any step without them."""
    last = min(_MOST_DRAFTS[-1][1], (max_num_seqs or 2**16) - 1)
    ranges = [(low, min(high, last), count) for low, high, count in _MOST_DRAFTS if low <= last]
    return [*ranges, (last + 1, 2**16, 0)]


def has_own_speculation(args: argparse.Namespace) -> bool:
    return any(getattr(args, name, None) for name in _OWN_SPECULATION)


def _why_not(config: Config, args: argparse.Namespace) -> str:
    if not config.drafts:
        return "handler.drafts is not true"
    if has_own_speculation(args):
        return "the model has a speculative_config of its own"
    if not (find_spec(_SPECULATOR.rpartition(".")[0]) and find_spec(_SPECULATOR)):
        return "this vLLM cannot draft from the context on the device"
    if args.max_num_seqs == 1:
        return "max_num_seqs is 1, and a full batch has no drafts"
    if args.enable_lora:
        return "the model has adapters"
    if args.pipeline_parallel_size > 1 or args.data_parallel_size > 1:
        return "vLLM cannot vary their number under pipeline or data parallelism"
    if args.kv_transfer_config or args.async_scheduling is False:
        return "they are untried with a KV connector, and without async scheduling"
    return ""


def _allow_beam_allowlists() -> None:
    """Lets beam search ask for the logprobs of chosen tokens while speculation is on.

    vLLM refuses that, but our engine verifies no draft while such a request runs.
    """
    from vllm.sampling_params import BeamSearchParams

    configure = BeamSearchParams.configure_logprobs

    def as_if_without_drafts(beams: Any, params: Any, config: Any) -> None:
        config = copy.copy(config)
        config.speculative_config = None
        configure(beams, params, config)

    BeamSearchParams.configure_logprobs = as_if_without_drafts
