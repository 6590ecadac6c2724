"""Reads an HTTP/1.1 reply as its bytes arrive. A general client costs several times as much."""

_MAX_HEAD_BYTES = 64 * 1024


class BadReply(Exception):
    """The bytes are not the reply that was expected."""


class ReplyReader:
    """One reply. `status` is 0 until its head is whole."""

    def __init__(self) -> None:
        self.status = 0
        self.done = False
        self.keep_alive = True
        self._held = b""
        self._chunked = False
        self._left: int | None = None  # None: the body ends with the connection

    def feed(self, data: bytes) -> bytes:
        """Returns the part of the body that `data` completes."""
        if self._held:
            data, self._held = self._held + data, b""
        if not self.status:
            data = self._read_head(data)
            if not self.status:
                return b""
        if self._chunked:
            return self._read_chunks(data)
        if self._left is not None:
            data = data[: self._left]
            self._left -= len(data)
            self.done = not self._left
        return data

    def close(self) -> None:
        if self.status and not self._chunked and self._left is None:
            self.done = True

    def _read_head(self, data: bytes) -> bytes:
        head, found, rest = data.partition(b"\r\n\r\n")
        if not b"HTTP/1.".startswith(data[:7]) or len(head) > _MAX_HEAD_BYTES:
            raise BadReply("the reply is not HTTP/1.1")
        if not found:
            self._held = data
            return b""
        first, *lines = head.lower().split(b"\r\n")
        headers = {name: value.strip() for name, _, value in (x.partition(b":") for x in lines)}
        status = _number(first[9:12], 10)
        if status < 200:  # interim, as `100 Continue` is
            return self._read_head(rest)
        self.status = status
        self._chunked = b"chunked" in headers.get(b"transfer-encoding", b"")
        if b"content-length" in headers:
            self._left = _number(headers[b"content-length"], 10)
        framed = self._chunked or self._left is not None
        closing = first.startswith(b"http/1.0") or headers.get(b"connection") == b"close"
        self.keep_alive = framed and not closing
        return rest

    def _read_chunks(self, data: bytes) -> bytes:
        body = b""
        at = 0
        while (line_end := data.find(b"\r\n", at)) >= 0:
            size = _number(data[at:line_end].partition(b";")[0], 16)
            if not size:
                self.done = data.find(b"\r\n\r\n", line_end) >= 0
                break
            end = line_end + 2 + size
            if end + 2 > len(data):
                break
            body += data[line_end + 2 : end]
            at = end + 2
        self._held = data[at:]
        return body


def _number(text: bytes, base: int) -> int:
    try:
        if (number := int(text, base)) >= 0:
            return number
    except ValueError:
        pass
    raise BadReply("the reply is not valid HTTP")
