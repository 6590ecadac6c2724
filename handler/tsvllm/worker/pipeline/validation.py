"""Validates a body with very many values in a child process, before the event loop does it.

Pydantic describes every wrong value against every type that it might have had, and cannot be
interrupted. For a million wrong values, that would stall every stream for a minute.
"""

import asyncio
import os
import resource
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

from tsvllm.guards import Refusal

# Up to this many values or errors, even the worst case is a fraction of a second.
_FEW_VALUES = 3000
_FEW_ERRORS = 1000
# A shorter body cannot hold that many values.
SHORT_BODY_BYTES = 2 * _FEW_VALUES
_CPU_LIMIT_S = 2
_WAIT_LIMIT_S = 60
_TOKEN_FIELDS = ("prompt", "input", "tokens")
_ONE_AT_A_TIME = ThreadPoolExecutor(1)


def has_many_values(payload: Any) -> bool:
    if not isinstance(payload, dict):
        return False
    waiting: list[Any] = [
        {k: v for k, v in payload.items() if not (k in _TOKEN_FIELDS and _is_token_ids(v))}
    ]
    count = 0
    while waiting and count <= _FEW_VALUES:
        value = waiting.pop()
        if isinstance(value, (dict, list)):
            count += len(value)
            waiting += value.values() if isinstance(value, dict) else value
    return count > _FEW_VALUES


def _is_token_ids(value: object) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {int} and min(value) >= 0


async def refuse_if_slow(body_field: Any, payload: Any) -> None:
    """Returns if the body is quick to validate, valid or not. `body_field` is FastAPI's."""
    await asyncio.wrap_future(_ONE_AT_A_TIME.submit(_try_in_child, body_field, payload))


def _try_in_child(body_field: Any, payload: Any) -> None:
    with tempfile.TemporaryFile() as complaint:
        # This is safe beside threads, since the child only computes and takes none of their locks.
        if (child := os.fork()) == 0:
            _validate(body_field, payload, complaint.fileno())
        if os.waitpid(child, 0)[1]:
            said = os.pread(complaint.fileno(), 1000, 0).decode(errors="replace")
            usual = "The body has too many values to validate; are they of the right type?"
            raise Refusal("validation", said or usual)


def _validate(body_field: Any, payload: Any, complaint: int) -> NoReturn:
    status = 0
    try:
        resource.setrlimit(resource.RLIMIT_CPU, (_CPU_LIMIT_S, _CPU_LIMIT_S))
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_WAIT_LIMIT_S)
        errors = body_field.validate(payload)[1]
        if len(errors or ()) > _FEW_ERRORS:
            first = f"in '{errors[0]['loc'][0]}': {errors[0]['msg']}"
            os.write(complaint, f"{len(errors)} validation errors, the first {first}".encode())
            status = 1
    finally:
        os._exit(status)  # if validation raised, vLLM will meet that too, and word the error
