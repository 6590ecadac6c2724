"""Tells an ensemble's engine that a request's client has left.

Triton marks only the steps that it schedules after a cancellation, so the engine's step, which is
running by then, never learns of it. The engine therefore sends a probe down the ensemble now and
then. Postprocessing gets that as a new step, sees the mark, and answers over a local socket.
"""

import secrets
import socket
from collections.abc import Iterator
from contextlib import suppress

PROBE_S = 1.0


def _socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)


def _address(inbox: str) -> str:
    return f"\0tsvllm-cancelled-{inbox}"  # Linux's abstract names leave no file behind


class Inbox:
    """The engine's end."""

    def __init__(self) -> None:
        self.name = secrets.token_hex(8)
        self.socket = _socket()
        self.socket.bind(_address(self.name))

    def cancelled(self) -> Iterator[str]:
        with suppress(BlockingIOError):
            while True:
                yield self.socket.recv(256).decode(errors="replace")


def report_cancelled(inbox: str, request: str) -> None:
    with suppress(OSError), _socket() as sender:  # if the inbox is full, the next probe tries again
        sender.sendto(request.encode(), _address(inbox))
