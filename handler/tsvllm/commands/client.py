"""How a command reaches a running server: on its management port, or as any client does."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import msgspec

from tsvllm.controller.launch import listen
from tsvllm.controller.launch.ports import DEFAULT_PORT, LOOPBACK, find_management_port
from tsvllm.controller.models.status import ServerStatus
from tsvllm.errors import RequestError, TsvllmError

if TYPE_CHECKING:
    import httpx


class Unreachable(TsvllmError):
    pass


def add_server_flags(add: Any) -> None:
    add("--port", type=int, default=DEFAULT_PORT, help="the server's --port")
    add("--api-key", nargs=1, metavar="KEY", help="or set VLLM_API_KEY")


def add_client_flags(add: Any) -> None:
    add_server_flags(add)
    add("--url", help="in place of --port, for a server on another machine or with TLS")


@contextmanager
def client_of(args: argparse.Namespace, managing: bool = False) -> Iterator["httpx.Client"]:
    """A refusal raises RequestError at once. A lost connection leaves the block as Unreachable."""
    import httpx  # here, as it would slow the start of every other command

    remote = getattr(args, "url", None)
    port = find_management_port(args.port) if managing else args.port
    url = (remote or f"{LOOPBACK}:{port}").rstrip("/").removesuffix("/v1")
    key = next(iter(listen.api_keys(args)), None)
    try:
        with httpx.Client(
            base_url=url if "://" in url else f"http://{url}",
            headers={b"authorization": f"Bearer {key.strip()}".encode()} if key else None,
            # A client's request may have to wait for its model to load.
            timeout=httpx.Timeout(60 if managing else None, connect=10),
            trust_env=bool(remote),  # a proxy in the environment is for other machines
            event_hooks={"response": [_raise_refusal]},
        ) as client:
            yield client
    except (httpx.HTTPError, httpx.InvalidURL, OverflowError) as error:
        where = f"at {remote}" if remote else f"for port {args.port}"
        raise Unreachable(f"no tsvllm server answers {where}: {error}") from None


def read_status(admin: "httpx.Client") -> ServerStatus:
    try:
        return msgspec.json.decode(admin.get("/tsvllm/status").content, type=ServerStatus)
    except (RequestError, msgspec.MsgspecError) as error:
        if isinstance(error, RequestError) and error.status != 404:
            raise
        advice = "Give the --port that its clients call"
        raise Unreachable(f"that is no server of this tsvllm release. {advice}: {error}") from None


def _raise_refusal(reply: "httpx.Response") -> None:
    if reply.is_success:
        return
    if reply.status_code == 401 and "authorization" not in reply.request.headers:
        raise RequestError("the server needs a key; pass --api-key or set VLLM_API_KEY", 401)
    reply.read()
    try:
        body = reply.json()
        message = body.get("error", body)["message"]  # TorchServe's own errors are flat
    except (ValueError, LookupError, TypeError, AttributeError):
        message = f"{reply.url} answered {reply.status_code} {reply.reason_phrase}"
    raise RequestError(message, reply.status_code if reply.is_error else 502)
