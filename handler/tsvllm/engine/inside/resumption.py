"""Lets a request carry on in this engine from the tokens that earlier engines made for it."""

from typing import TYPE_CHECKING, Any

from tsvllm.engine.inside import verdicts
from tsvllm.engine.inside.notes import Note

# Where vLLM's V1 model runner finds a resumed request's tokens; see `model_runner/patches.py`.
RESUMED_TOKENS = "tsvllm_resumed_tokens"

if TYPE_CHECKING:
    VllmScheduler = Any
else:
    VllmScheduler = object


def resume(request: Any, note: Note) -> None:
    """Call this before vLLM's scheduler sees the request."""
    if params := request.sampling_params:
        if params.extra_args:  # a client can write these, through vllm_xargs
            params.extra_args.pop(RESUMED_TOKENS, None)
        if note.tokens:
            # As after a preemption, so that max_tokens, min_tokens and penalties count them.
            request.append_output_token_ids(note.tokens)
            params.extra_args = (params.extra_args or {}) | {RESUMED_TOKENS: note.tokens}
            params.prompt_logprobs = None  # the first engine has reported them
            # vLLM asserts that no more than the prompt is cached, but another request's equal
            # reply can be in the cache too.
            request.prefill_stats = None
    if (note.tokens or note.is_repeat) and request.kv_transfer_params:
        request.kv_transfer_params["do_remote_prefill"] = False  # those blocks are gone


class ReplaysGrammars(VllmScheduler):
    """Once a resumed request's grammar has compiled, it catches up with the reply so far."""

    @verdicts.overrides("resume", alias="_try_promote_blocked_waiting_request")
    def _handle_blocked_waiting_request(self, request: Any) -> bool:
        return self._replay_grammar(request, super()._handle_blocked_waiting_request)

    def _try_promote_blocked_waiting_request(self, request: Any) -> bool:  # its name in 0.30
        return self._replay_grammar(request, super()._try_promote_blocked_waiting_request)

    def _replay_grammar(self, request: Any, unblock: Any) -> bool:
        awaited_grammar = request.status.name == "WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR"
        unblocked: bool = unblock(request)
        if unblocked and awaited_grammar and request.num_output_tokens:
            self.structured_output_manager.accept_tokens(request, list(request.output_token_ids))
        return unblocked
