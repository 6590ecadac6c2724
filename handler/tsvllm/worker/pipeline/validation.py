"""Tries the validation of a body with very many values in a child, before the event loop runs it.

Pydantic describes every wrong value against every type that it might have had, and cannot be
interrupted. For a million wrong values, that would stall every stream for a minute.
"""

import asyncio
import os
import resource
import signal
import tempfile
from typing import IO, Any, NoReturn

from tsvllm.guards import Refusal

# Up to this many values or errors, even the worst case is a fraction of a second.
_FEW_VALUES = 3000
_FEW_ERRORS = 1000
_CPU_LIMIT_S = 2
_WAIT_LIMIT_S = 60
_TOKEN_FIELDS = ("prompt", "input", "tokens")


def has_many_values(body: bytes, payload: Any) -> bool:
    if len(body) < 2 * _FEW_VALUES or not isinstance(payload, dict):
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


class ForkedValidator:
    def __init__(self) -> None:
        self._one_at_a_time = asyncio.Lock()

    async def check(self, body_field: Any, payload: Any) -> None:
        """`body_field` is FastAPI's. Returns if validating, rightly or wrongly, is cheap enough."""
        async with self._one_at_a_time:
            with tempfile.TemporaryFile() as complaint:
                # Safe beside threads: the child only computes, and takes none of their locks.
                if (child := os.fork()) == 0:
                    _validate(body_field, payload, complaint)
                status = await _exit_status(child)
                said = os.pread(complaint.fileno(), 1000, 0).decode(errors="replace")
        if status:
            problem = (
                said or "The body has too many values to validate; are they of the right type?"
            )
            raise Refusal("validation", problem)


def _validate(body_field: Any, payload: Any, complaint: IO[bytes]) -> NoReturn:
    status = 0
    try:
        resource.setrlimit(resource.RLIMIT_CPU, (_CPU_LIMIT_S, _CPU_LIMIT_S))
        errors = body_field.validate(payload)[1]
        if len(errors or ()) > _FEW_ERRORS:
            first = f"in '{errors[0]['loc'][0]}': {errors[0]['msg']}"
            os.write(
                complaint.fileno(), f"{len(errors)} validation errors, the first {first}".encode()
            )
            status = 1
    finally:
        os._exit(status)  # any other exception is vLLM's to word


async def _exit_status(child: int) -> int:
    try:
        for _ in range(_WAIT_LIMIT_S * 100):
            await asyncio.sleep(0.01)
            ended, status = os.waitpid(child, os.WNOHANG)
            if ended:
                child = 0
                return status
        return -1
    finally:
        if child:
            os.kill(child, signal.SIGKILL)
            asyncio.get_running_loop().run_in_executor(None, os.waitpid, child, 0)
