"""Reads and writes server-sent events."""

from collections.abc import AsyncIterable, AsyncIterator
from typing import Any

from tsvllm.worker.pipeline.reply import dumps

DONE = b"data: [DONE]\n\n"


async def read(pieces: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """The data of each event, and empty bytes for a comment.

    An event's name is left out, since each API repeats it as the `type` in the data.
    """
    unfinished, data = b"", []
    async for piece in pieces:
        *lines, unfinished = (unfinished + piece).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                data.append(line[5:].strip())
            elif line.startswith(b":"):
                yield b""
            elif data and not line.strip():
                yield b"\n".join(data)
                data = []


def encode(event: dict[str, Any], is_named: bool) -> bytes:
    name = str(event.get("type", "")) if is_named else ""
    head = f"event: {name}\n".encode() if name and name.isprintable() else b""
    return head + b"data: " + dumps(event) + b"\n\n"
