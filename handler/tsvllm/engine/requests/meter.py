"""Counts each key's tokens where vLLM counts a reply's `usage`: in its output processor.

It needs none of our other additions to vLLM, and adds no work per token.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any

from tsvllm.engine.requests.owner import OWNER, Owner
from tsvllm.engine.requests.token_limit import Pacer, expected_tokens
from tsvllm.protocol import Usage


class Meter:
    def __init__(self) -> None:
        self._states: Mapping[str, Any] = {}
        self._open: set[Owner] = set()
        self._usage: defaultdict[str, list[int]] = defaultdict(lambda: [0, 0, 0, 0])
        self._resized: set[Owner] = set()
        # Sends the usage to the plugin early, since the key's other requests may be waiting there
        # until this prompt's length is known.
        self.report_soon: Callable[[], object] = lambda: None

    def watch(self, llm: Any) -> None:
        """From now on, each sequence that this AsyncLLM starts is noted in its owner."""
        processor, send = llm.output_processor, llm.engine_core.add_request_async
        register, self._states = processor.add_request, processor.request_states
        pacer = Pacer(self._states, send)

        def register_and_note(request: Any, *args: Any, **kwargs: Any) -> None:
            is_new = request.request_id not in self._states  # a streamed input comes in parts
            register(request, *args, **kwargs)
            if is_new and (owner := OWNER.get()):
                owner.sent_at = owner.sent_at or time.monotonic()
                owner.sequences.append(self._states[request.request_id])
                self._open.add(owner)
                if owner.reservation:
                    self._resized.add(owner)
                    self.report_soon()

        processor.add_request = register_and_note
        llm.engine_core.add_request_async = pacer.send

    def charge(self, owner: Owner) -> None:
        """Brings the owner's counts up to date, and adds what is new to its key's usage."""
        prompt, cached, output = map(sum, zip((0, 0, 0), *owner.remote_tokens, strict=True))
        is_open = False
        for state in owner.sequences:
            is_open = is_open or state.request_id in self._states
            if state.is_prefilling:
                continue
            if state.request_index == 0:  # `usage` counts a prompt once, whatever `n` is
                prompt += state.prompt_len
                cached += state.num_cached_tokens
            if state.detokenizer is not None:
                output += state.detokenizer.num_output_tokens()
        is_charged_here = not owner.batch  # the controller charges for results
        if is_charged_here and (prompt > owner.prompt_tokens or output > owner.output_tokens):
            usage = self._usage[owner.key]
            usage[0] += prompt - owner.prompt_tokens
            usage[1] += cached - owner.cached_tokens
            usage[2] += output - owner.output_tokens
            if owner.reservation:
                self._resized.add(owner)
        owner.prompt_tokens, owner.cached_tokens, owner.output_tokens = prompt, cached, output
        if not is_open:
            self._open.discard(owner)

    def charge_open(self, but: Collection[Owner] = ()) -> None:
        for owner in self._open.difference(but):
            self.charge(owner)

    def count_request(self, owner: Owner) -> None:
        self._usage[owner.key][3] += 1

    def take_usage(self) -> Usage | None:
        """What the plugin has not been told yet."""
        if not (self._usage or self._resized):
            return None
        reservations = {owner.reservation: self._still_expected(owner) for owner in self._resized}
        usage = Usage(dict(self._usage), reservations)
        self._usage.clear()
        self._resized.clear()
        return usage

    def _still_expected(self, owner: Owner) -> int:
        expected = sum(expected_tokens(state, self._states) for state in owner.sequences)
        return max(0, expected - owner.prompt_tokens - owner.output_tokens)
