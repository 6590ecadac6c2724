"""The one policy for who runs next.

Keys take turns by their fair shares. A new conversation waits while it would push out one that is
about to return. The lines of a batch get the places, the memory and the time that are left.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from tsvllm.engine.inside.queue.admission import Admission
from tsvllm.engine.inside.queue.conversations import Conversations
from tsvllm.engine.inside.queue.fair_share import FairShare
from tsvllm.engine.inside.queue.pacing import Pacing, People
from tsvllm.engine.inside.queue.ticket import Request, Ticket

_EXTRA_OFFERS = 8  # vLLM passes over a request whose grammar or adapter is not ready
_EXPECTED_S = 10  # after someone's request, a batch keeps its steps short for this long
_IN_USE_S = 120  # and leaves a conversation in the cache for this long
_PART_FOR_FIRST_TURNS = 1 / 4  # of the cache; most of those have no second turn
_PASSED_OVER_S = 0.3
_HEADROOM = 1 / 16  # of the cache, for the lines that run to grow into


@dataclass(frozen=True)
class Sizes:
    """An engine's limits, in tokens."""

    step: int
    device_cache: int
    whole_cache: int  # with the host's; 0 if it is not known, or nothing is cached
    block: int

    @property
    def has_host_cache(self) -> bool:
        return self.whole_cache > self.device_cache


@dataclass
class Engine:
    """How things stand before a step."""

    waiting: Iterable[Request]
    running: Sequence[Request]
    free_places: int
    free_tokens: float  # of the device's cache, with what could be evicted
    is_mid_step: bool = False  # the step before this one is still under way
    has_refused: bool = False  # in the last step, it did not start a person's request


@dataclass
class Plan:
    start: list[Request]  # in this order, as far as they fit
    people: People = People.AWAY
    lines: list[Request] = field(default_factory=list)  # those of batches that stay running
    preempt: list[Request] = field(default_factory=list)
    line_tokens: int | None = None  # the most that lines may have of the step


