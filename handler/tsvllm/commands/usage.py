"""`tsvllm usage`."""

import argparse
import json
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from tsvllm.commands.client import Unreachable, add_client_flags, client_of
from tsvllm.commands.table import table
from tsvllm.controller.database import FILE_NAME, Database
from tsvllm.controller.usage.report import FIGURES, Report, answer, as_csv, read_question
from tsvllm.errors import ConfigError, TsvllmError


def add_commands(commands: Any) -> None:
    summary = "Show the requests and tokens that each key and model has used."
    parser = commands.add_parser("usage", help=summary, description=summary)
    parser.set_defaults(run=_usage)
    add = parser.add_argument
    add("--since", default="7d", metavar="WHEN", help="a duration or a date; default 7d")
    add(
        "--by",
        default="key,model",
        help="key, model, team, day, hour or several; default key,model",
    )
    add_client_flags(add)
    add_folder_flag(add)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true")
    form.add_argument("--csv", action="store_true")


def add_folder_flag(add: Any) -> None:
    add("--state-dir", type=Path, metavar="DIR", help="read this folder; no server has to run")


def _usage(args: argparse.Namespace) -> int:
    question = read_question(args.since, args.by, time.time())
    if args.state_dir:
        report = from_folder(args.state_dir, answer, question)
    else:
        report = from_server(args, "usage", {"since": args.since, "by": args.by})
    if args.csv:
        print(as_csv(report), end="")
    else:
        print(json.dumps(report, indent=2) if args.json else _as_text(report))
    return 0


def from_folder(folder: Path, work: Callable[..., Report], question: object) -> Report:
    folder = folder.expanduser()
    if not (folder / FILE_NAME).exists():
        raise ConfigError(f"{folder} has no {FILE_NAME}; give the server's own --state-dir")
    with closing(Database(folder, read_only=True)) as database:
        return database.run_blocking(work, question)


def from_server(args: argparse.Namespace, name: str, query: dict[str, Any]) -> Report:
    """The management port is out of reach of another machine, which asks as the page does."""
    prefix = "/ui/api" if args.url else "/tsvllm"
    try:
        with client_of(args, managing=not args.url) as server:
            return server.get(f"{prefix}/{name}", params=query).json()
    except Unreachable as error:
        raise TsvllmError(f"{error}\nWith the server down, pass its --state-dir.") from None


def _as_text(report: Report) -> str:
    by, rows = report["by"], report["rows"]
    if not rows:
        return f"No usage since {report['since']}."
    total: dict[str, Any] = dict.fromkeys(by, "") | {by[0]: "Total"}
    total |= {figure: sum(row[figure] for row in rows) for figure in FIGURES}
    lines = [[column.upper() for column in (*by, *FIGURES)]]
    for row in [*rows, total]:
        names = [row[name] or ("" if row is total else "-") for name in by]
        lines.append([*names, *(f"{row[name]:,}" for name in FIGURES)])
    return f"Since {report['since']}\n{table(lines, right_from=len(by))}"
