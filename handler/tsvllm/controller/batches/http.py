"""What the routes of OpenAI's and Anthropic's APIs share: uploads, and pages of lists."""

import asyncio
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import Field, File, create_form_parser
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from tsvllm.controller.batches.store import Record, Store
from tsvllm.errors import RequestError

T = TypeVar("T")
MAX_FILE_BYTES = 200 * 1024 * 1024
_MAX_JSON_BYTES = 128 * 1024
_MAX_FIELD_BYTES = 64 * 1024  # all of a form but its file
_FORM: dict[str, object] = {"MAX_MEMORY_FILE_SIZE": 0, "UPLOAD_DELETE_TMP": False}
_FORM |= {"MAX_FIELDS": 64, "MAX_FIELD_SIZE": _MAX_FIELD_BYTES // 64}
_BYTES_BETWEEN_QUOTA_CHECKS = 16 * 1024 * 1024


def as_json(value: Any) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")


async def read_json(request: Request, shape: type[T], advice_if_large: str = "") -> T:
    body = bytearray()
    async for chunk in request.stream():
        if len(body := body + chunk) > _MAX_JSON_BYTES:
            raise RequestError(f"The body is too large.{advice_if_large}", 413)
    try:
        return msgspec.json.decode(body, type=shape)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise RequestError(f"The body is not valid: {error}") from None


def page_size(request: Request, default: int, most: int) -> int:
    limit = request.query_params.get("limit", str(default))
    if not (limit.isdecimal() and len(limit) < 9 and 1 <= int(limit) <= most):
        raise RequestError(f"'limit' must be from 1 to {most}.")
    return int(limit)


def following(records: list[Record], after: str | None, oldest_first: bool) -> list[Record]:
    """The records that come after the id `after`, in the order asked for.

    `records` must be sorted oldest first. `after` may be the id of one that has been deleted since.
    """
    if oldest_first:
        return [each for each in records if not after or each.id > after]
    return [each for each in reversed(records) if not after or each.id < after]


def page(items: Sequence[dict[str, Any]], has_more: bool) -> dict[str, Any]:
    first, last = (items[0]["id"], items[-1]["id"]) if items else (None, None)
    return {"data": items, "first_id": first, "last_id": last, "has_more": has_more}


async def receive(
    request: Request, store: Store, folder: Path, write: Callable[[bytes], object]
) -> None:
    """Has `write` put the body into `folder` as it arrives, and refuses it once it is too large."""
    announced = int(request.headers.get("content-length", 0))
    _check_size(announced - _MAX_FIELD_BYTES)
    await store.check_quota(announced, folder)
    size = checked_at = 0
    try:
        async for chunk in request.stream():
            size += len(chunk)
            _check_size(size - _MAX_FIELD_BYTES)
            await asyncio.to_thread(write, chunk)
            if size - checked_at >= _BYTES_BETWEEN_QUOTA_CHECKS:
                checked_at = size
                await store.check_quota(0, folder)
    except ClientDisconnect:
        raise RequestError("The client left before its file was whole.") from None
    # The last check follows the last write, so that of two uploads one surely sees the other.
    await store.check_quota(0, folder)


def _check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise RequestError("A file may hold 200 MB at most. Split it.", 413)


async def receive_form(
    request: Request, store: Store, folder: Path
) -> tuple[Path, str, dict[str, str]]:
    """The path in `folder` and the name of a multipart form's file, and the form's other fields."""
    fields: dict[str, str] = {}
    files: list[tuple[Path, str]] = []

    def on_field(field: Field) -> None:
        fields[_as_text(field.field_name)] = _as_text(field.value)

    def on_file(file: File) -> None:
        if file.in_memory:  # it is empty
            file.flush_to_disk()
        file.close()
        if files or file.field_name != b"file":
            raise RequestError("Send one file at a time, in the part named 'file'.")
        _check_size(file.size)
        files.append((Path(os.fsdecode(file.actual_file_name or "")), _as_text(file.file_name)))

    if not (kind := request.headers.get("content-type", "")).lower().startswith("multipart/form"):
        raise RequestError("Send a multipart form, with the fields 'file' and 'purpose'.")
    try:
        headers = {"Content-Type": kind.encode("latin-1")}
        parser = create_form_parser(
            headers, on_field, on_file, config=_FORM | {"UPLOAD_DIR": str(folder)}
        )
        await receive(request, store, folder, parser.write)
    except FormParserError as error:
        if isinstance(error, OSError):  # the library's word for a file that it could not make
            raise
        raise RequestError(f"The form is malformed: {error}") from None
    if not files:
        raise RequestError("The form has no whole file in a part named 'file'.")
    return *files[0], fields


def _as_text(value: bytes | None) -> str:
    return (value or b"").decode(errors="replace")[:255]
