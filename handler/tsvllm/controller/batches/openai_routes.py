"""OpenAI's Files and Batch APIs."""

import asyncio
import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from tsvllm.controller.batches.http import (
    as_json,
    following,
    page,
    page_size,
    read_json,
    receive_form,
)
from tsvllm.controller.batches.input_file import ENDPOINTS, MAX_REQUESTS, InputFile, find_endpoint
from tsvllm.controller.batches.records import (
    ANY_ENDPOINT,
    ENDED,
    KEPT_S,
    MESSAGES,
    Batch,
    File,
    new_id,
    now,
)
from tsvllm.controller.batches.service import Batches
from tsvllm.controller.batches.store import keep
from tsvllm.controller.http.web import caller_of
from tsvllm.errors import RequestError

_PURPOSES = ("batch", "assistants", "fine-tune", "vision", "user_data", "evals")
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
        with self._store.upload() as folder:
            path, name, form = await receive_form(request, self._store, folder)
            if (purpose := form.get("purpose")) not in _PURPOSES:
                raise RequestError(f"'purpose' must be one of {', '.join(_PURPOSES)}.")
            kept_s = _kept_s(form) or (KEPT_S if purpose == "batch" else None)
            source = InputFile(path)
            if purpose == "batch" and await asyncio.to_thread(source.has_too_many_requests):
                problem = f"A batch may hold {MAX_REQUESTS:,} requests at most. Split it."
                raise RequestError(problem, 413)
            size, id = path.stat().st_size, (await asyncio.to_thread(keep, path)).name
            key, at = caller_of(request).name, now()
            file = File(id, key, name, purpose, size, at, kept_s and at + kept_s)
            await self._store.save(file)
        return as_json(_file_object(file))

    async def _list_files(self, request: Request) -> Response:
        query, limit = request.query_params, page_size(request, 10_000, 10_000)
        if (order := query.get("order", "desc")) not in ("asc", "desc"):
            raise RequestError("'order' must be asc or desc.")
        files = self._store.all(File, caller_of(request).name)
        files = [file for file in files if query.get("purpose") in (None, file.purpose)]
        files = following(files, query.get("after"), oldest_first=order == "asc")
        listed = [_file_object(file) for file in files[:limit]]
        return as_json({"object": "list", **page(listed, len(files) > limit)})

    def _file(self, request: Request) -> File:
        return self._store.get(File, request.path_params["id"], caller_of(request).name)

    async def _read_file(self, request: Request) -> Response:
        return as_json(_file_object(self._file(request)))

    async def _delete_file(self, request: Request) -> Response:
        await self._store.delete(file := self._file(request))
        return as_json({"id": file.id, "object": "file", "deleted": True})

    async def _download(self, request: Request) -> Response:
        file = self._file(request)
        if not (path := self._store.path(file.id)).is_file():
            raise RequestError(f"The bytes of {file.id} are no longer on the server.", 404)
        return FileResponse(path, media_type="application/octet-stream", filename=file.filename)

    async def _create(self, request: Request) -> Response:
        asked = await read_json(request, _NewBatch, " Upload the requests to /v1/files.")
        key = caller_of(request).name
        endpoint, window_s = _endpoint(asked.endpoint), _seconds(asked.completion_window)
        file = self._store.get(File, asked.input_file_id, key)
        if file.purpose != "batch":
            raise RequestError(f"The file's purpose must be batch, not {file.purpose}.")
        at = now()
        batch = Batch(new_id("batch_"), key, endpoint, file.id, at, at + window_s, asked.metadata)
        if asked.output_expires_after:
            batch.output_kept_s = asked.output_expires_after.seconds
        await self._batches.create(batch)
        return as_json(_batch_object(batch))

    async def _list_batches(self, request: Request) -> Response:
        caller, query, limit = caller_of(request), request.query_params, page_size(request, 20, 100)
        of_all = caller.is_admin and query.get("all_keys") == "true"
        batches = self._store.all(Batch, None if of_all else caller.name)
        batches = [batch for batch in batches if batch.endpoint != MESSAGES]
        batches = following(batches, query.get("after"), oldest_first=False)
        listed = [
            _batch_object(batch) | ({"key": batch.key} if of_all else {})
            for batch in batches[:limit]
        ]
        return as_json({"object": "list", **page(listed, len(batches) > limit)})

    def _batch(self, request: Request, key: str | None) -> Batch:
        batch = self._store.get(Batch, request.path_params["id"], key)
        if batch.endpoint == MESSAGES:
            raise RequestError(f"{batch.id} is under /v1/messages/batches.", 404)
        return batch

    async def _read_batch(self, request: Request) -> Response:
        return as_json(_batch_object(self._batch(request, caller_of(request).name)))

    async def _cancel(self, request: Request) -> Response:
        caller = caller_of(request)
        batch = self._batch(request, None if caller.is_admin else caller.name)
        await self._batches.cancel(batch)
        return as_json(_batch_object(batch))


def _endpoint(asked: str) -> str:
    if not (found := asked if asked == ANY_ENDPOINT else find_endpoint(asked)):
        raise RequestError(f"'endpoint' must be '{ANY_ENDPOINT}' or one of {', '.join(ENDPOINTS)}.")
    # That endpoint marks the batches of Anthropic's API, whose results have another form.
    return ANY_ENDPOINT if found == MESSAGES else found


def _seconds(window: str) -> int:
    """OpenAI takes only 24h, but other services take longer windows."""
    match = re.fullmatch(r"([0-9]{1,3})([hd])", window)
    hours = int(match[1]) * (24 if match[2] == "d" else 1) if match else 0
    if not 0 < hours * 3600 <= KEPT_S:
        raise RequestError("'completion_window' must be from 1h to 30d, such as 24h.")
    return hours * 3600


def _kept_s(form: dict[str, str]) -> int | None:
    given = {name: form.get(f"expires_after[{name}]") for name in _Expiry.__struct_fields__}
    given = {name: value for name, value in given.items() if value is not None}
    try:
        return msgspec.convert(given, _Expiry, strict=False).seconds if given else None
    except msgspec.ValidationError as error:
        raise RequestError(f"'expires_after' is not valid: {error}") from None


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
        "completion_window": f"{(batch.expires_at - batch.created_at) // 3600}h",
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
