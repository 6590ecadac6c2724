"""`tsvllm keys`."""

import argparse
import sys
import time
from pathlib import Path
from typing import Any

from tsvllm.commands.table import table
from tsvllm.controller.keys.edit import SETTINGS, KeysFile
from tsvllm.controller.keys.file import Key, read_keys
from tsvllm.controller.usage.periods import write_moment
from tsvllm.errors import ConfigError


def add_commands(commands: Any) -> None:
    summary = "Add, change, rotate, list and revoke the named API keys of `tsvllm serve --keys`."
    parser = commands.add_parser("keys", help=summary, description=summary)
    actions = parser.add_subparsers(required=True, metavar="ACTION")

    def action(name: str, run: Any, summary: str) -> Any:
        parser = actions.add_parser(name, help=summary, description=summary)
        parser.set_defaults(run=run)
        parser.add_argument("--keys", type=_path, required=True, metavar="FILE")
        return parser.add_argument

    _add_settings(action("add", _add, "Make a key, print it once, and store its digest."))

    add = action("set", _set, "Change a key's settings, and keep the key.")
    _add_settings(add)
    add(
        "--unset",
        action="append",
        default=[],
        type=lambda word: word.replace("-", "_"),
        choices=SETTINGS,
        metavar="SETTING",
        help="lift a limit, as in --unset tokens-per-day; it can be repeated",
    )

    action("rotate", _rotate, "Replace a key, and keep its settings, usage and batches.")(
        "name", metavar="NAME"
    )
    action("list", _list, "Show each key's name, role and limits.")
    action("revoke", _revoke, "Remove a key.")("name", metavar="NAME")


def _add_settings(add: Any) -> None:
    add("name", metavar="NAME")
    for setting, (metavar, meaning) in SETTINGS.items():
        add(f"--{setting.replace('_', '-')}", metavar=metavar, help=meaning)


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _given(args: argparse.Namespace) -> dict[str, str]:
    return {name: value for name in SETTINGS if (value := getattr(args, name)) is not None}


def _add(args: argparse.Namespace) -> int:
    file = args.keys if args.keys.exists() else f"the new file {args.keys}"
    secret, key = KeysFile(args.keys).add(args.name, _given(args))
    print(secret)
    done = f"Added '{args.name}' to {file}. Its key cannot be shown again."
    print(done + _expiry_note(key), file=sys.stderr)
    return 0


def _set(args: argparse.Namespace) -> int:
    given = _given(args)
    if not given and not args.unset:
        raise ConfigError("name a setting to change, such as --tokens-per-day 1000000")
    key = KeysFile(args.keys).change(args.name, given, args.unset)
    print(f"Changed '{args.name}'.{_expiry_note(key)}", file=sys.stderr)
    return 0


def _rotate(args: argparse.Namespace) -> int:
    secret, key = KeysFile(args.keys).rotate(args.name)
    print(secret)
    done = f"Replaced the key of '{args.name}'. The new one cannot be shown again."
    print(done + _expiry_note(key), file=sys.stderr)
    return 0


def _expiry_note(key: Key) -> str:
    verb = "expires" if key.expires_at > time.time() else "has already expired,"
    return f" It {verb} at {write_moment(key.expires_at)}." if key.expires else ""


def _list(args: argparse.Namespace) -> int:
    rows = [["NAME", *(setting.replace("_", " ").upper() for setting in SETTINGS)]]
    for name, key in read_keys(args.keys).items():
        shown = {"models": ",".join(key.models) or "all", "weight": f"{key.weight:g}"}
        if 0 < key.expires_at <= time.time():
            shown["expires"] = f"{key.expires} (expired)"
        rows.append([name, *(shown.get(s) or str(getattr(key, s) or "-") for s in SETTINGS)])
    print(table(rows))
    return 0


def _revoke(args: argparse.Namespace) -> int:
    KeysFile(args.keys).revoke(args.name)
    print(f"Revoked '{args.name}'.", file=sys.stderr)
    return 0
