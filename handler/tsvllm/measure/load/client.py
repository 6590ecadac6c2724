"""Sends streamed requests over kept-alive connections, at a few microseconds a token."""

import asyncio
import json
import resource
import ssl
from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter
from typing import Any, cast

import httptools
import httpx

from tsvllm.errors import ConfigError
from tsvllm.measure.load.sample import EventReader, Sample, error_message

# uvicorn closes a connection after 5 idle seconds; a request must not race with that.
_MAX_IDLE_S = 4.0
TIMED_OUT = "no whole reply"
_MAX_ERROR_BYTES = 64 * 1024
_CONNECT_BATCH = 64  # more at once could overflow the listen backlog of a server


@dataclass(frozen=True)
class Access:
    """How to call any server of a measurement."""

    key: str | None = None
    model: str | None = None
    timeout_s: float = 600
    new_connections: bool = False  # each request opens its own
    # The key came from the environment, so it is not sent to other hosts.
    is_key_implicit: bool = False

    @property
    def headers(self) -> dict[str, str]:
        if self.key and not (self.key.isascii() and self.key.isprintable()):
            raise ConfigError("the API key must be printable ASCII")
        return {"Authorization": f"Bearer {self.key.strip()}"} if self.key else {}


class _Connection(asyncio.Protocol):
    """Carries one request at a time. The parser calls the `on_` methods."""

    def __init__(self) -> None:
        self.open = True
        self.idle_since = perf_counter()
        self._parser = httptools.HttpResponseParser(self)
        self._finished: asyncio.Future[None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    async def exchange(self, request: bytes, sample: Sample, timeout_s: float) -> None:
        loop = asyncio.get_running_loop()
        self._sample = sample
        self._status = 0
        self._events = EventReader(sample)
        self._error_body = b""
        finished = self._finished = loop.create_future()
        timer = loop.call_later(timeout_s, self._fail, f"{TIMED_OUT} within {timeout_s:g} s")
        if self.open:
            self._transport.write(request)
        else:
            self._fail("the server closed the connection")
        try:
            await finished
        finally:
            timer.cancel()
        self.idle_since = perf_counter()

    def data_received(self, data: bytes) -> None:
        if self._finished is None:
            self.close()
            return
        self._now = perf_counter()
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError as error:
            self._fail(str(error.__context__))
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._fail("the reply is not valid HTTP/1.1")

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        if self._status == 200:
            self._events.feed(body, self._now)
        elif len(self._error_body) < _MAX_ERROR_BYTES:
            self._error_body += body

    def on_message_complete(self) -> None:
        if self._status >= 200:  # not an interim reply, such as `100 Continue`
            if not self._parser.should_keep_alive():
                self.close()
            self._end(self._problem())

    def connection_lost(self, exc: Exception | None) -> None:
        self.open = False
        if self._finished is not None:
            # A reply with no length ends with its connection.
            ended = self._status > 200 or self._events.ended
            self._end(self._problem() if ended else "the server closed the connection")

    def _problem(self) -> str | None:
        if self._status != 200:
            return f"HTTP {self._status}: {error_message(self._error_body)}"
        return self._events.problem()

    def _fail(self, error: str) -> None:
        self.close()
        self._end(error)

    def _end(self, error: str | None) -> None:
        finished, self._finished = self._finished, None
        if finished is not None and not finished.done():
            self._sample.error = error
            finished.set_result(None)

    def close(self) -> None:
        self.open = False
        self._transport.abort()


class Client:
    """A general HTTP library would spend more CPU on each token than the servers that we time."""

    def __init__(self, url: str, access: Access) -> None:
        self._url = httpx.URL(url)
        self._access = access
        self._tls = ssl.create_default_context() if self._url.scheme == "https" else None
        headers = {"Host": self._url.netloc.decode(), "Content-Type": "application/json"}
        headers |= access.headers
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self._idle: list[_Connection] = []
        self._all: list[_Connection] = []
        # Each client is a socket, and the usual soft limit is 1,024 files.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    def encode(self, body: dict[str, Any]) -> bytes:
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        content = json.dumps({"model": self._access.model} | body).encode()
        head = f"POST {self._url.raw_path.decode().rstrip('/')}{path} HTTP/1.1\r\n{self._headers}"
        return f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content

    async def connect(self, count: int) -> None:
        """Opens connections before the clock starts, so that no TTFT includes a handshake."""
        for done in range(0, 0 if self._access.new_connections else count, _CONNECT_BATCH):
            batch = [self._connect() for _ in range(min(_CONNECT_BATCH, count - done))]
            # One that fails is tried again by a request, which then counts as failed.
            opened = await asyncio.gather(*batch, return_exceptions=True)
            self._idle += [each for each in opened if isinstance(each, _Connection)]

    async def _connect(self) -> _Connection:
        address = self._url.host, self._url.port or (443 if self._tls else 80)
        opening = asyncio.get_running_loop().create_connection(_Connection, *address, ssl=self._tls)
        _, connection = await asyncio.wait_for(opening, self._access.timeout_s)
        self._all.append(connection)
        return connection

    def _reusable(self, now: float) -> _Connection | None:
        while self._idle:
            connection = self._idle.pop()
            if connection.open and now - connection.idle_since < _MAX_IDLE_S:
                return connection
            connection.close()
        return None

    async def send(self, request: bytes, sample: Sample) -> Sample:
        try:
            connection = self._reusable(sample.start) or await self._connect()
        except (OSError, asyncio.TimeoutError) as error:
            sample.error = f"cannot connect: {str(error) or 'timed out'}"
            return sample
        await connection.exchange(request, sample, self._access.timeout_s)
        if self._access.new_connections:
            connection.close()
        self._idle.append(connection)
        return sample

    def close(self) -> None:
        for connection in self._all:
            with suppress(RuntimeError):
                connection.close()
