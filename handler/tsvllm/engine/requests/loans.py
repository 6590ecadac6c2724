"""Lets a replica whose engine is being rebuilt run its open requests on another replica's engine.

The borrower keeps its clients, their text and their usage. Only vLLM's own requests and outputs
pass between the two workers. When the connection ends, so does the loan.
"""

import asyncio
import struct
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import msgspec

from tsvllm.engine.requests.client import StableClient
from tsvllm.engine.requests.owner import Owner

_SIZE = struct.Struct(">I")
_READY, _ADD, _ABORT, _OUTPUTS = range(4)
_ANSWER_TIMEOUT_S = 1


class _Link:
    """A message is its kind and a list of buffers, as vLLM's encoder makes them."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        from vllm.v1.serial_utils import MsgpackEncoder

        self._reader, self._writer, self._encoder = reader, writer, MsgpackEncoder()

    def send(self, kind: int, value: Any = None) -> None:
        if not self._writer.is_closing():
            data = msgspec.msgpack.encode((kind, self._encoder.encode(value)))
            self._writer.write(_SIZE.pack(len(data)) + data)

    async def receive(self) -> tuple[int, list[bytearray]]:
        """Raises EOFError or OSError once the other side has gone."""
        [size] = _SIZE.unpack(await self._reader.readexactly(_SIZE.size))
        data = await self._reader.readexactly(size)
        return msgspec.msgpack.decode(data, type=tuple[int, list[bytearray]])

    def close(self) -> None:
        self._writer.transport.abort()


class BorrowedEngine:
    """Has as much of vLLM's client for an engine as `StableClient` uses."""

    def __init__(self, link: _Link) -> None:
        self.resources = SimpleNamespace(engine_dead=False)
        self.outputs_queue: asyncio.Queue[Any] = asyncio.Queue()
        self._link = link

    @classmethod
    async def at(cls, socket_path: Path) -> "BorrowedEngine | None":
        """None unless a worker listens there, and says that its engine is ready."""
        with suppress(OSError):
            link = _Link(*await asyncio.open_unix_connection(socket_path))
            with suppress(EOFError, OSError, asyncio.TimeoutError):
                await asyncio.wait_for(link.receive(), _ANSWER_TIMEOUT_S)
                return cls(link)
            link.close()
        return None

    async def add_request_async(self, request: Any) -> None:
        self._link.send(_ADD, request)

    async def abort_requests_async(self, request_ids: list[str]) -> None:
        self._link.send(_ABORT, request_ids)

    async def get_output_async(self) -> Any:
        return await self.outputs_queue.get()

    async def read_until_closed(self) -> None:
        from vllm.v1.engine import EngineCoreOutputs
        from vllm.v1.serial_utils import MsgpackDecoder

        decoder = MsgpackDecoder(EngineCoreOutputs)
        with suppress(EOFError, OSError):
            while True:
                _, buffers = await self._link.receive()
                self.outputs_queue.put_nowait(decoder.decode(buffers))

    def close(self) -> None:
        self._link.close()


class Loan:
    """The lender's side. The borrower's requests are on record here, so we are not idle."""

    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        client: StableClient,
        adapters: Mapping[str, Any],
    ) -> None:
        self._link = _Link(reader, writer)
        self._client = client
        self._adapters = adapters
        self._owner = Owner(fail=lambda error: self._link.close(), is_borrower=True)
        self._ids: set[str] = set()
        self._salt = uuid.uuid4().hex

    async def serve(self) -> None:
        from vllm.v1.engine import EngineCoreRequest
        from vllm.v1.serial_utils import MsgpackDecoder

        decoder = MsgpackDecoder(EngineCoreRequest)
        self._client.listeners.append(self._pass_on)
        try:
            self._link.send(_READY)
            with suppress(EOFError, OSError):
                while True:
                    kind, buffers = await self._link.receive()
                    if not self._client.has_own_engine:
                        break
                    if kind == _ADD:
                        await self._add(decoder.decode(buffers))
                    else:
                        await self._abort(set(msgspec.msgpack.decode(buffers[0])))
        finally:
            self._client.listeners.remove(self._pass_on)
            self._link.close()
            await self._abort(self._ids)

    async def _add(self, request: Any) -> None:
        if theirs := request.lora_request:
            # Each worker numbers its adapters by itself.
            request.lora_request = self._adapters.get(theirs.lora_name)
            if not request.lora_request or request.lora_request.lora_path != theirs.lora_path:
                return  # it has been removed or replaced, so this request waits for its own engine
            # Our KV cache may hold blocks from earlier weights of an adapter with this name.
            request.cache_salt = f"{self._salt}{request.cache_salt or ''}"
        self._ids.add(request.request_id)
        await self._client.add(request, self._owner)

    async def _abort(self, request_ids: set[str]) -> None:
        ours, self._ids = self._ids & request_ids, self._ids - request_ids
        await self._client.abort_requests_async(list(ours))

    def _pass_on(self, step: Any) -> None:
        if theirs := [output for output in step.outputs if output.request_id in self._ids]:
            self._ids -= {output.request_id for output in theirs if output.finished}
            self._link.send(
                _OUTPUTS, msgspec.structs.replace(step, outputs=theirs, scheduler_stats=None)
            )
