"""The controller's end of its socket to the plugin, whose end is the Java package `controller`."""

import asyncio
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from tsvllm.controller.usage.ledger import NewUsage
from tsvllm.errors import TsvllmError
from tsvllm.protocol import Header, State, Status

_MAX_LINE_BYTES = 2**31
_READ_TIMEOUT_S = 5
_CHANGE_TIMEOUT_S = 600  # an adapter may have to be downloaded


class WorkerReport(Struct):
    slot: str  # TorchServe's id, which a worker that replaces a dead one keeps
    state: State
    pid: int
    death: str  # why its last process ended
    death_key: list[str]  # the YAML key at fault, if one is
    # These need a process that has started.
    id: str = ""
    open: int = 0
    idle_s: float = 0
    status: Status | None = None


class ModelReport(Struct):
    name: str
    version: str
    folder: str
    default: bool
    open: int
    held: int  # of the open requests, those that wait in the plugin for a worker
    workers: list[WorkerReport]
    config_file: str = ""


class Report(Struct):
    healthy: bool = False
    started: bool = False
    unsent: int = 0  # requests whose replies have not yet left
    models: list[ModelReport] = []
    usage: NewUsage = msgspec.field(default_factory=NewUsage)
    counters: dict[str, dict[str, int]] = {}


class Answer(Struct):
    status: int
    body: bytes


class Relayed(NamedTuple):
    """A message from one of a model's workers, for which the plugin has no use."""

    model: str
    message: dict[str, Any]


class _Line(Struct):
    id: int = 0  # of the call that this answers
    result: msgspec.Raw = msgspec.Raw()
    error: str = ""
    model: str = ""
    message: dict[str, Any] | None = None


class PluginError(TsvllmError):
    """TorchServe has refused a call, or what the call was meant for is gone."""


class PluginGone(PluginError):
    pass


class Plugin:
    """Calls take effect in the order in which they are made."""

    def __init__(self) -> None:
        self.connected = asyncio.Event()
        # Set when a worker's state has changed.
        self.has_news = asyncio.Event()
        self.relayed: list[Relayed] = []
        self._numbers = itertools.count(1)
        self._waiting: dict[int, asyncio.Future[_Line]] = {}
        self._writer: asyncio.StreamWriter | None = None

    async def listen(self, path: Path) -> None:
        self._server = await asyncio.start_unix_server(self._read, path, limit=_MAX_LINE_BYTES)

    async def report(self) -> Report:
        return msgspec.json.decode(await self.call("report"), type=Report)

    async def ask_model(
        self, name: str, key: str, headers: Mapping[str, str], body: bytes
    ) -> Answer:
        """Sends a request as a client with this key would. A model's name chooses the model."""
        result = await self.call("ask_model", name=name, key=key, headers=headers, body=body)
        return msgspec.json.decode(result, type=Answer)

    async def ask_worker(
        self,
        worker: Mapping[str, str],
        path: str,
        body: bytes = b"",
        headers: Mapping[str, str] = {},
    ) -> Answer:
        """A GET, or with a body a POST. A worker that is gone or stuck gives a 503."""
        headers = {**headers, Header.METHOD: "POST" if body else "GET", Header.PATH: path}
        asking = self.call("ask_worker", **worker, headers=headers, body=body)
        try:
            result = await asyncio.wait_for(asking, _CHANGE_TIMEOUT_S if body else _READ_TIMEOUT_S)
        except (PluginError, asyncio.TimeoutError):
            return Answer(503, b"")
        return msgspec.json.decode(result, type=Answer)

    async def call(self, action: str, **fields: Any) -> msgspec.Raw:
        """`docs/protocol.md` lists the actions."""
        number = next(self._numbers)
        self._send(id=number, action=action, **fields)
        self._waiting[number] = asyncio.get_running_loop().create_future()
        try:
            line = await self._waiting[number]
        except asyncio.CancelledError:
            if action == "ask_model":
                self.send("cancel", other=number)
            raise
        finally:
            del self._waiting[number]
        if line.error:
            raise PluginError(line.error) if self._writer else PluginGone(line.error)
        return line.result

    def send(self, action: str, **fields: Any) -> None:
        """As `call`, for an action whose failure the next report shows."""
        if self._writer:
            self._send(action=action, **fields)

    def _send(self, **fields: Any) -> None:
        if self._writer is None:
            raise PluginGone("TorchServe is not running")
        self._writer.write(msgspec.json.encode(fields) + b"\n")

    async def _read(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        self.connected.set()
        try:
            while (text := await reader.readline()).endswith(b"\n"):
                self._take(msgspec.json.decode(text, type=_Line))
        except (ConnectionError, asyncio.CancelledError):
            pass
        finally:
            self._writer = None
            writer.close()
            for number in self._waiting:
                self._take(_Line(number, error="TorchServe has stopped"))

    def _take(self, line: _Line) -> None:
        if (waiting := self._waiting.get(line.id)) and not waiting.done():
            waiting.set_result(line)
        elif line.message:
            self.relayed.append(Relayed(line.model, line.message))
        elif not (line.result or line.error):
            self.has_news.set()
