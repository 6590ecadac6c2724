"""The reports that `tsvllm usage`, `tsvllm requests` and the page fetch."""

import time
from collections import Counter

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tsvllm.controller.controller import Controller
from tsvllm.controller.http.web import Caller, caller_of
from tsvllm.controller.usage import rows
from tsvllm.controller.usage.report import answer, as_csv, read_question
from tsvllm.errors import ConfigError, RequestError

_PRIVATE = {"cache-control": "no-store"}


def only_key(caller: Caller) -> str | None:
    """The one key whose figures the caller may see, or None for all."""
    return None if caller.is_admin else caller.name


def json_reply(content: object) -> Response:
    return Response(msgspec.json.encode(content), headers=_PRIVATE, media_type="application/json")


def routes(controller: Controller) -> list[Route]:
    async def usage(request: Request) -> Response:
        query, only = request.query_params, only_key(caller_of(request))
        try:
            question = read_question(query.get("since", ""), query.get("by", ""), time.time(), only)
        except ConfigError as error:
            raise RequestError(str(error)) from None
        report = await controller.ledger.read(answer, question)
        if query.get("format") == "csv":
            return Response(as_csv(report), headers=_PRIVATE, media_type="text/csv")
        return json_reply(report)

    async def requests(request: Request) -> Response:
        only = only_key(caller_of(request))
        try:
            search = msgspec.convert(dict(request.query_params), rows.Search, strict=False)
        except msgspec.ValidationError as error:
            raise RequestError(str(error)) from None
        if only is not None and search.key not in (None, only):
            raise RequestError("Only an admin's key may see another key's requests.", 403)
        search.key = only or search.key
        await controller.refresh()
        found = await controller.ledger.read(rows.find, search)
        return json_reply(found | {"open": _open(controller.catalog.report.counters, only)})

    return [
        Route(f"{prefix}/{endpoint.__name__}", endpoint)
        for prefix in ("/tsvllm", "/ui/api")
        for endpoint in (usage, requests)
    ]


def _open(counters: dict[str, dict[str, int]], only: str | None) -> list[dict[str, object]]:
    """The requests that are held or running now, with the busiest key first."""
    interactive, batch = (
        Counter(counters.get(f"open_{kind}")) for kind in ("interactive", "batch")
    )
    return [
        {"key": key, "interactive": interactive[key], "batch": batch[key]}
        for key, _ in (interactive + batch).most_common()
        if only in (None, key)
    ]
