"""`tsvllm requests`."""

import argparse
import json
import time
from typing import Any

from tsvllm.commands.client import add_client_flags
from tsvllm.commands.table import table
from tsvllm.commands.usage import add_folder_flag, from_folder, from_server
from tsvllm.controller.usage.rows import Search, find

_LINES = 50


def add_commands(commands: Any) -> None:
    summary = "Show the latest requests, and why those that failed did."
    parser = commands.add_parser("requests", help=summary, description=summary)
    parser.set_defaults(run=_requests)
    add = parser.add_argument
    add("--failed", action="store_true", help="only those that failed, or whose client left")
    add("--key", metavar="NAME", help="only this key's; '' for those with no valid key")
    add("--id", help="only the one whose reply had this x-request-id")
    add_client_flags(add)
    add_folder_flag(add)
    add("--json", action="store_true", help=f"all that match; the table has the latest {_LINES}")


def _requests(args: argparse.Namespace) -> int:
    asked = {"failed": args.failed, "key": args.key, "id": args.id}
    asked = {name: value for name, value in asked.items() if value is not None}
    asked["limit"] = 0 if args.json else _LINES
    if args.state_dir:
        found = from_folder(args.state_dir, find, Search(**asked))
    else:
        found = from_server(args, "requests", asked)
    print(json.dumps(found, indent=2) if args.json else _as_text(found["rows"]))
    return 0


def _as_text(rows: list[dict[str, Any]]) -> str:
    """The newest comes last, where the eye is."""
    lines = [["TIME", "ID", "KEY", "MODEL", "STATUS", "TOOK", "PROMPT", "OUTPUT", "ERROR"]]
    for row in reversed(rows):
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(row["time"]))
        names = [row["id"], row["key"] or "-", row["model"][:60] or "-", str(row["status"])]
        figures = [f"{row['total_ms'] / 1000:.2f} s", f"{row['prompt']:,}", f"{row['output']:,}"]
        lines.append([when, *names, *figures, row["error"] or ""])
    return table(lines) if rows else "No request matches."
