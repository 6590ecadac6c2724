"""Adds two things to whichever scheduler vLLM would use: resumed requests, and fair shares."""

from typing import TYPE_CHECKING, Any

from tsvllm.engine.inside import notes
from tsvllm.engine.inside.fair_share import FairShare

# Where vLLM's V1 model runner finds a resumed request's tokens; see `plugin.resume_in_v1_runner`.
RESUMED_TOKENS = "tsvllm_resumed_tokens"
_MOST_CHOSEN = 64  # in one step; choosing is repeated each step while a place is free
_FIRST = -(2**64)  # below any priority that a client can send

if TYPE_CHECKING:
    VllmScheduler = Any
else:
    VllmScheduler = object


class Additions(VllmScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._shares = FairShare()
        self._by_priority = self.scheduler_config.policy == "priority"

    def add_request(self, request: Any) -> None:
        note, request.trace_headers = notes.detach(request.trace_headers)
        note = note or notes.Note()
        if request.request_id not in self.requests:
            self._shares.open(request.request_id, note.key, note.weight)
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
        super().add_request(request)

    def _free_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        self._shares.close(request.request_id)
        return super()._free_request(request, *args, **kwargs)

    def _handle_blocked_waiting_request(self, request: Any) -> bool:
        return self._replay_grammar(request, super()._handle_blocked_waiting_request)

    def _try_promote_blocked_waiting_request(self, request: Any) -> bool:  # its name in 0.30
        return self._replay_grammar(request, super()._try_promote_blocked_waiting_request)

    def _replay_grammar(self, request: Any, unblock: Any) -> bool:
        """Once a resumed request's grammar has compiled, it catches up with the reply so far."""
        awaited_grammar = request.status.name == "WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR"
        unblocked: bool = unblock(request)
        if unblocked and awaited_grammar and request.num_output_tokens:
            self.structured_output_manager.accept_tokens(request, list(request.output_token_ids))
        return unblocked

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        if not self._shares.is_contested:
            return super().schedule(*args, **kwargs)
        places = min(self.max_num_running_reqs - len(self.running), _MOST_CHOSEN)
        chosen = []
        if places > 0 and len(self.waiting) > 1:
            chosen = self._shares.choose(self._waiting_in_order(), places)
        priorities = [request.priority for request in chosen]
        self._put_first(chosen, range(_FIRST, _FIRST + len(chosen)))
        output = super().schedule(*args, **kwargs)
        if self._by_priority:
            self._restore(chosen, priorities)
        self._shares.charge(output.num_scheduled_tokens)
        return output

    def _waiting_in_order(self) -> Any:
        if not self._by_priority:
            return self.waiting
        # Iterating over vLLM's heap compares in Python, which is many times slower.
        return sorted(self.waiting._heap, key=lambda each: (each.priority, each.arrival_time))

    def _put_first(self, requests: list[Any], priorities: Any) -> None:
        if not requests:
            return
        self.waiting.remove_requests(requests)
        for request, priority in reversed(list(zip(requests, priorities, strict=True))):
            if self._by_priority:
                request.priority = priority
            self.waiting.prepend_request(request)

    def _restore(self, chosen: list[Any], priorities: list[int]) -> None:
        """Gives back their own priorities to those that still wait."""
        waiting = set(self.waiting._heap) if chosen else set()
        left = {each: own for each, own in zip(chosen, priorities, strict=True) if each in waiting}
        self._put_first(list(left), left.values())
        # vLLM preempts by priority too, and one key's must not push out another's request.
        for request in (*self.running, *(each for each in chosen if each not in left)):
            request.priority = 0
