"""JSON messages, one a line, between a measurement and a helper process that holds a model."""

import json
import os
import select
import sys
from typing import IO, Any

from tsvllm.measure import progress
from tsvllm.measure.servers.child import Child


def send(pipe: IO[bytes] | None, message: Any) -> None:
    assert pipe is not None
    pipe.write(json.dumps(message).encode() + b"\n")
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
    line = child.process.stdout.readline()
    if not line:
        child.process.wait()
        child.check()
    return json.loads(line)


def claim_stdout() -> IO[bytes]:
    """In the helper: takes stdout for messages, and sends what libraries print to stderr."""
    pipe = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return pipe
