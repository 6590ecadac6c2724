"""OpenAI's Files and Batch APIs."""

import asyncio
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from tsvllm.controller.batches import uploads
from tsvllm.controller.batches.lines import MAX_LINES, InputFile
from tsvllm.controller.batches.records import (
    DAY_S,
    ENDED,
    KEPT_S,
    MESSAGES,
    Batch,
    File,
    new_id,
    now,
)
from tsvllm.controller.batches.replies import as_json, page, page_size
from tsvllm.controller.batches.service import Batches
from tsvllm.controller.batches.store import flush_to_disk
from tsvllm.controller.web import caller_of
from tsvllm.errors import RequestError

_ENDPOINTS = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses")
_PURPOSES = ("batch", "assistants", "fine-tune", "vision", "user_data", "evals")
_MAX_JSON_BYTES = 128 * 1024
_Metadata = dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]]


class _Expiry(Struct):
    seconds: Annotated[int, Meta(ge=3600, le=KEPT_S)]
    anchor: Literal["created_at"] = "created_at"


class _NewBatch(Struct):
    input_file_id: str
    endpoint: str
    completion_window: str = "24h"
    metadata: Annotated[_Metadata, Meta(max_length=16)] | None = None
    output_expires_after: _Expiry | None = None


class OpenAIRoutes:
    def __init__(self, batches: Batches) -> None:
        self._batches = batches
        self._store = batches.store
        self.routes = [
            Route("/v1/files", self._upload, methods=["POST"]),
            Route("/v1/files", self._list_files),
            Route("/v1/files/{id}", self._read_file),
            Route("/v1/files/{id}", self._delete_file, methods=["DELETE"]),
            Route("/v1/files/{id}/content", self._download),
            Route("/v1/batches", self._create, methods=["POST"]),
            Route("/v1/batches", self._list_batches),
            Route("/v1/batches/{id}", self._read_batch),
            Route("/v1/batches/{id}/cancel", self._cancel, methods=["POST"]),
        ]

    async def _upload(self, request: Request) -> Response:
        with self._store.new_file() as path:
            with path.open("wb") as output:
                form = uploads.Form(request, output)
                await uploads.receive(request, self._store, form.write)
            if form.filename is None or not form.is_whole:
                raise RequestError("The form has no whole part named 'file'.")
            if (purpose := form.get("purpose")) not in _PURPOSES:
                raise RequestError(f"'purpose' must be one of {', '.join(_PURPOSES)}.")
            kept_s = _kept_s(form) or (KEPT_S if purpose == "batch" else None)
            if purpose == "batch" and await asyncio.to_thread(InputFile(path).has_too_many_lines):
                raise RequestError(f"A batch may hold {MAX_LINES:,} lines at most. Split it.", 413)
            size = await asyncio.to_thread(flush_to_disk, path)
            key, at = caller_of(request).name, now()
            file = File(path.name, key, form.filename, purpose, size, at, kept_s and at + kept_s)
            await self._store.save(file)
        return as_json(_file_object(file))

    async def _list_files(self, request: Request) -> Response:
        query, limit = request.query_params, page_size(request, 10_000, 10_000)
        if (order := query.get("order", "desc")) not in ("asc", "desc"):
            raise RequestError("'order' must be asc or desc.")
        files = await self._store.files(
            caller_of(request).name,
            query.get("purpose"),
            query.get("after"),
            order == "asc",
            limit + 1,
        )
        listed = [_file_object(file) for file in files[:limit]]
        return as_json({"object": "list", **page(listed, len(files) > limit)})

    async def _file(self, request: Request) -> File:
        return await self._store.get(File, request.path_params["id"], caller_of(request).name)

    async def _read_file(self, request: Request) -> Response:
        return as_json(_file_object(await self._file(request)))

    async def _delete_file(self, request: Request) -> Response:
        await self._store.delete(file := await self._file(request))
        return as_json({"id": file.id, "object": "file", "deleted": True})

    async def _download(self, request: Request) -> Response:
        file = await self._file(request)
        if not (path := self._store.path(file.id)).is_file():
            raise RequestError(f"The bytes of {file.id} are no longer on the server.", 404)
        return FileResponse(path, media_type="application/octet-stream", filename=file.filename)

    async def _create(self, request: Request) -> Response:
        asked, key = await _new_batch(request), caller_of(request).name
        if asked.endpoint not in _ENDPOINTS:
            raise RequestError(f"'endpoint' must be one of {', '.join(_ENDPOINTS)}.")
        if asked.completion_window != "24h":
            raise RequestError("'completion_window' must be 24h.")
        file = await self._store.get(File, asked.input_file_id, key)
        if file.purpose != "batch":
            raise RequestError(f"The file's purpose must be batch, not {file.purpose}.")
        at = now()
        batch = Batch(
            new_id("batch_"), key, asked.endpoint, file.id, at, at + DAY_S, asked.metadata
        )
        if asked.output_expires_after:
            batch.output_kept_s = asked.output_expires_after.seconds
        await self._batches.create(batch)
        return as_json(_batch_object(batch))

    async def _list_batches(self, request: Request) -> Response:
        caller, query, limit = caller_of(request), request.query_params, page_size(request, 20, 100)
        of_all = caller.is_admin and query.get("all_keys") == "true"
        key = None if of_all else caller.name
        batches = await self._store.batches(key, False, query.get("after"), False, limit + 1)
        listed = [
            _batch_object(self._batches.current(batch)) | ({"key": batch.key} if of_all else {})
            for batch in batches[:limit]
        ]
        return as_json({"object": "list", **page(listed, len(batches) > limit)})

    async def _batch(self, request: Request, key: str | None) -> Batch:
        batch = await self._store.get(Batch, request.path_params["id"], key)
        if batch.endpoint == MESSAGES:
            raise RequestError(f"{batch.id} is under /v1/messages/batches.", 404)
        return self._batches.current(batch)

    async def _read_batch(self, request: Request) -> Response:
        return as_json(_batch_object(await self._batch(request, caller_of(request).name)))

    async def _cancel(self, request: Request) -> Response:
        caller = caller_of(request)
        batch = await self._batch(request, None if caller.is_admin else caller.name)
        return as_json(_batch_object(await self._batches.cancel(batch)))


