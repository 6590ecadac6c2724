"""Tells an ensemble's engine that a request's client has left.

Triton marks only the steps that it schedules after a cancellation, so the engine's step, which is
running by then, never learns of it. The engine therefore sends a probe down the ensemble now and
then. Postprocessing gets that as a new step, sees the mark, and answers over a local socket.
"""

import math
import secrets
import socket
from contextlib import suppress

from cachetools import TTLCache

# A report expires, since its request may have ended by itself, and then nobody asks for it.
_KEEP_S = 60


def _socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)


def _address(inbox: str) -> str:
    return f"\0tsvllm-cancelled-{inbox}"  # Linux's abstract names leave no file behind


class Inbox:
    """The engine's end. Each model has a process of its own, whose end closes the socket."""

    def __init__(self) -> None:
        self.name = secrets.token_hex(8)
        self._socket = _socket()
        self._socket.bind(_address(self.name))
        self._cancelled: TTLCache[bytes, bool] = TTLCache(math.inf, _KEEP_S)

    def is_cancelled(self, request: str) -> bool:
        with suppress(BlockingIOError):
            while True:
                self._cancelled[self._socket.recv(256)] = True
        return request.encode() in self._cancelled


def report_cancelled(inbox: str, request: str) -> None:
    with suppress(OSError), _socket() as sender:  # if the inbox is full, the next probe tries again
        sender.sendto(request.encode(), _address(inbox))
