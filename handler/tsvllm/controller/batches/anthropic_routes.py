"""Anthropic's Message Batches API. Its requests become an input file like OpenAI's."""

import asyncio
import codecs
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ijson
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from tsvllm.controller.batches.http import as_json, following, page, page_size, receive
from tsvllm.controller.batches.input_file import MAX_REQUESTS, InputFile
from tsvllm.controller.batches.records import DAY_S, MESSAGES, Batch, new_id, now
from tsvllm.controller.batches.service import Batches
from tsvllm.controller.batches.store import keep
from tsvllm.controller.http.web import caller_of
from tsvllm.errors import RequestError

_ROOT = "/v1/messages/batches"
_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
_PIECE_BYTES = 256 * 1024


class AnthropicRoutes:
    def __init__(self, batches: Batches) -> None:
        self._batches = batches
        self._store = batches.store
        self.routes = [
            Route(_ROOT, self._create, methods=["POST"]),
            Route(_ROOT, self._list),
            Route(_ROOT + "/{id}", self._read),
            Route(_ROOT + "/{id}", self._delete, methods=["DELETE"]),
            Route(_ROOT + "/{id}/cancel", self._cancel, methods=["POST"]),
            Route(_ROOT + "/{id}/results", self._results),
        ]

    async def _create(self, request: Request) -> Response:
        with self._store.upload() as folder:
            body, lines = folder / "body", folder / "lines"
            with body.open("wb") as output:
                await receive(request, self._store, folder, output.write)
            total = await asyncio.to_thread(_write_lines, body, lines)
            await asyncio.to_thread(body.unlink)
            file = await asyncio.to_thread(keep, lines)
            key, at = caller_of(request).name, now()
            batch = Batch(new_id("msgbatch_"), key, MESSAGES, file.name, at, at + DAY_S)
            batch.total = total
            await self._batches.create(batch)
        return as_json(_batch_object(batch, request))

    async def _list(self, request: Request) -> Response:
        query, limit = request.query_params, page_size(request, 20, 1000)
        key, before = caller_of(request).name, query.get("before_id")
        batches = [batch for batch in self._store.all(Batch, key) if batch.endpoint == MESSAGES]
        batches = following(batches, before or query.get("after_id"), oldest_first=bool(before))
        newest_first = sorted(batches[:limit], key=lambda batch: batch.id, reverse=True)
        listed = [_batch_object(batch, request) for batch in newest_first]
        return as_json(page(listed, len(batches) > limit))

    def _batch(self, request: Request) -> Batch:
        batch = self._store.get(Batch, request.path_params["id"], caller_of(request).name)
        if batch.endpoint != MESSAGES:
            raise RequestError(f"{batch.id} is under /v1/batches.", 404)
        return batch

    def _ended_batch(self, request: Request) -> Batch:
        if not (batch := self._batch(request)).has_ended:
            raise RequestError("The batch has not ended yet. Wait for it, or cancel it.")
        return batch

    async def _read(self, request: Request) -> Response:
        return as_json(_batch_object(self._batch(request), request))

    async def _cancel(self, request: Request) -> Response:
        await self._batches.cancel(batch := self._batch(request))
        return as_json(_batch_object(batch, request))

    async def _delete(self, request: Request) -> Response:
        await self._store.delete(batch := self._ended_batch(request))
        ids = {"id": batch.id, "message_batch_id": batch.id}
        return as_json({"type": "message_batch_deleted", **ids})

    async def _results(self, request: Request) -> Response:
        batch = self._ended_batch(request)
        paths = [self._store.path(file_id) for file_id in batch.result_files()]
        if not all(path.is_file() for path in paths):
            raise RequestError(f"The results of {batch.id} are no longer on the server.", 404)
        return StreamingResponse(_joined(paths), media_type="application/x-jsonl")


def _write_lines(body: Path, lines: Path) -> int:
    """Returns how many requests there are. It holds one of them in memory at a time."""
    with body.open("rb") as source, lines.open("w", encoding="ascii") as output:
        source.seek(3 if source.read(3) == codecs.BOM_UTF8 else 0)
        try:
            for index, item in enumerate(ijson.items(source, "requests.item")):
                if index == MAX_REQUESTS:
                    raise RequestError(f"A batch may hold {MAX_REQUESTS:,} requests at most.", 413)
                if not isinstance(item, dict) or not isinstance(item.get("params"), dict):
                    raise RequestError(f"requests.{index} needs a 'custom_id' and 'params'.")
                line = {"custom_id": item.get("custom_id"), "body": item["params"]}
                print(json.dumps(line, default=float), file=output)
        except (ijson.JSONError, ValueError, ArithmeticError, RecursionError) as error:
            raise RequestError(
                f"The body is not valid JSON: {str(error).splitlines()[0]}"
            ) from None
    backlog = InputFile(lines, MESSAGES).backlog()
    if not backlog.total:
        raise RequestError("'requests' must be a list of at least one request.")
    if problems := backlog.problems:
        raise RequestError(f"In 'requests', with one request as a line: {problems[0].message}")
    return backlog.total


def _joined(paths: list[Path]) -> Iterator[bytes]:
    for path in paths:
        with path.open("rb") as file:
            while piece := file.read(_PIECE_BYTES):
                yield piece


def _base_url(request: Request) -> str:
    """The server's URL as the client knows it.

    A proxy may put the server's own address in `Host`, and say nothing of the one that the client
    called. The URL is then left empty, and Anthropic's clients put their base URL before the path.
    """
    headers = request.headers
    # With its default settings, nginx shows itself only by speaking HTTP/1.0.
    is_proxied = "x-forwarded-for" in headers or request.scope["http_version"] == "1.0"
    is_hidden = is_proxied and request.url.hostname in _LOOPBACK_NAMES
    host = headers.get("x-forwarded-host") or ("" if is_hidden else headers.get("host", ""))
    scheme, prefix = headers.get("x-forwarded-proto", "http"), headers.get("x-forwarded-prefix", "")
    # Each proxy of a chain may add to these, and the first is the one that the client called.
    scheme, host = (each.partition(",")[0].strip() for each in (scheme, host))
    return f"{scheme}://{host}{prefix.rstrip('/')}" if host else ""


def _batch_object(batch: Batch, request: Request) -> dict[str, Any]:
    counts = dict.fromkeys(("succeeded", "errored", "canceled", "expired"), 0)
    if batch.has_ended:  # until then, Anthropic counts every request as processing
        counts |= batch.tally.outcomes.items()
        counts["errored"] += batch.total - batch.tally.ended
    unfinished = "canceling" if batch.status == "cancelling" else "in_progress"
    results_url = f"{_base_url(request)}{_ROOT}/{batch.id}/results"
    return {
        "id": batch.id,
        "type": "message_batch",
        "processing_status": "ended" if batch.has_ended else unfinished,
        "request_counts": {"processing": batch.total - sum(counts.values()), **counts},
        "created_at": _as_date(batch.created_at),
        "expires_at": _as_date(batch.expires_at),
        "ended_at": _as_date(batch.reached[batch.status] if batch.has_ended else None),
        "cancel_initiated_at": _as_date(batch.reached.get("cancelling")),
        "archived_at": None,
        "results_url": results_url if batch.has_ended else None,
    }


def _as_date(seconds: int | None) -> str | None:
    return None if seconds is None else time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))
