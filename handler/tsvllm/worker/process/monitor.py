"""A small process beside each worker. It runs as a script, on the standard library alone.

TorchServe ends a worker with SIGKILL, which leaves the engine on the device. So when the worker or
the front end is gone, the monitor ends the worker's process group. Until then it relays the group's
output behind a prefix, since TorchServe obeys a line that starts with [PID] or [METRICS].
"""

import os
import re
import select
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

PREFIX = "| "
_TERM_GRACE_S = 1.0
_MAX_LINE_BYTES = 16 * 1024
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


def one_line(text: str) -> str:
    """Spells out all that Java or a terminal would take for a line break or a command."""
    return _UNPRINTABLE.sub(lambda m: ascii(m[0])[1:-1], text).replace("\n", "\\n")


def _relay(data: bytes) -> None:
    lines = [
        line for line in re.split("[\r\n]", _COLOUR.sub("", data.decode(errors="replace"))) if line
    ]
    with suppress(OSError):
        # Line by line: a short write to a pipe cannot be torn by the worker's own.
        for line in lines:
            text = one_line(line)
            for start in range(0, len(text), 1000):
                os.write(1, f"{PREFIX}{text[start : start + 1000]}\n".encode())


def _parent_of(pid: int) -> int:
    try:
        return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    except (OSError, IndexError):
        return 0


def main(worker: int, front_end: int) -> None:
    partial = b""
    while os.getppid() == worker and (not front_end or _parent_of(worker) == front_end):
        if select.select([0], [], [], 0.1)[0]:
            data = partial + os.read(0, 65536)
            cut = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
            cut = len(data) if len(data) - cut > _MAX_LINE_BYTES else cut
            _relay(data[:cut])
            partial = data[cut:]
    # TorchServe would take this pipe's closing, if it came later, for a failure of the next worker.
    os.close(1)
    with suppress(ProcessLookupError):
        # Python's resource tracker outlives this first signal, and removes shared memory.
        os.killpg(worker, signal.SIGTERM)
        time.sleep(_TERM_GRACE_S)
        os.killpg(worker, signal.SIGKILL)
    # vLLM's host cache, named by `engine.lifecycle.connector`, would hold its memory for good.
    for file in Path("/dev/shm").glob(f"vllm_offload_*tsvllm-{worker}-*"):
        file.unlink(missing_ok=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
