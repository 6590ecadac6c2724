"""What the routes of OpenAI's and Anthropic's APIs share: uploads, and pages of lists."""

import asyncio
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from tsvllm.controller.batches.store import Record, Store
from tsvllm.errors import RequestError

MAX_FILE_BYTES = 200 * 1024 * 1024
_MAX_FIELD_BYTES = 64 * 1024  # all of a form but its file
_PIECE_BYTES = 1024 * 1024
_PIECES_BETWEEN_QUOTA_CHECKS = 16


def as_json(value: Any) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")


def page_size(request: Request, default: int, most: int) -> int:
    limit = request.query_params.get("limit", str(default))
    if not (limit.isdecimal() and len(limit) < 9 and 1 <= int(limit) <= most):
        raise RequestError(f"'limit' must be from 1 to {most}.")
    return int(limit)


def following(records: list[Record], after: str | None, oldest_first: bool) -> list[Record]:
    """Takes records oldest first. `after` may be the id of one that has been deleted since."""
    if oldest_first:
        return [each for each in records if not after or each.id > after]
    return [each for each in reversed(records) if not after or each.id < after]


def page(items: Sequence[dict[str, Any]], has_more: bool) -> dict[str, Any]:
    first, last = (items[0]["id"], items[-1]["id"]) if items else (None, None)
    return {"data": items, "first_id": first, "last_id": last, "has_more": has_more}


async def receive(
    request: Request, store: Store, output: BinaryIO, write: Callable[[bytes], object]
) -> None:
    """Has `write` put the body into `output` as it arrives, and refuses it once it is too large."""
    announced = int(request.headers.get("content-length", 0))
    _check_size(announced - _MAX_FIELD_BYTES)
    await store.check_quota(announced, Path(output.name))
    piece, size, pieces = bytearray(), 0, 0
    try:
        async for chunk in request.stream():
            piece += chunk
            size += len(chunk)
            _check_size(size - _MAX_FIELD_BYTES)
            if len(piece) >= _PIECE_BYTES:
                await asyncio.to_thread(write, bytes(piece))
                piece.clear()
                if (pieces := pieces + 1) % _PIECES_BETWEEN_QUOTA_CHECKS == 0:
                    await store.check_quota(0, Path(output.name))
    except ClientDisconnect:
        raise RequestError("The client left before its file was whole.") from None
    await asyncio.to_thread(write, bytes(piece))
    # The last check follows the last write, so that of two uploads one surely sees the other.
    output.flush()
    await store.check_quota(0, Path(output.name))


def _check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise RequestError("A file may hold 200 MB at most. Split it.", 413)


class Form:
    """Parses a multipart form. The part named `file` goes to `output`, and the rest is kept."""

    def __init__(self, request: Request, output: BinaryIO) -> None:
        kind, options = parse_options_header(request.headers.get("content-type"))
        if kind != b"multipart/form-data" or not 0 < len(options.get(b"boundary", b"")) <= 200:
            raise RequestError("Send a multipart form, with the fields 'file' and 'purpose'.")
        self.filename: str | None = None
        self.is_whole = False
        self._output = output
        self._fields: dict[str, bytearray] = {}
        self._field_bytes = 0
        self._header, self._value, self._name = bytearray(), bytearray(), ""
        self._parser = MultipartParser(
            options[b"boundary"],
            {
                "on_header_field": lambda data, a, b: self._keep(self._header, data[a:b]),
                "on_header_value": lambda data, a, b: self._keep(self._value, data[a:b]),
                "on_header_end": self._end_header,
                "on_part_data": lambda data, a, b: self._add(data[a:b]),
                "on_end": self._end,
            },
        )

    def write(self, piece: bytes) -> None:
        try:
            self._parser.write(piece)
        except FormParserError as error:
            raise RequestError(f"The form is malformed: {error}") from None

    def get(self, name: str) -> str | None:
        return self._fields[name].decode(errors="replace") if name in self._fields else None

    def _keep(self, kept: bytearray, data: bytes) -> None:
        self._field_bytes += len(data)
        if self._field_bytes > _MAX_FIELD_BYTES:
            raise RequestError("The form's fields are too long. Name the file's part 'file'.")
        kept += data

    def _end_header(self) -> None:
        if self._header.lower() == b"content-disposition":
            _, options = parse_options_header(bytes(self._value))
            self._name = options.get(b"name", b"").decode(errors="replace")
            if self._name == "file":
                if self.filename is not None:
                    raise RequestError("Send one file at a time.")
                self.filename = options.get(b"filename", b"file").decode(errors="replace")[:255]
        self._header, self._value = bytearray(), bytearray()

    def _add(self, data: bytes) -> None:
        if self._name == "file":
            self._output.write(data)
            _check_size(self._output.tell())
        else:
            self._keep(self._fields.setdefault(self._name, bytearray()), data)

    def _end(self) -> None:
        self.is_whole = True
