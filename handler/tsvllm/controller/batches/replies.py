"""What the routes of both APIs share."""

from collections.abc import Sequence
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from tsvllm.errors import RequestError


def as_json(value: Any) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")


def page_size(request: Request, default: int, most: int) -> int:
    limit = request.query_params.get("limit", str(default))
    if not (limit.isdecimal() and len(limit) < 9 and 1 <= int(limit) <= most):
        raise RequestError(f"'limit' must be from 1 to {most}.")
    return int(limit)


def page(items: Sequence[dict[str, Any]], has_more: bool) -> dict[str, Any]:
    first, last = (items[0]["id"], items[-1]["id"]) if items else (None, None)
    return {"data": items, "first_id": first, "last_id": last, "has_more": has_more}
