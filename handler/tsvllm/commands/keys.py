"""`tsvllm keys`."""

import argparse
import secrets
import sys
from pathlib import Path
from typing import Any

from tsvllm.controller.keys.edit import add_key, revoke_key
from tsvllm.controller.keys.file import ROLES, make_key, read_keys
from tsvllm.keys import digest

_COLUMNS = ("NAME", "ROLE", "MODELS", "MAX IN FLIGHT", "TOKENS PER MINUTE", "WEIGHT")


def add_commands(commands: Any) -> None:
    summary = "Add, list and revoke the named API keys of `tsvllm serve --keys`."
    parser = commands.add_parser("keys", help=summary, description=summary)
    actions = parser.add_subparsers(required=True, metavar="ACTION")

    def action(name: str, run: Any, summary: str) -> Any:
        parser = actions.add_parser(name, help=summary, description=summary)
        parser.set_defaults(run=run)
        parser.add_argument("--keys", type=_path, required=True, metavar="FILE")
        return parser.add_argument

    add = action("add", _add, "Make a key, print it once, and store its digest.")
    add("name", metavar="NAME")
    add("--role", choices=ROLES, help="default user")
    add("--models", metavar="A,B", help="the only models that it may list and call")
    add("--max-in-flight", metavar="N", help="requests that it may have open at once")
    add("--tokens-per-minute", metavar="N", help="prompt and output tokens together")
    add("--weight", metavar="X", help="its share of a busy model; default 1")

    action("list", _list, "Show each key's name, role and limits.")
    action("revoke", _revoke, "Remove a key.")("name", metavar="NAME")


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _add(args: argparse.Namespace) -> int:
    secret = f"tsv-{secrets.token_urlsafe(32)}"
    options = ("role", "models", "max_in_flight", "tokens_per_minute", "weight")
    given = {name: value for name in options if (value := getattr(args, name)) is not None}
    add_key(args.keys, args.name, make_key(args.name, {"sha256": digest(secret), **given}))
    print(secret)
    print(f"Added '{args.name}' to {args.keys}. Its key cannot be shown again.", file=sys.stderr)
    return 0


def _list(args: argparse.Namespace) -> int:
    rows = [_COLUMNS]
    for name, key in read_keys(args.keys).items():
        models = ",".join(key.models) or "all"
        in_flight, tokens = str(key.max_in_flight or "-"), str(key.tokens_per_minute or "-")
        rows.append((name, key.role, models, in_flight, tokens, f"{key.weight:g}"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    return 0


def _revoke(args: argparse.Namespace) -> int:
    revoke_key(args.keys, args.name)
    print(f"Revoked '{args.name}'.", file=sys.stderr)
    return 0
