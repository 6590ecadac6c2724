"""Keeps a request with many prompts or a large `n` from going far past its key's token limit.

The plugin checks a key only when a request comes. So here such a request's sequences start only as
fast as the tokens that the key had left can pay for them.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from tsvllm.engine.requests.owner import OWNER, Owner
from tsvllm.errors import RequestError
from tsvllm.guards import Refusal

# An ordinary request is never cut short: this many sequences start whatever they cost.
ALWAYS_STARTED = 8
# How far past its limit a key must be, before a request that has cost tokens is given up.
GRACE_TOKENS = 1024
# What an unfinished sequence is expected to write, unless its max_tokens is less.
_USUAL_OUTPUT_TOKENS = 512
_POLL_EVERY_S = 0.02

Send = Callable[[Any], Awaitable[None]]


class Pacer:
    def __init__(self, open_states: Mapping[str, Any], send: Send) -> None:
        """`open_states` has vLLM's RequestState for each sequence that has not ended."""
        self._open_states = open_states
        self._send = send
        self._waiting: dict[Owner, deque[Any]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def send(self, request: Any) -> None:
        owner = OWNER.get()
        if owner is None or owner.tokens_left is None or len(owner.sequences) <= ALWAYS_STARTED:
            return await self._send(request)
        if owner not in self._waiting:
            self._waiting[owner] = deque()
            task = asyncio.ensure_future(self._send_in_turn(owner, owner.tokens_left))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self._waiting[owner].append(request)

    async def _send_in_turn(self, owner: Owner, tokens_left: int) -> None:
        waiting, limit = self._waiting[owner], tokens_left + GRACE_TOKENS
        try:
            while waiting:
                unsent = {request.request_id for request in waiting}
                started = [each for each in owner.sequences if each.request_id not in unsent]
                if sum(map(_spent, started)) > limit and len(started) >= ALWAYS_STARTED:
                    raise _past_the_limit(len(started), len(owner.sequences), tokens_left)
                expected = sum(expected_tokens(each, self._open_states) for each in started)
                count = len(started)
                while waiting and (expected <= limit or count < ALWAYS_STARTED):
                    request = waiting.popleft()
                    if state := self._open_states.get(request.request_id):  # else it was aborted
                        expected += expected_tokens(state, self._open_states)
                        count += 1
                        await self._send(request)
                if waiting:
                    await asyncio.sleep(_POLL_EVERY_S)
        except RequestError as error:
            owner.fail(error)
        except Exception as error:
            owner.fail(RequestError(f"The engine cannot take this request: {error}", 503))
        finally:
            del self._waiting[owner]


def expected_tokens(state: Any, open_states: Mapping[str, Any]) -> int:
    """What a sequence is likely to have used once it has ended."""
    if state.request_id not in open_states:
        return _spent(state)
    output = min(state.max_tokens_param or 0, _USUAL_OUTPUT_TOKENS)
    return max(_spent(state), _prompt_tokens(state) + output)


def _prompt_tokens(state: Any) -> int:
    return state.prompt_len if state.request_index == 0 else 0


def _spent(state: Any) -> int:
    if state.is_prefilling:
        return 0
    output = state.detokenizer.num_output_tokens() if state.detokenizer is not None else 0
    return _prompt_tokens(state) + output


def _past_the_limit(started: int, asked: int, tokens_left: int) -> Refusal:
    problem = (
        f"This key had {tokens_left} tokens left, and the first {started} of this request's "
        f"{asked} sequences have used far more. Send fewer prompts at a time, or a smaller 'n'."
    )
    refusal = Refusal("tokens", problem, 429)
    refusal.headers["x-should-retry"] = "false"  # the same request would cost as much again
    return refusal
