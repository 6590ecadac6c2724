"""Serves the page's files and its API. A user who is not an admin sees only their own data."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from tsvllm.controller.http.web import caller_of
from tsvllm.controller.keys.table import KeyTable
from tsvllm.controller.models.status import ServerStatus
from tsvllm.controller.page.models import model_rows
from tsvllm.controller.usage.ledger import Ledger
from tsvllm.controller.usage.periods import end_of
from tsvllm.controller.usage.routes import json_reply, only_key
from tsvllm.errors import RequestError, TsvllmError

Change = Callable[[str], Awaitable[object]]  # loads or unloads the model of this name

_STATIC = Path(__file__).with_name("static")
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
_FILE_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",  # or an upgrade would leave a browser with a mix of two releases
}


def routes(
    ledger: Ledger, keys: KeyTable, status: Callable[[], ServerStatus], load: Change, unload: Change
) -> list[Route]:
    api = _Api(ledger, keys, status)
    files = {path.relative_to(_STATIC).as_posix(): path for path in _STATIC.rglob("*")}
    files[""] = files["index.html"]
    return [
        Route("/ui/api/session", api.session),
        Route("/ui/api/models", api.models),
        Route("/ui/api/requests", api.requests),
        _change_route("/ui/api/load", load),
        _change_route("/ui/api/unload", unload),
        # Relative, since only the browser knows which prefix a proxy has put before /ui.
        Route("/ui", lambda _: RedirectResponse("ui/")),
        *(
            _file_route(f"/ui/{name}", path)
            for name, path in files.items()
            if path.suffix in _TYPES
        ),
    ]


@dataclass(frozen=True)
class _Api:
    ledger: Ledger
    keys: KeyTable
    status: Callable[[], ServerStatus]

    async def session(self, request: Request) -> Response:
        caller, spending = caller_of(request), self.ledger.spending
        key = self.keys.get(caller.name)
        budgets: list[dict[str, Any]] = [
            {
                "span": span,
                "tokens": tokens,
                "used": spending.used(caller.name, span),
                "resets_at": end_of(span, spending.starts[span]),
            }
            for span, tokens in (key.budgets if key else {}).items()
        ]
        return json_reply({"name": caller.name, "role": caller.role, "budgets": budgets})

    async def models(self, request: Request) -> Response:
        caller = caller_of(request)
        speeds = self.ledger.recent.speeds(only_key(caller), time.time())
        return json_reply({"models": model_rows(self.status(), caller), "speeds": speeds})

    async def requests(self, request: Request) -> Response:
        return json_reply({"requests": self.ledger.recent.requests(only_key(caller_of(request)))})


class _ChangeBody(msgspec.Struct):
    model: str


def _change_route(path: str, change: Change) -> Route:
    async def endpoint(request: Request) -> Response:
        if not caller_of(request).is_admin:
            raise RequestError("Only an admin's key may load or unload a model.", 403)
        # Another site can make a browser post a form to a server with no keys, but not JSON.
        if request.headers.get("content-type") != "application/json":
            raise RequestError("The body must be application/json.", 415)
        try:
            await change(msgspec.json.decode(await request.body(), type=_ChangeBody).model)
        except RequestError:
            raise
        except (TsvllmError, msgspec.MsgspecError) as error:
            raise RequestError(str(error)) from None
        return json_reply({})

    return Route(path, endpoint, methods=["POST"])


def _file_route(path: str, file: Path) -> Route:
    content = file.read_bytes()

    async def endpoint(_: Request) -> Response:
        return Response(content, headers=_FILE_HEADERS, media_type=_TYPES[file.suffix])

    return Route(path, endpoint)
