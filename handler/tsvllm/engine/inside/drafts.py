"""Ties the rule for the number of drafts to vLLM's scheduler."""

from typing import Any

from tsvllm.engine.inside.queue.drafts import DraftRule


class Drafts:
    """Controls the draft tokens of any kind of speculative decoding.

    `DraftRule` chooses their number only if tsvllm, and not the user, has turned speculation on.
    """

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._rule: DraftRule | None = None
        self._limits: dict[int, list[int]] = {}
        self._seeded: set[Any] = set()
        self._wanting_exact_logprobs: set[Any] = set()

    def start_rule(self) -> None:
        """vLLM reads the number of drafts from a table by batch size, which we then lower."""
        table = self._scheduler.dynamic_sd_lookup
        self._rule = DraftRule(table)
        self._limits = {count: [min(count, each) for each in table] for count in {0, *table}}

    def stop(self) -> None:
        if self._rule:
            self._scheduler.dynamic_sd_lookup, self._rule = self._limits[0], None

    def open(self, request: Any) -> None:
        params = request.sampling_params
        if params and params.seed is not None:
            self._seeded.add(request)
        if self._rule and params and params.logprob_token_ids:
            self._wanting_exact_logprobs.add(request)

    def close(self, request: Any) -> None:
        self._seeded.discard(request)
        self._wanting_exact_logprobs.discard(request)
        if self._rule:
            self._rule.close(request.request_id)

    def before_step(self, without_drafts: list[Any]) -> None:
        """Drops the drafts that must not be verified, and sets how many the step will make.

        Checking a draft draws other random numbers than sampling does, which would change a seeded
        reply. And vLLM cannot give the logprobs of chosen tokens in a step that checks any draft.
        """
        running = self._scheduler.running
        excluded = (
            set(running) if self._wanting_exact_logprobs else {*self._seeded, *without_drafts}
        )
        for request in excluded:
            request.spec_token_ids = []
        if self._rule and self._rule.may_draft(len(running)):
            count = self._rule.choose([x.request_id for x in running if x not in excluded])
            self._scheduler.dynamic_sd_lookup = self._limits[count]

    def after_step(self, step: Any, output: Any, seconds: float) -> None:
        size, drafts = len(step.num_scheduled_tokens), step.scheduled_spec_decode_tokens
        if not (self._rule and self._rule.may_draft(size)):
            return
        for name, new in zip(output.req_ids, output.sampled_token_ids or (), strict=False):
            if new and (request := self._scheduler.requests.get(name)):
                drafted = len(drafts.get(name, ()))
                self._rule.note_output(name, request.all_token_ids, drafted, len(new))
        drafted = sum(map(len, drafts.values()))
        if size and step.total_num_scheduled_tokens == size + drafted and seconds > 0:
            self._rule.note_step(size, max(map(len, drafts.values()), default=0), seconds)
