"""HTTP on a bare socket, for what a client library would refuse to send or would hide."""

import http.client
import io
import socket
from typing import NamedTuple

from servers import PATIENCE_S


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes


class _Unclosed(io.BufferedReader):
    def close(self):
        """http.client closes the stream after one reply."""


class Connection:
    def __init__(self, port, host="127.0.0.1"):
        self.socket = socket.create_connection((host, port), PATIENCE_S)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._stream = _Unclosed(self.socket.makefile("rb", buffering=0))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stream.raw.close()
        self.socket.close()

    def makefile(self, _mode):
        return self._stream

    def send(self, *pieces):
        for piece in pieces:
            self.socket.sendall(piece)
        return self

    def reply(self, method="GET"):
        """The next reply after any "100 Continue", or None if the server has hung up."""
        response = http.client.HTTPResponse(self, method=method)
        try:
            response.begin()
        except ConnectionError:
            return None
        return Reply(response.status, response.headers, response.read())


def request(line, *headers, body=b""):
    """The line's version defaults to HTTP/1.1. A body gets its length."""
    line += "" if " HTTP/" in line else " HTTP/1.1"
    length = [f"Content-Length: {len(body)}"] if body else []
    return "\r\n".join([line, "Host: x", *headers, *length, "", ""]).encode("latin-1") + body
