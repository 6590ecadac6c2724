"""The reports that `tsvllm usage` and the page fetch."""

import time

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tsvllm.controller.http.web import Caller, caller_of
from tsvllm.controller.usage.ledger import Ledger
from tsvllm.controller.usage.report import as_csv, read_question
from tsvllm.errors import ConfigError, RequestError

_PRIVATE = {"cache-control": "no-store"}


def only_key(caller: Caller) -> str | None:
    """The one key whose figures the caller may see, or None for all."""
    return None if caller.is_admin else caller.name


def json_reply(content: object) -> Response:
    return Response(msgspec.json.encode(content), headers=_PRIVATE, media_type="application/json")


def routes(ledger: Ledger) -> list[Route]:
    async def usage(request: Request) -> Response:
        query, only = request.query_params, only_key(caller_of(request))
        try:
            question = read_question(query.get("since", ""), query.get("by", ""), time.time(), only)
        except ConfigError as error:
            raise RequestError(str(error)) from None
        report = await ledger.report(question)
        if query.get("format") == "csv":
            return Response(as_csv(report), headers=_PRIVATE, media_type="text/csv")
        return json_reply(report)

    return [Route("/tsvllm/usage", usage), Route("/ui/api/usage", usage)]
