"""The one policy for who runs next.

Keys take turns by their fair shares. A new conversation waits while it would evict one that is
about to return. Batch requests get the slots, the memory and the time that are left.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from tsvllm.engine.inside.queue.admission import Admission
from tsvllm.engine.inside.queue.conversations import Conversations
from tsvllm.engine.inside.queue.fair_share import FairShare
from tsvllm.engine.inside.queue.inputs import Request, Sizes, Ticket
from tsvllm.engine.inside.queue.pacing import Interactive, Pacing

# vLLM is offered this many requests beyond its free slots, since it skips any whose grammar,
# adapter or prefix is not ready.
_EXTRA_OFFERS = 8
# After an interactive request, a batch keeps its steps short for a moment, and leaves that
# request's conversation in the cache for longer.
_RECENT_S = 10
_PROTECTED_S = 120
# Batch requests leave at most this fraction of the cache to conversations with only one turn, since
# most of those never have a second.
_PART_FOR_FIRST_TURNS = 1 / 4
_PASSED_OVER_S = 0.3
_HEADROOM = 1 / 16  # of the cache, for the batch requests that run to grow into


@dataclass
class EngineState:
    """How things stand before a step."""

    waiting: Iterable[Request]
    running: Sequence[Request]
    free_slots: int
    free_blocks: int  # of the device's cache, with those that could be evicted
    is_mid_step: bool = False  # the step before this one is still under way
    has_refused: bool = False  # in the last step, vLLM could not start an interactive request


@dataclass
class StepPlan:
    start: list[Request]  # in this order, as far as they fit
    interactive: Interactive = Interactive.ABSENT
    batch: list[Request] = field(default_factory=list)  # the batch requests that stay running
    preempt: list[Request] = field(default_factory=list)
    batch_tokens: int | None = None  # the most that batch requests may have of the step


class Queue:
    def __init__(
        self, sizes: Sizes, capacity: int, cached_tokens: Callable[[Request], int]
    ) -> None:
        """`capacity` is how many blocks are cached. With 0, conversations are not followed."""
        self.conversations = Conversations(sizes, capacity, cached_tokens)
        self._tickets: dict[str, Ticket] = {}
        self._pacing = Pacing(sizes.step_tokens)
        self._held: list[Ticket] = []
        self._sizes = sizes
        self._interactive, self._batches = FairShare(), FairShare()
        self._interactive_ended_at = -math.inf

    @property
    def has_batches(self) -> bool:
        return bool(self._batches)

    @property
    def is_contested(self) -> bool:
        return self._interactive.is_contested or self._batches.is_contested

    def is_batch(self, request: Request) -> bool:
        return self._tickets[request.request_id].is_batch

    def open(self, ticket: Ticket, now: float) -> None:
        request = ticket.request
        self._tickets[request.request_id] = ticket
        ticket.uncached_tokens = request.num_tokens
        shares = self._batches if ticket.is_batch else self._interactive
        shares.open(request.request_id, ticket.key, ticket.weight)
        if self.conversations.capacity and not ticket.is_batch:
            self.conversations.arrive(ticket, now)

    def start(self, request_id: str, cached_tokens: int, now: float) -> None:
        if (ticket := self._tickets.get(request_id)) and not ticket.has_started:
            ticket.has_started = True
            self.conversations.start(ticket, cached_tokens, now)

    def close(self, request_id: str, now: float) -> Ticket | None:
        ticket = self._tickets.pop(request_id, None)
        if ticket and ticket.is_batch:
            self._batches.close(request_id)
        elif ticket:
            self._interactive.close(request_id)
            self._interactive_ended_at = now
            if self.conversations.capacity:
                self.conversations.leave(ticket, now)
        return ticket

    def charge(self, tokens: Mapping[str, int]) -> None:
        for shares in (self._interactive, self._batches):
            if shares.is_contested:
                shares.charge(tokens)

    def count_batch_tokens(self, tokens: Mapping[str, int]) -> int:
        return sum(count for name, count in tokens.items() if self._tickets[name].is_batch)

    def count_held(self) -> int:
        return sum(not x.has_started and x.request.request_id in self._tickets for x in self._held)

    def note_step(self, plan: StepPlan | None, tokens: int, of_batch: int, seconds: float) -> None:
        self.conversations.pauses.note_step(tokens, seconds)
        self._pacing.note_speed(tokens, seconds)
        is_alone = plan and plan.interactive in (Interactive.RECENT, Interactive.ABSENT)
        if plan and plan.batch_tokens is not None and (tokens or is_alone):
            self._pacing.note_step(plan.interactive, plan.batch_tokens, of_batch, seconds)

    def needs_plan(self, is_anyone_waiting: bool, now: float) -> bool:
        """Whether this step needs our policy. If not, vLLM's own order is already right."""
        is_shared = self._interactive or now - self._interactive_ended_at < _PROTECTED_S
        if self._batches and (is_shared or self._pacing.allowance(Interactive.ABSENT)):
            return True
        return is_anyone_waiting and (self.is_contested or self.conversations.keep_s(now) > 0)

    def plan(self, engine: EngineState, now: float) -> StepPlan:
        batch = [each for each in engine.running if self._batches and self.is_batch(each)]
        slots = engine.free_slots + len(batch)
        if slots <= 0:
            return StepPlan([])
        waiting = [self._tickets[each.request_id] for each in engine.waiting]
        admission = Admission(self.conversations, now)
        interactive = admission.in_order([each for each in waiting if not each.is_batch])
        in_turn = self._interactive.in_turn(interactive, admission.may_start)
        chosen = list(islice(in_turn, slots + _EXTRA_OFFERS))
        self._held = admission.held
        self._let_smaller_ones_pass(chosen, engine.free_blocks, now)
        plan = StepPlan([ticket.request for ticket in chosen], batch=batch)
        if self._batches:
            free_blocks = self._preempt_batch(plan, chosen[:slots], engine, now)
            self._add_batch(plan, [x for x in waiting if x.is_batch], free_blocks, engine, now)
        return plan

    def _let_smaller_ones_pass(self, tickets: list[Ticket], free_blocks: int, now: float) -> None:
        """vLLM starts nothing behind a request that does not fit, so memory would stand idle."""

        def is_too_large(ticket: Ticket) -> bool:
            return self._sizes.blocks(ticket.request.num_tokens) > free_blocks

        if tickets and is_too_large(first := tickets[0]):
            first.passed_over_until = first.passed_over_until or now + _PASSED_OVER_S
            if now < first.passed_over_until:
                tickets.sort(key=is_too_large)

    def _preempt_batch(
        self, plan: StepPlan, starting: list[Ticket], engine: EngineState, now: float
    ) -> float:
        """Frees slots and blocks for interactive requests, and returns the blocks that are left."""
        slots = engine.free_slots - len(starting)
        blocks = engine.free_blocks - self.protected_blocks(now)
        # A request's cached prefix on the device is already counted among the protected blocks.
        for ticket in starting:
            tokens = ticket.request.num_tokens if self._has_host_cache else ticket.uncached_tokens
            blocks -= self._sizes.blocks(tokens)
        while plan.batch and (slots < 0 or blocks < 0 or (engine.has_refused and not plan.preempt)):
            plan.preempt.append(plan.batch.pop())
            slots += 1
            blocks += self._sizes.blocks(plan.preempt[-1].num_computed_tokens)
        return blocks

    def _add_batch(
        self, plan: StepPlan, waiting: list[Ticket], blocks: float, engine: EngineState, now: float
    ) -> None:
        plan.interactive = self._interactive_activity(plan, engine, now)
        plan.batch_tokens = self._pacing.allowance(plan.interactive)
        if plan.interactive is Interactive.RECENT and engine.is_mid_step:
            plan.batch_tokens = 0  # or whoever arrives would wait for two steps
        if plan.batch_tokens == 0 or plan.preempt:
            return
        if engine.running:
            blocks -= _HEADROOM * self._sizes.device_blocks
        in_turn = self._batches.in_turn(waiting, lambda ticket: True)
        for ticket in islice(in_turn, max(0, engine.free_slots + _EXTRA_OFFERS)):
            blocks -= self._sizes.blocks(ticket.request.num_tokens)
            if blocks < 0 and now - self._interactive_ended_at < _PROTECTED_S:
                break
            plan.start.append(ticket.request)
        if not plan.batch and not any(map(self.is_batch, plan.start)):
            plan.batch_tokens = 0

    def _interactive_activity(self, plan: StepPlan, engine: EngineState, now: float) -> Interactive:
        running = [each for each in engine.running if not self.is_batch(each)]
        if plan.start or any(x.num_computed_tokens < x.num_tokens - 1 for x in running):
            return Interactive.PREFILLING
        if running:
            return Interactive.DECODING
        is_recent = self._interactive or now - self._interactive_ended_at < _RECENT_S
        return Interactive.RECENT if is_recent else Interactive.ABSENT

    @property
    def _has_host_cache(self) -> bool:
        return self.conversations.capacity > self._sizes.device_blocks

    def protected_blocks(self, now: float) -> float:
        """Counts the blocks of idle conversations that batch requests must not evict.

        A host cache keeps as many of those as it can hold, since it takes no batch request's
        blocks.
        """
        first_turns = later_turns = 0.0
        for conversation in self.conversations.used_since(now - _PROTECTED_S):
            if conversation.has_returned:
                later_turns += conversation.blocks
            else:
                first_turns += conversation.blocks
        device_blocks = self._sizes.device_blocks
        blocks = later_turns + min(first_turns, _PART_FOR_FIRST_TURNS * device_blocks)
        return max(0, blocks - max(0, self.conversations.capacity - device_blocks))
