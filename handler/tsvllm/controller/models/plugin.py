"""The controller's end of its socket to the plugin, whose end is the Java package `controller`."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

import msgspec

from tsvllm.controller.models.messages import Answer, Call, ControllerRequest, News
from tsvllm.errors import TsvllmError
from tsvllm.protocol import Header

_MAX_LINE_BYTES = 2**31
_READ_TIMEOUT_S = 5
_CHANGE_TIMEOUT_S = 600  # an adapter may have to be downloaded


class PluginError(TsvllmError):
    """TorchServe has refused a call, or what the call was meant for is gone."""


class PluginGone(PluginError):
    def __init__(self) -> None:
        super().__init__("TorchServe is not running")


class Plugin:
    """Calls take effect in the order in which they are made."""

    def __init__(self) -> None:
        self.connected = asyncio.Event()
        self._numbers = itertools.count(1)
        self._waiting: dict[int, asyncio.Future[News]] = {}
        self._reader = asyncio.StreamReader()
        self._writer: asyncio.StreamWriter | None = None

    async def listen(self, path: Path) -> None:
        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._reader, self._writer = reader, writer
            self.connected.set()

        self._server = await asyncio.start_unix_server(accept, path, limit=_MAX_LINE_BYTES)

    async def news(self) -> AsyncIterator[News]:
        """Yields the plugin's reports and rows, until TorchServe stops.

        It also hands each answer to the call that waits for it, so calls return only while this is
        being read.
        """
        await self.connected.wait()
        try:
            while (line := await self._reader.readline()).endswith(b"\n"):
                news = msgspec.json.decode(line, type=News)
                if (waiting := self._waiting.get(news.id)) and not waiting.done():
                    waiting.set_result(news)
                elif news.report or news.rows:
                    yield news
        except ConnectionError:
            pass
        finally:  # also when the server stops, or a change that is being undone would wait for ever
            self._writer = None
            for waiting in self._waiting.values():
                if not waiting.done():
                    waiting.set_exception(PluginGone())

    async def ask_model(self, name: str, key: str, headers: dict[str, str], body: bytes) -> Answer:
        """Sends a batch request as a client with this key would."""
        return await self._ask(ControllerRequest(headers, body, model=name, key=key))

    async def ask_worker(
        self, worker: str, path: str, body: bytes = b"", headers: Mapping[str, str] = {}
    ) -> Answer:
        """A GET, or with a body a POST. A worker that is gone or stuck gives a 503."""
        headers = {**headers, Header.METHOD: "POST" if body else "GET", Header.PATH: path}
        asking = self._ask(ControllerRequest(headers, body, worker))
        try:
            return await asyncio.wait_for(asking, _CHANGE_TIMEOUT_S if body else _READ_TIMEOUT_S)
        except (PluginError, asyncio.TimeoutError):
            return Answer(503, b"")

    async def call(self, call: Call) -> Answer | None:
        """When this returns, a report that shows the call's effect has been taken."""
        if self._writer is None:
            raise PluginGone
        call.id = next(self._numbers)
        self._waiting[call.id] = asyncio.get_running_loop().create_future()
        self.send(call)
        try:
            news = await self._waiting[call.id]
        except asyncio.CancelledError:
            if call.request:
                self.send(Call(cancel=call.id))
            raise
        finally:
            del self._waiting[call.id]
        if news.error:
            raise PluginError(news.error)
        return news.answer

    def send(self, call: Call) -> None:
        if self._writer:
            self._writer.write(msgspec.json.encode(call) + b"\n")

    async def _ask(self, request: ControllerRequest) -> Answer:
        answer = await self.call(Call(request=request))
        assert answer is not None
        return answer