class Queue:
    def __init__(self, sizes: Sizes) -> None:
        self._tickets: dict[str, Ticket] = {}
        self.conversations = Conversations(sizes.whole_cache, sizes.block)
        self._pacing = Pacing(sizes.step)
        self._held: list[Ticket] = []
        self._sizes = sizes
        self._people, self._batches = FairShare(), FairShare()
        self._person_left_at = -math.inf
        self._has_host_cache = sizes.has_host_cache

    def use_host_cache(self, is_used: bool) -> None:
        if self._sizes.has_host_cache and is_used != self._has_host_cache:
            self._has_host_cache, self._held = is_used, []
            self.conversations.resize(
                self._sizes.whole_cache if is_used else self._sizes.device_cache
            )

    @property
    def is_short_of_cache(self) -> bool:
        return bool(self._held) or self.conversations.has_lost_one

    @property
    def has_lines(self) -> bool:
        return bool(self._batches)

    @property
    def is_contested(self) -> bool:
        return self._people.is_contested or self._batches.is_contested

    def open(self, ticket: Ticket, now: float) -> None:
        request = ticket.request
        self._tickets[request.request_id] = ticket
        ticket.uncached_tokens = request.num_tokens
        shares = self._batches if ticket.is_spare else self._people
        shares.open(request.request_id, ticket.key, ticket.weight)
        if self._sizes.whole_cache and not ticket.is_spare:
            self.conversations.arrive(ticket, now)

    def start(self, request_id: str) -> None:
        if (ticket := self._tickets.get(request_id)) and not ticket.has_started:
            ticket.has_started = True
            self.conversations.start(ticket)

    def charge(self, tokens: Mapping[str, int]) -> None:
        for shares in (self._people, self._batches):
            if shares.is_contested:
                shares.charge(tokens)

    def line_tokens(self, tokens: Mapping[str, int]) -> int:
        return sum(count for name, count in tokens.items() if self._tickets[name].is_spare)

    def note_step(self, plan: Plan | None, tokens: int, line_tokens: int, seconds: float) -> None:
        self.conversations.patience.note_step(tokens, seconds)
        self._pacing.note_speed(tokens, seconds)
        is_alone = plan and plan.people in (People.EXPECTED, People.AWAY)
        if plan and plan.line_tokens is not None and (tokens or is_alone):
            self._pacing.note_step(plan.people, plan.line_tokens, line_tokens, seconds)

    def count_held(self) -> int:
        return sum(not x.has_started and x.request.request_id in self._tickets for x in self._held)

    def close(self, request_id: str, now: float) -> Ticket | None:
        ticket = self._tickets.pop(request_id, None)
        if ticket and ticket.is_spare:
            self._batches.close(request_id)
        elif ticket:
            self._people.close(request_id)
            self._person_left_at = now
            if self._sizes.whole_cache:
                self.conversations.leave(ticket, now)
        return ticket

    def has_a_say(self, is_anyone_waiting: bool, now: float) -> bool:
        """If not, vLLM's own order is the right one for this step."""
        is_in_use = self._people or now - self._person_left_at < _IN_USE_S
        if self._batches and (is_in_use or self._pacing.allowance(People.AWAY)):
            return True
        return is_anyone_waiting and (
            self.is_contested or self.conversations.patience.seconds(now) > 0
        )

    def plan(self, engine: Engine, now: float) -> Plan:
        running_lines = [each for each in engine.running if self._batches and self.is_line(each)]
        places = engine.free_places + len(running_lines)
        if places <= 0:
            return Plan([])
        waiting = [self._tickets[each.request_id] for each in engine.waiting]
        admission = Admission(self.conversations, now)
        people = self._people.in_turn((x for x in waiting if not x.is_spare), admission.may_start)
        chosen = list(islice(people, places + _EXTRA_OFFERS))
        self._held = admission.held
        _let_smaller_ones_pass(chosen, engine.free_tokens, now)
        plan = Plan([ticket.request for ticket in chosen], lines=running_lines)
        if self._batches:
            free_tokens = self._make_room(plan, chosen[:places], engine, now)
            self._add_lines(plan, [x for x in waiting if x.is_spare], free_tokens, engine, now)
        return plan

    def is_line(self, request: Request) -> bool:
        return self._tickets[request.request_id].is_spare

    def _make_room(self, plan: Plan, starting: list[Ticket], engine: Engine, now: float) -> float:
        """Preempts lines for the sake of people, and returns the tokens that lines may yet take."""
        places = engine.free_places - len(starting)
        tokens = engine.free_tokens - self.tokens_in_use(now)
        for ticket in starting:  # what is cached of it is among the tokens in use
            tokens -= ticket.request.num_tokens if self._has_host_cache else ticket.uncached_tokens
        while plan.lines and (
            places < 0 or tokens < 0 or (engine.has_refused and not plan.preempt)
        ):
            plan.preempt.append(plan.lines.pop())
            places, tokens = places + 1, tokens + plan.preempt[-1].num_computed_tokens
        return tokens

    def _add_lines(
        self, plan: Plan, waiting: list[Ticket], free_tokens: float, engine: Engine, now: float
    ) -> None:
        plan.people = self._what_people_do(plan, engine, now)
        plan.line_tokens = self._pacing.allowance(plan.people)
        if plan.people is People.EXPECTED and engine.is_mid_step:
            plan.line_tokens = 0  # or whoever arrives would wait for two steps
        if plan.line_tokens == 0 or plan.preempt:
            return
        if engine.running:
            free_tokens -= _HEADROOM * self._sizes.device_cache
        lines = self._batches.in_turn(waiting, lambda ticket: True)
        for ticket in islice(lines, max(0, engine.free_places + _EXTRA_OFFERS)):
            free_tokens -= ticket.request.num_tokens
            if free_tokens < 0 and now - self._person_left_at < _IN_USE_S:
                break
            plan.start.append(ticket.request)
        if not plan.lines and not any(map(self.is_line, plan.start)):
            plan.line_tokens = 0

    def _what_people_do(self, plan: Plan, engine: Engine, now: float) -> People:
        running = [each for each in engine.running if not self.is_line(each)]
        if plan.start or any(x.num_computed_tokens < x.num_tokens - 1 for x in running):
            return People.PROMPTING
        if running:
            return People.REPLYING
        is_expected = self._people or now - self._person_left_at < _EXPECTED_S
        return People.EXPECTED if is_expected else People.AWAY

    def tokens_in_use(self, now: float) -> float:
        """Of pausing conversations, those that a batch must leave in the device's cache."""
        if self._has_host_cache:  # they are safe there, since it takes no lines
            return 0
        tokens = [0, 0]
        for conversation in self.conversations.used_since(now - _IN_USE_S):
            tokens[conversation.has_returned] += conversation.tokens
        return tokens[True] + min(tokens[False], _PART_FOR_FIRST_TURNS * self._sizes.device_cache)


def _let_smaller_ones_pass(tickets: list[Ticket], free_tokens: float, now: float) -> None:
    """vLLM starts nothing behind a request that does not fit yet, so memory would stand idle."""
    if tickets and tickets[0].request.num_tokens > free_tokens:
        first = tickets[0]
        first.passed_over_until = first.passed_over_until or now + _PASSED_OVER_S
        if now < first.passed_over_until:
            tickets.sort(key=lambda each: each.request.num_tokens > free_tokens)
