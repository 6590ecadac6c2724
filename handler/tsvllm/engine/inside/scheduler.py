"""Adds resumption and our queue to whichever scheduler vLLM would use.

Between steps, every waiting request is in vLLM's own queue, so its counts and aborts work as ever.
For the length of a step, vLLM is shown only those that our queue lets start, in our order.
"""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from typing import Any

from tsvllm.engine.inside import notes, verdicts
from tsvllm.engine.inside.drafts import Drafts
from tsvllm.engine.inside.figures import Figures, RecentRatio
from tsvllm.engine.inside.host_cache import HostCache
from tsvllm.engine.inside.kv_cache import KvCache
from tsvllm.engine.inside.queue.inputs import Ticket
from tsvllm.engine.inside.queue.policy import EngineState, Queue, StepPlan
from tsvllm.engine.inside.resumption import ReplaysGrammars, resume

_QUEUE = "fair_share"  # the feature's name
_LAST = 2**64  # above any priority that a client can send
# A shorter conversation is prefilled again so quickly that copying it to the host would not pay.
FEWEST_TOKENS_ON_HOST = 512


@dataclass(slots=True)
class _Step:
    began: float
    tokens: int
    plan: StepPlan | None
    batch_tokens: int


class Additions(ReplaysGrammars):
    clock = staticmethod(time.monotonic)
    running: list[Any]
    waiting: Any
    max_num_scheduled_tokens: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.host_cache: HostCache | None = None
        self.drafts = Drafts(self) if self.num_spec_tokens else None
        self.forget_figures()
        self._steps_under_way: deque[_Step] = deque(maxlen=64)
        self._step_ended_at = 0.0
        self._has_refused = False
        self._prefilling: set[Any] = set()  # the requests whose checkpoints the host should keep
        with verdicts.checking(_QUEUE):
            from vllm.v1.core.sched.request_queue import FCFSRequestQueue

            self._new_queue = FCFSRequestQueue
            self._by_priority = self.scheduler_config.policy == "priority"
            self._kv_cache = KvCache(self)
            self._queue = Queue(self._kv_cache.sizes, self._kv_cache.capacity, self._cached_tokens)

    def _cached_tokens(self, request: Any) -> int:
        if self.host_cache:
            return self.host_cache.look_up(request)[1]
        return self._kv_cache.cached_tokens(request)

    def forget_figures(self) -> None:
        """Resets the statistics, so that the requests of the startup checks do not count."""
        self._hit_rate, self._tokens_per_step = RecentRatio(), RecentRatio()

    def tsvllm_figures(self) -> dict[str, Any]:
        figures = Figures(self.get_request_counts()[1], self._hit_rate.value)
        figures.tokens_per_step = self._tokens_per_step.value
        if verdicts.is_on(_QUEUE):
            residents = self._queue.conversations.residents(self.clock())
            figures.conversations_resident = sum(1 for _ in residents)
            figures.conversations_waiting = self._queue.count_held()
        return asdict(figures)

    @verdicts.overrides(verdicts.NOTES, "resume", _QUEUE)
    def add_request(self, request: Any) -> None:
        note, request.trace_headers = notes.detach(request.trace_headers)
        note = note or notes.Note()
        resume(request, note)
        if not verdicts.is_on(_QUEUE) or request.request_id in self.requests:
            super().add_request(request)
            return
        ticket = Ticket(
            request, note.key, note.weight, note.batch == "background", note.conversation
        )
        ticket.arrived_at = self.clock() - max(0, time.time() - request.arrival_time)
        ticket.longest_hold_s = 0 if note.tokens else note.wait_s  # a reply has begun already
        self._queue.open(ticket, self.clock())
        if ticket.is_batch:
            request.priority = _LAST
        if self.drafts:
            self.drafts.open(request)
        super().add_request(request)
        if request.use_structured_output and hasattr(self, "skipped_waiting"):
            self.skipped_waiting.remove_request(request)  # where 0.30 puts it, ahead of all others
            self.waiting.add_request(request)

    @verdicts.overrides("resume", alias="_try_promote_blocked_waiting_request")
    def _handle_blocked_waiting_request(self, request: Any) -> bool:
        """vLLM asks this of each request that it is about to start, and skips it on False."""
        is_ready = super()._handle_blocked_waiting_request(request)
        return is_ready and (not self.host_cache or self.host_cache.is_ready(request))

    @verdicts.overrides(_QUEUE)
    def _free_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        ticket = verdicts.is_on(_QUEUE) and self._queue.close(request.request_id, self.clock())
        if self.drafts:
            self.drafts.close(request)
        with self._freeing(request, ticket.is_batch) if ticket else nullcontext():
            return super()._free_request(request, *args, **kwargs)

    @verdicts.overrides(_QUEUE)
    def _preempt_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        has_queue = verdicts.is_on(_QUEUE)
        with self._freeing(request, self._queue.is_batch(request)) if has_queue else nullcontext():
            return super()._preempt_request(request, *args, **kwargs)

    @contextmanager
    def _freeing(self, request: Any, is_batch: bool) -> Iterator[None]:
        """A conversation's blocks may go to the host later. A batch request's are evicted first."""
        blocks = []
        if is_batch and self._queue.protected_blocks(self.clock()):
            blocks = self._kv_cache.blocks_of(request)
        elif self.host_cache and not is_batch and request.num_tokens >= FEWEST_TOKENS_ON_HOST:
            self.host_cache.keep(self._kv_cache.block_ids(request))
        self._prefilling.discard(request)
        yield
        self._kv_cache.evict_first(blocks)

    @verdicts.overrides(_QUEUE)
    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        if not verdicts.is_on(_QUEUE):
            return super().schedule(*args, **kwargs)
        now, queue, plan, sizes = self.clock(), self._queue, None, self._kv_cache.sizes
        if self.host_cache:
            self.host_cache.begin_step(is_idle=not self.running)
            queue.conversations.capacity = self._kv_cache.capacity + self.host_cache.capacity
        if queue.needs_plan(bool(self.waiting), now):
            plan = queue.plan(self._engine_state(), now)
        # While batch requests are limited to a few tokens a step, they get no drafts, which would
        # use those up.
        if self.drafts:
            self.drafts.before_step(plan.batch if plan and plan.batch_tokens is not None else [])
        if plan:
            with self._batch_held_to(plan), self._showing_only(plan.start):
                output = super().schedule(*args, **kwargs)
        else:
            output = super().schedule(*args, **kwargs)
        self._note_starts(output.scheduled_new_reqs)
        if self.host_cache:
            self._follow_checkpoints(self.host_cache, output.scheduled_new_reqs)
            output.tsvllm_copies = self.host_cache.end_step(int(sizes.blocks(sizes.step_tokens)))
        tokens = output.num_scheduled_tokens
        queue.charge(tokens)
        batch_tokens = queue.count_batch_tokens(tokens) if plan and plan.batch_tokens else 0
        self._steps_under_way.append(
            _Step(now, output.total_num_scheduled_tokens, plan, batch_tokens)
        )
        return output

    def _engine_state(self) -> EngineState:
        waiting = self.waiting
        if heap := getattr(waiting, "_heap", None):  # its own iterator is many times slower
            waiting = sorted(heap, key=lambda each: (each.priority, each.arrival_time))
        slots: Any = getattr(self, "max_num_active_reqs", self.max_num_running_reqs)
        return EngineState(
            waiting,
            self.running,
            free_slots=slots - len(self.running),
            free_blocks=self._kv_cache.free_blocks,
            is_mid_step=any(step.tokens for step in self._steps_under_way),
            has_refused=self._has_refused,
        )

    @contextmanager
    def _batch_held_to(self, plan: StepPlan) -> Iterator[None]:
        """vLLM gives out a step's tokens from the front of `running`, and preempts from its end."""
        step_tokens = self.max_num_scheduled_tokens
        if self._queue.has_batches:
            interactive = [each for each in self.running if not self._queue.is_batch(each)]
            self.running = interactive + plan.batch
            while plan.batch and self._has_too_many_adapters():
                plan.preempt.append(plan.batch.pop())
                self.running.pop()
            for request in plan.preempt:
                self._preempt_request(
                    request, time.monotonic(), drop_stale_output=self.requires_kv_delivery
                )
            if plan.batch_tokens == 0:
                self._skip_next_step(plan.batch)
            elif plan.batch_tokens:
                decoded = sum(1 + len(each.spec_token_ids) for each in interactive)
                allowed = decoded + plan.batch_tokens
                self.max_num_scheduled_tokens = min(step_tokens, allowed)
        yield
        self.max_num_scheduled_tokens = step_tokens

    def _has_too_many_adapters(self) -> bool:
        """Before 0.36, vLLM gives the LoRA slots of batch requests that skip a step to others."""
        if not self.lora_config:
            return False
        adapters = {each.lora_request.lora_int_id for each in self.running if each.lora_request}
        return len(adapters) > self.lora_config.max_loras

    def _skip_next_step(self, batch: list[Any]) -> None:
        step_after_next = self.current_step + 2
        for each in batch:
            each.next_decode_eligible_step = max(each.next_decode_eligible_step, step_after_next)

    @contextmanager
    def _showing_only(self, offered: list[Any]) -> Iterator[None]:
        everyone, self.waiting = self.waiting, self._new_queue(offered)
        yield
        left, self.waiting = self.waiting, everyone
        shown = set(offered)
        if taken := shown.difference(left):
            everyone.remove_requests(taken)
            for request in taken:  # a KV connector loads these, and they run some steps later
                if request.status.name == "WAITING_FOR_REMOTE_KVS":
                    self._queue.start(request.request_id, request.num_computed_tokens, self.clock())
        for request in reversed(left):
            if request not in shown:  # vLLM has preempted it
                everyone.prepend_request(request)
        self._has_refused = self._queue.has_batches and self._is_refusal(offered, taken)

    def _is_refusal(self, offered: list[Any], taken: set[Any]) -> bool:
        """Whether an interactive request was ready and first in the queue, and did not start."""
        if not offered or taken or self._queue.is_batch(offered[0]):
            return False
        is_ready = offered[0].status.name in ("WAITING", "PREEMPTED")
        is_ready &= not (self.host_cache and self.host_cache.is_loading(offered[0]))
        return is_ready and not any(
            each.is_prefill_chunk and not self._queue.is_batch(each) for each in self.running
        )

    def _note_starts(self, started: list[Any]) -> None:
        for each in started:
            request = self.requests[each.req_id]
            self._queue.start(each.req_id, each.num_computed_tokens, self.clock())
            if not request.num_output_tokens:
                prompt_tokens = request.num_prompt_tokens
                self._hit_rate.note(min(each.num_computed_tokens, prompt_tokens), prompt_tokens)
        if started and self._by_priority and self._queue.is_contested:
            # vLLM preempts by priority too, and one key's priority must not preempt another key's
            # request.
            for request in self.running:
                request.priority = _LAST if self._queue.is_batch(request) else 0

    def _follow_checkpoints(self, host_cache: HostCache, started: list[Any]) -> None:
        for each in started:
            request = self.requests[each.req_id]
            if request.num_tokens >= FEWEST_TOKENS_ON_HOST and not self._queue.is_batch(request):
                host_cache.forget(self._kv_cache.outdated_hashes(request, each.num_computed_tokens))
                self._prefilling.add(request)
        for request in [each for each in self._prefilling if not each.is_prefill_chunk]:
            host_cache.keep(self._kv_cache.checkpoint_ids(request))
            self._prefilling.remove(request)

    @verdicts.overrides(_QUEUE)
    def update_from_output(self, scheduled: Any, output: Any) -> Any:
        if not (self._steps_under_way and verdicts.is_on(_QUEUE)):
            return super().update_from_output(scheduled, output)
        step, now = self._steps_under_way.popleft(), self.clock()
        seconds, self._step_ended_at = now - max(step.began, self._step_ended_at), now
        self._queue.note_step(step.plan, step.tokens, step.batch_tokens, seconds)
        outputs = super().update_from_output(scheduled, output)
        if self.drafts:
            self.drafts.after_step(scheduled, output, seconds)
            if sampled := [len(each) for each in output.sampled_token_ids or () if each]:
                self._tokens_per_step.note(sum(sampled), len(sampled))
        return outputs
