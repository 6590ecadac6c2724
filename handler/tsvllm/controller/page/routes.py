"""Serves the page's files and its API. A user who is not an admin sees only their own data."""

import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from tsvllm.controller.batches.http import page_size, read_json
from tsvllm.controller.batches.records import Batch
from tsvllm.controller.batches.service import Batches
from tsvllm.controller.changes.changes import Changes
from tsvllm.controller.controller import Controller
from tsvllm.controller.http.web import Caller, caller_of
from tsvllm.controller.keys.table import KeyTable
from tsvllm.controller.models.model import NOT_LOADED
from tsvllm.controller.page.batches import batch_rows
from tsvllm.controller.page.keys import KeyEdit, edit_key, key_list
from tsvllm.controller.page.markdown import markdown_tree
from tsvllm.controller.page.models import model_rows
from tsvllm.controller.usage.routes import json_reply, only_key
from tsvllm.errors import RequestError, TsvllmError

log = logging.getLogger("tsvllm")

T = TypeVar("T")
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
    controller: Controller, changes: Changes, keys: KeyTable, batches: Batches
) -> list[Route]:
    api = _Api(controller, changes, keys, batches)
    files = {path.relative_to(_STATIC).as_posix(): path for path in _STATIC.rglob("*")}
    files[""] = files["index.html"]
    return [
        _api_route("GET", "session", api.session),
        _api_route("GET", "models", api.models),
        _api_route("POST", "load", api.load),
        _api_route("POST", "unload", api.unload),
        _api_route("POST", "markdown", _markdown),
        _api_route("GET", "batches", api.list_batches),
        _api_route("POST", "cancel", api.cancel_batch),
        _api_route("GET", "keys", api.list_keys),
        _api_route("POST", "keys", api.edit_key),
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
    controller: Controller
    changes: Changes
    keys: KeyTable
    batches: Batches

    async def session(self, caller: Caller, _: Request) -> object:
        return {"name": caller.name, "role": caller.role, "budgets": self.keys.budgets(caller.name)}

    async def models(self, caller: Caller, _: Request) -> object:
        speeds = self.controller.ledger.recent.speeds(only_key(caller), time.time())
        return {"models": model_rows(self.controller.status(), caller), "speeds": speeds}

    async def load(self, caller: Caller, request: Request) -> object:
        _require_admin(caller)
        before = self._loaded()
        outcome = await self.changes.load((await _body(request, _Model)).model)
        if evicted := sorted(before - self._loaded()):
            outcome += f". To make room, the server unloaded {', '.join(evicted)}"
        log.info("change key=%s load: %s", caller.name or "-", outcome)
        return f"{outcome}."

    async def unload(self, caller: Caller, request: Request) -> object:
        _require_admin(caller)
        outcome = await self.changes.unload((await _body(request, _Model)).model)
        log.info("change key=%s unload: %s", caller.name or "-", outcome)
        return f"{outcome}. Any request for it loads it again."

    def _loaded(self) -> set[str]:
        return {m.served_name for m in self.controller.catalog if m.state not in NOT_LOADED}

    async def list_batches(self, caller: Caller, request: Request) -> object:
        batches = self.batches.store.all(Batch, only_key(caller))
        rows = batch_rows(batches, caller, most=page_size(request, 50, 1_000_000))
        return {"batches": rows, "total": len(batches)}

    async def cancel_batch(self, caller: Caller, request: Request) -> None:
        batch = self.batches.store.get(Batch, await _body(request, str), only_key(caller))
        await self.batches.cancel(batch)

    async def list_keys(self, caller: Caller, _: Request) -> object:
        _require_admin(caller)
        return key_list(self.keys)

    async def edit_key(self, caller: Caller, request: Request) -> object:
        _require_admin(caller)
        secret = await edit_key(self.keys, caller, await _body(request, KeyEdit))
        await self.controller.refresh()  # the plugin takes calls in order, so it then has the keys
        return {"secret": secret}


@dataclass
class _Model:
    model: str


async def _markdown(_: Caller, request: Request) -> object:
    return await markdown_tree(await _body(request, str))


def _require_admin(caller: Caller) -> None:
    if not caller.is_admin:
        raise RequestError("Only an admin's key may do that.", 403)


async def _body(request: Request, shape: type[T]) -> T:
    # Another site can make a browser post a form to a server with no keys, but not JSON.
    if request.headers.get("content-type") != "application/json":
        raise RequestError("The body must be application/json.", 415)
    return await read_json(request, shape)


def _api_route(
    method: str, name: str, answer: Callable[[Caller, Request], Awaitable[object]]
) -> Route:
    async def endpoint(request: Request) -> Response:
        try:
            return json_reply(await answer(caller_of(request), request))
        except (TsvllmError, OSError) as error:
            raise error if isinstance(error, RequestError) else RequestError(str(error)) from None

    return Route(f"/ui/api/{name}", endpoint, methods=[method])


def _file_route(path: str, file: Path) -> Route:
    content = file.read_bytes()

    async def endpoint(_: Request) -> Response:
        return Response(content, headers=_FILE_HEADERS, media_type=_TYPES[file.suffix])

    return Route(path, endpoint)
