"""How a command finds a running server."""

import argparse
from typing import Any

from tsvllm.controller import listen
from tsvllm.controller.admin import Admin
from tsvllm.controller.ports import DEFAULT_PORT, find_management_port


def add_server_flags(add: Any) -> None:
    add("--port", type=int, default=DEFAULT_PORT, help="the server's --port")
    add("--api-key", nargs=1, metavar="KEY", help="or set VLLM_API_KEY")


def key_of(args: argparse.Namespace) -> str | None:
    return next(iter(listen.api_keys(args)), None)


def admin_of(args: argparse.Namespace) -> Admin:
    return Admin(find_management_port(args.port), key_of(args))
