"""Pickled messages between a measurement and a helper process that holds a model."""

import os
import pickle
import select
import sys
from typing import IO, Any

from tsvllm.measure import progress
from tsvllm.measure.servers.child import Child


def send(pipe: IO[bytes] | None, message: Any) -> None:
    assert pipe is not None
    pickle.dump(message, pipe)
    pipe.flush()


def has_message(child: Child, wait_s: float = 0) -> bool:
    assert child.process.stdout is not None
    return bool(select.select([child.process.stdout], [], [], wait_s)[0])


def receive(child: Child, waiting_for: str) -> Any:
    """The answer to the last message. Raises ChildFailed if the process ends instead."""
    assert child.process.stdout is not None
    while not has_message(child, 0.5):
        child.check()
        progress.status(waiting_for)
    if not child.process.stdout.peek(1):  # type: ignore[attr-defined]
        child.process.wait()
        child.check()
    return pickle.load(child.process.stdout)


def next_order() -> Any:
    """In the helper: waits for a message. None means that no more will come."""
    try:
        return pickle.load(sys.stdin.buffer)
    except EOFError:
        return None


def claim_stdout() -> IO[bytes]:
    """In the helper: takes stdout for messages, and sends what libraries print to stderr."""
    pipe = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return pipe
