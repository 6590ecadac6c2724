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
from tsvllm.engine.inside.figures import Figures, HitRate
from tsvllm.engine.inside.host_cache_switch import HostCacheSwitch
from tsvllm.engine.inside.kv_cache import KvCache
from tsvllm.engine.inside.queue.policy import Engine, Plan, Queue
from tsvllm.engine.inside.queue.ticket import Ticket
from tsvllm.engine.inside.resumption import ReplaysGrammars, resume

_QUEUE = "fair_share"  # the feature's name
_LAST = 2**64  # above any priority that a client can send


@dataclass(slots=True)
class _Step:
    began: float
    tokens: int
    plan: Plan | None
    line_tokens: int


class Additions(ReplaysGrammars):
    clock = staticmethod(time.monotonic)
    running: list[Any]
    waiting: Any
    max_num_scheduled_tokens: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._hit_rate = HitRate()
        self._steps_under_way: deque[_Step] = deque(maxlen=64)
        self._step_ended_at = 0.0
        self._has_refused = False
        self._host_cache = HostCacheSwitch(self, has_host_cache=False)
        with verdicts.checking(_QUEUE):
            from vllm.v1.core.sched.request_queue import FCFSRequestQueue

            self._new_queue = FCFSRequestQueue
            self._by_priority = self.scheduler_config.policy == "priority"
            self._kv_cache = KvCache(self)
            self._queue = Queue(self._kv_cache.sizes)
            self._host_cache = HostCacheSwitch(self, self._kv_cache.sizes.has_host_cache)

    def tsvllm_figures(self) -> dict[str, Any]:
        figures = Figures(self.get_request_counts()[1], self._hit_rate.recent)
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
        self._host_cache.bypass_if_unused(self.clock())
        if not verdicts.is_on(_QUEUE) or request.request_id in self.requests:
            with self._host_cache.bypassing():
                super().add_request(request)
            return
        ticket = Ticket(request, note.key, note.weight, note.batch == "spare", note.conversation)
        if not note.tokens:  # a reply that has begun is not held
            waited_s = max(0, time.time() - request.arrival_time)
            ticket.held_until = self.clock() + note.wait_s - waited_s
        self._queue.use_host_cache(not self._host_cache.is_bypassed)
        self._queue.open(ticket, self.clock())
        if ticket.is_spare:
            request.priority = _LAST
            self._kv_cache.keep_off_the_host(request)
        with self._host_cache.bypassing():
            super().add_request(request)
        if request.use_structured_output and hasattr(self, "skipped_waiting"):
            self.skipped_waiting.remove_request(request)  # where 0.30 puts it, ahead of all others
            self.waiting.add_request(request)

    @verdicts.overrides(_QUEUE)
    def _free_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        ticket = verdicts.is_on(_QUEUE) and self._queue.close(request.request_id, self.clock())
        is_line = ticket and ticket.is_spare
        with (
            self._host_cache.bypassing(),
            self._evicting_first(request) if is_line else nullcontext(),
        ):
            return super()._free_request(request, *args, **kwargs)

    @verdicts.overrides(_QUEUE)
    def _preempt_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        if not (verdicts.is_on(_QUEUE) and self._queue.is_line(request)):
            return super()._preempt_request(request, *args, **kwargs)
        with self._evicting_first(request):
            return super()._preempt_request(request, *args, **kwargs)

    @contextmanager
    def _evicting_first(self, line: Any) -> Iterator[None]:
        """The blocks that a line frees here go before those of people's conversations."""
        blocks = self._kv_cache.blocks_of(line) if self._queue.tokens_in_use(self.clock()) else []
        yield
        self._kv_cache.evict_first(blocks)

    @verdicts.overrides(_QUEUE)
    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        now, has_queue, host_cache = self.clock(), verdicts.is_on(_QUEUE), self._host_cache
        if host_cache.is_bypassed and (not has_queue or self._queue.is_short_of_cache):
            host_cache.start_using(now)
            self._queue.use_host_cache(True)
        if not has_queue:
            return super().schedule(*args, **kwargs)
        with host_cache.bypassing():
            output = self._schedule_in_our_order(now, *args, **kwargs)
        host_cache.note_step(output, now)
        return output

    def _schedule_in_our_order(self, now: float, *args: Any, **kwargs: Any) -> Any:
        queue, plan = self._queue, None
        if queue.has_a_say(bool(self.waiting), now):
            plan = queue.plan(self._engine(), now)
            with self._lines_held_to(plan), self._showing_only(plan.start):
                output = super().schedule(*args, **kwargs)
        else:
            output = super().schedule(*args, **kwargs)
        self._note_starts(output.scheduled_new_reqs)
        tokens = output.num_scheduled_tokens
        queue.charge(tokens)
        line_tokens = queue.line_tokens(tokens) if plan and plan.line_tokens else 0
        self._steps_under_way.append(
            _Step(now, output.total_num_scheduled_tokens, plan, line_tokens)
        )
        return output

    def _engine(self) -> Engine:
        waiting = self.waiting
        if heap := getattr(waiting, "_heap", None):  # its own iterator is many times slower
            waiting = sorted(heap, key=lambda each: (each.priority, each.arrival_time))
        places: Any = getattr(self, "max_num_active_reqs", self.max_num_running_reqs)
        return Engine(
            waiting,
            self.running,
            free_places=places - len(self.running),
            free_tokens=self._kv_cache.free_tokens,
            is_mid_step=any(step.tokens for step in self._steps_under_way),
            has_refused=self._has_refused,
        )

    @contextmanager
    def _lines_held_to(self, plan: Plan) -> Iterator[None]:
        """vLLM gives out a step's tokens from the front of `running`, and preempts from its end."""
        step_tokens = self.max_num_scheduled_tokens
        if self._queue.has_lines:
            people = [each for each in self.running if not self._queue.is_line(each)]
            self.running = people + plan.lines
            while plan.lines and self._has_too_many_adapters():
                plan.preempt.append(plan.lines.pop())
                self.running.pop()
            for line in plan.preempt:
                self._preempt_request(
                    line, time.monotonic(), drop_stale_output=self.requires_kv_delivery
                )
            if plan.line_tokens == 0:
                self._sit_out(plan.lines)
            elif plan.line_tokens:
                allowed = len(people) * (1 + self.num_spec_tokens) + plan.line_tokens
                self.max_num_scheduled_tokens = min(step_tokens, allowed)
        yield
        self.max_num_scheduled_tokens = step_tokens

    def _has_too_many_adapters(self) -> bool:
        """While lines sit out, vLLM before 0.36 gives their adapters' places to others."""
        if not self.lora_config:
            return False
        adapters = {each.lora_request.lora_int_id for each in self.running if each.lora_request}
        return len(adapters) > self.lora_config.max_loras

    def _sit_out(self, lines: list[Any]) -> None:
        step_after_next = self.current_step + 2
        for line in lines:
            line.next_decode_eligible_step = max(line.next_decode_eligible_step, step_after_next)

    @contextmanager
    def _showing_only(self, offered: list[Any]) -> Iterator[None]:
        everyone, self.waiting = self.waiting, self._new_queue(offered)
        yield
        left, self.waiting = self.waiting, everyone
        shown = set(offered)
        if taken := shown.difference(left):
            everyone.remove_requests(taken)
            for request in taken:  # one that loads its blocks from the host starts steps later
                self._queue.start(request.request_id)
        for request in reversed(left):
            if request not in shown:  # vLLM has preempted it
                everyone.prepend_request(request)
        self._has_refused = self._queue.has_lines and self._is_refusal(offered, taken)

    def _is_refusal(self, offered: list[Any], taken: set[Any]) -> bool:
        """Whether a person's request was ready, and stayed out though it was the first in line."""
        if not offered or taken or self._queue.is_line(offered[0]):
            return False
        is_ready = offered[0].status.name in ("WAITING", "PREEMPTED")
        return is_ready and not any(
            each.is_prefill_chunk and not self._queue.is_line(each) for each in self.running
        )

    def _note_starts(self, started: list[Any]) -> None:
        for each in started:
            request = self.requests[each.req_id]
            self._queue.start(each.req_id)
            if not request.num_output_tokens:
                self._hit_rate.note(each.num_computed_tokens, request.num_prompt_tokens)
        if started and self._by_priority and self._queue.is_contested:
            # vLLM preempts by priority too, and one key's must not push out another's request.
            for request in self.running:
                request.priority = _LAST if self._queue.is_line(request) else 0

    @verdicts.overrides(_QUEUE)
    def update_from_output(self, *args: Any, **kwargs: Any) -> Any:
        if self._steps_under_way and verdicts.is_on(_QUEUE):
            step, now = self._steps_under_way.popleft(), self.clock()
            seconds, self._step_ended_at = now - max(step.began, self._step_ended_at), now
            self._queue.note_step(step.plan, step.tokens, step.line_tokens, seconds)
        return super().update_from_output(*args, **kwargs)
