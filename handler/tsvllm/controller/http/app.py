"""Serves the controller's routes on a socket that only the plugin can reach."""

import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute

from tsvllm.errors import ModelError, RequestError, TsvllmError, anthropic_body, openai_body


async def serve_routes(routes: Sequence[BaseRoute], path: Path) -> None:
    handlers = dict.fromkeys((TsvllmError, HTTPException, ClientDisconnect, Exception), _word_error)
    app = Starlette(routes=routes, exception_handlers=handlers)
    app.router.redirect_slashes = False  # a redirect would lose the --root-path
    config = uvicorn.Config(
        app, lifespan="off", ws="none", log_config=None, log_level="error", server_header=False
    )
    with socket.socket(socket.AF_UNIX) as listener:
        path.unlink(missing_ok=True)
        listener.bind(str(path))
        await _Server(config).serve([listener])


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Keeps uvicorn from taking the signals, since the controller drains on them itself."""
        yield


async def _word_error(request: Request, cause: Exception) -> Response:
    if isinstance(cause, ModelError):
        return Response(cause.body, cause.status, media_type="application/json")
    if isinstance(cause, RequestError):
        error = cause
    elif isinstance(cause, HTTPException):
        problem = f"{cause.detail}: {request.method} {request.url.path[:200]}"
        error = RequestError(problem, cause.status_code, headers=cause.headers)
    elif isinstance(cause, TsvllmError):
        error = RequestError(str(cause), 503)
    else:
        error = RequestError(f"Internal error ({type(cause).__name__}); see the log.", 500)
    shape = anthropic_body if request.url.path.startswith("/v1/messages") else openai_body
    return JSONResponse(shape(error), error.status, error.headers)
