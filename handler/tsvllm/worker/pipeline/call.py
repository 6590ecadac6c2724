"""Reads one of TorchServe's jobs as an HTTP request, whichever way it came."""

import asyncio
import hashlib
import time
import uuid
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from tsvllm.engine.exchange import JSON, Outgoing, Scope
from tsvllm.engine.requests.owner import Owner
from tsvllm.errors import RequestError, anthropic_body, openai_body
from tsvllm.protocol import Header
from tsvllm.worker.pipeline import routes
from tsvllm.worker.pipeline.reply import GrpcStreamReply, Reply, SingleReply, StockReply
from tsvllm.worker.torchserve.wire import Job

_FORMS = ("application/x-www-form-urlencoded", "multipart/")


class Call:
    def __init__(
        self,
        job: Job,
        send: Callable[[bytes], None],
        explain: Callable[["Call", BaseException], RequestError],
        on_end: Callable[["Call"], None],
    ) -> None:
        self.job = job
        self.began = time.monotonic()
        # Only the plugin can send a header whose name begins with a colon. It sends all names in
        # lower case, and TorchServe's own routes do not.
        self.is_from_plugin = Header.METHOD in job.headers
        self.headers = (
            job.headers if self.is_from_plugin else {k.lower(): v for k, v in job.headers.items()}
        )
        self.id = job.headers.get(Header.ID, job.id)
        self.is_form = self.headers.get("content-type", "").lower().startswith(_FORMS)
        self.is_describe = job.headers.get("describe") == "True" and not (
            self.is_from_plugin or job.parameters or self.is_form
        )
        self.reply = self._reply_type()(job.id, send, partial(explain, self), partial(on_end, self))
        self.owner = Owner(
            fail=self.abort,
            key=job.headers.get(Header.KEY, ""),
            cache_scope=job.headers.get(Header.CACHE_SCOPE, ""),
            weight=float(job.headers.get(Header.KEY_WEIGHT, 1)),
            batch=job.headers.get(Header.BATCH, ""),
        )
        if Header.TOKENS_LEFT in job.headers:
            self.owner.tokens_left = int(job.headers[Header.TOKENS_LEFT])
            self.owner.reservation = int(job.headers[Header.RESERVATION])
        self.commented_at = self.began
        self.method = "POST"
        self.route = routes.BY_BODY
        self.path = ""
        self.body = b""
        self.content_type = JSON
        self.payload: Any = None
        self.is_edited = False  # the payload has changed since `body` was read
        self.task: asyncio.Task[None] | None = None

    def _reply_type(self) -> type[Reply]:
        if self.is_from_plugin:
            return Reply
        if Header.GRPC_STREAM in self.headers:
            return GrpcStreamReply
        is_grpc = "content-length" not in self.headers
        return SingleReply if is_grpc or self.is_describe else StockReply

    def find_route(self, version: str) -> routes.Route:
        headers = self.job.headers
        if Header.PATH in headers:
            path = headers[Header.PATH]
        else:
            rest = headers.get(Header.REST, headers.get("url_path", ""))
            if version == "v1" and f"/v1/{rest}" in routes.FIXED:
                rest = f"v1/{rest}"  # archived as "v1", so that the prefix ends as OpenAI's does
            path = f"/{rest}" if rest else ""
        if not path:
            if not self.headers:
                self.reply.error_body = _kserve_safe_body
            return self.route
        route = self.take_route(routes.find(path), path)
        # TorchServe's own routes take any method.
        if Header.PATH in headers or (self.is_from_plugin and route is routes.OTHER):
            self.method = headers[Header.METHOD]
        return route

    def take_route(self, route: routes.Route, path: str) -> routes.Route:
        self.route, self.path, self.method = route, path, route.method
        if path.startswith("/v1/messages"):
            self.reply.error_body = anthropic_body
        if route.served_by == "triton":
            self.reply.error_body = lambda error: {"error": str(error)}
        elif path.startswith(("/v1/messages", "/v1/responses")):
            self.reply.error_event = b"event: error\n"  # their clients skip unnamed events
        return route

    def read_body(self, route: routes.Route) -> None:
        parameters = {parameter.name: parameter.value for parameter in self.job.parameters}
        taken_apart = self.is_form and not self.is_from_plugin
        if route.body == "as sent":
            self.content_type = self.headers.get("content-type", "")
            self.body = (
                self._form_again() if taken_apart and parameters else parameters.get("body", b"")
            )
        elif route.body == "json":
            body = parameters.get("body", parameters.get("data"))
            if body is None and taken_apart:
                raise RequestError(
                    "TorchServe read this body as a form. "
                    "Add the header: -H 'Content-Type: application/json'"
                )
            self.body = body if body is not None else next(iter(parameters.values()), b"")

    @property
    def wants_stream(self) -> bool:
        asks = isinstance(self.payload, dict) and self.payload.get("stream") is True
        return self.path.endswith("/generate_stream") or (asks and self.path[-9:] != "/generate")

    @property
    def client(self) -> tuple[str, int] | None:
        return _address(self.job.headers.get(Header.CLIENT))

    def digest(self) -> str:
        """A hash by which the request is known if it is sent again."""
        digest = hashlib.sha256(self.path.encode(errors="replace"))
        for parameter in self.job.parameters:
            digest.update(parameter.value)
        return digest.hexdigest()

    def _form_again(self) -> bytes:
        """Rebuilds a form that TorchServe has parsed. Only a file's part has a content type."""
        boundary = uuid.uuid4().hex
        self.content_type = f"multipart/form-data; boundary={boundary}"
        parts = []
        for name, content_type, value in self.job.parameters:
            plain_name = "".join(c for c in name if c.isprintable() and c not in '"\\')
            head = f'--{boundary}\r\nContent-Disposition: form-data; name="{plain_name}"'
            head += '; filename="upload"' if content_type else ""
            parts += [head.encode(), b"\r\n\r\n", value, b"\r\n"]
        return b"".join([*parts, f"--{boundary}--\r\n".encode()])

    def scope(self) -> Scope:
        """The request as ASGI describes it."""
        given = self.job.headers
        headers = {name: value for name, value in self.headers.items() if name[:1] != ":"}
        headers.pop("transfer-encoding", None)  # the body is whole by now
        if self.method != "GET":
            headers |= {"content-type": self.content_type, "content-length": str(len(self.body))}
        root = given.get(Header.ROOT_PATH, "")
        if not (isinstance(self.payload, dict) and "request_id" in self.payload):
            headers.setdefault("x-request-id", self.id)  # vLLM's logs then carry our id
        return {
            "type": "http",
            # Below 2.4, Starlette listens for the hang-up that we report.
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "http_version": "1.1",
            "scheme": given.get(Header.SCHEME, "http"),
            "client": self.client,
            "server": _address(given.get(Header.SERVER)),
            "method": self.method,
            "path": root + self.path,
            "root_path": root,
            "query_string": given.get(Header.QUERY, "").encode("latin-1", "replace"),
            "headers": [(k.encode(), v.encode("latin-1", "replace")) for k, v in headers.items()],
        }

    def forget(self) -> None:
        """Breaks the cycles, so that a large body is freed now and not at the next collection."""
        self.owner.fail, self.task = lambda error: None, None

    def abort(self, error: RequestError | None) -> None:
        """Ends the reply now, with an error unless the client left, and stops the work."""
        if error:
            self.reply.fail(error)
        else:
            self.reply.abandon()
        if self.task:
            self.task.cancel()


Handle = Callable[[Call], Awaitable[None]]


def fail_if_unfinished(reply: Outgoing, task: "asyncio.Future[None]") -> None:
    """For a task that has ended, and should have written the whole reply."""
    error = None if task.cancelled() else task.exception()
    if not reply.ended:
        reply.fail(error or RuntimeError("the request ended with no reply"))


def _address(text: str | None) -> tuple[str, int] | None:
    host, _, port = (text or "").rpartition(" ")
    return (host, int(port)) if port.isdigit() else None


def _kserve_safe_body(error: RequestError) -> object:
    """A KServe gRPC call looks like any gRPC call, and a reply without these kills the worker."""
    return openai_body(error) | {"id": "", "model_name": "", "model_version": "", "outputs": []}
