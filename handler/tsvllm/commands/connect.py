"""How a command reaches a running server: on its management port, or as any client does."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tsvllm.controller import listen
from tsvllm.controller.admin import Admin
from tsvllm.controller.ports import DEFAULT_PORT, LOOPBACK, find_management_port
from tsvllm.errors import RequestError, TsvllmError

if TYPE_CHECKING:
    import httpx


def add_server_flags(add: Any) -> None:
    add("--port", type=int, default=DEFAULT_PORT, help="the server's --port")
    add("--api-key", nargs=1, metavar="KEY", help="or set VLLM_API_KEY")


def add_client_flags(add: Any) -> None:
    add_server_flags(add)
    add("--url", help="in place of --port, for a server on another machine or with TLS")


def key_of(args: argparse.Namespace) -> str | None:
    return next(iter(listen.api_keys(args)), None)


def admin_of(args: argparse.Namespace) -> Admin:
    return Admin(find_management_port(args.port), key_of(args))


@contextmanager
def client_of(args: argparse.Namespace) -> Iterator["httpx.Client"]:
    """A refusal raises RequestError at once. A lost connection leaves the block as TsvllmError."""
    import httpx  # here, as it would slow the start of every other command

    url = (args.url or f"{LOOPBACK}:{args.port}").rstrip("/").removesuffix("/v1")
    url = url if "://" in url else f"http://{url}"
    key = key_of(args)
    try:
        with httpx.Client(
            base_url=url,
            headers={b"authorization": f"Bearer {key.strip()}".encode()} if key else None,
            timeout=httpx.Timeout(None, connect=10),  # a model may have to load first
            trust_env=bool(args.url),  # a proxy in the environment is for other machines
            event_hooks={"response": [_raise_refusal]},
        ) as client:
            yield client
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise TsvllmError(f"no answer from {url}: {error}") from None


def _raise_refusal(reply: "httpx.Response") -> None:
    if reply.is_success:
        return
    if reply.status_code == 401 and "authorization" not in reply.request.headers:
        raise RequestError("the server needs a key; pass --api-key or set VLLM_API_KEY", 401)
    reply.read()
    try:
        message = reply.json()["error"]["message"]
    except (ValueError, KeyError, TypeError):
        message = f"{reply.url} answered {reply.status_code} {reply.reason_phrase}"
    raise RequestError(message, reply.status_code)