def _kept_s(form: uploads.Form) -> int | None:
    given = {name: form.get(f"expires_after[{name}]") for name in _Expiry.__struct_fields__}
    given = {name: value for name, value in given.items() if value is not None}
    try:
        return msgspec.convert(given, _Expiry, strict=False).seconds if given else None
    except msgspec.ValidationError as error:
        raise RequestError(f"'expires_after' is not valid: {error}") from None


async def _new_batch(request: Request) -> _NewBatch:
    body = bytearray()
    async for chunk in request.stream():
        if len(body := body + chunk) > _MAX_JSON_BYTES:
            raise RequestError("The body is too large. Upload the requests to /v1/files.", 413)
    try:
        return msgspec.json.decode(body, type=_NewBatch)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise RequestError(f"The body is not valid: {error}") from None


def _file_object(file: File) -> dict[str, Any]:
    shown = ("id", "filename", "purpose", "bytes", "created_at", "expires_at")
    return {"object": "file", "status": "processed"} | {name: getattr(file, name) for name in shown}


def _batch_object(batch: Batch) -> dict[str, Any]:
    shown = ("id", "endpoint", "model", "input_file_id", "status", "created_at", "expires_at")
    statuses = ("in_progress", "finalizing", "cancelling", *ENDED)
    files = {kind: id for id, kind in batch.result_files().items()} if batch.has_ended else {}
    tally = batch.tally
    return {
        "object": "batch",
        **{name: getattr(batch, name) for name in shown},
        **{f"{status}_at": batch.reached.get(status) for status in statuses},
        "completion_window": "24h",
        "metadata": batch.metadata,
        "errors": {"object": "list", "data": batch.problems} if batch.problems else None,
        "output_file_id": files.get("output"),
        "error_file_id": files.get("error"),
        "request_counts": {
            "total": batch.total,
            "completed": tally.succeeded,
            "failed": tally.failed,
        },
        "usage": {
            "input_tokens": tally.input_tokens,
            "input_tokens_details": {"cached_tokens": tally.cached_tokens},
            "output_tokens": tally.output_tokens,
            "output_tokens_details": {"reasoning_tokens": tally.reasoning_tokens},
            "total_tokens": tally.input_tokens + tally.output_tokens,
        },
    }
