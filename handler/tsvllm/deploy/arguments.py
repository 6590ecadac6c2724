"""Turns the command line, and a `vllm serve --config` file, into configs."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

from tsvllm.config import Config, load_target
from tsvllm.config.options import parse_options
from tsvllm.errors import ConfigError

TARGET = "a YAML file, a model folder or a hub id"
# There is no uvicorn here, so what these ask for is so already.
NO_EFFECT = ("disable_uvicorn_access_log", "uvicorn_log_level")


def load_all(args: argparse.Namespace) -> tuple[list[Config], dict[str, Any]]:
    """A config for each target, and the HTTP server's options that no flag of ours has taken."""
    if not (targets := args.targets + args.flagged):
        raise ConfigError(f"name a model: {TARGET}")
    server: dict[str, Any] = {}
    return [load(args, target, server) for target in targets], server


def add_targets(add: Any) -> None:
    """Adds the arguments that `load_all` reads."""
    add("targets", nargs="*", metavar="TARGET", help=TARGET)
    add("--model", "--config", dest="flagged", action="append", default=[], help=argparse.SUPPRESS)


def load(args: argparse.Namespace, target: str, server: dict[str, Any] | None = None) -> Config:
    """One target with the command line's options on top. Their paths count from here."""
    options = {k: v for k, v in parse_options(args.vllm_options).items() if k not in NO_EFFECT}
    config = load_target(target, Config(options).with_full_paths().engine, server)
    extra_files = (
        str(Path(p).absolute()) for listed in args.extra_files for p in listed.split(",")
    )
    entry = str(Path(args.handler).absolute()) if args.handler else config.entry
    return replace(config, entry=entry, extra_files=(*config.extra_files, *extra_files))


def add_command(commands: Any, name: str, run: Any, summary: str, loads_model: bool = True) -> Any:
    more = "Any other option is one of `vllm serve`. Name the targets first."
    parser = commands.add_parser(
        name, help=summary, description=summary, epilog=more if loads_model else None
    )
    parser.set_defaults(run=run, takes_vllm_options=loads_model)
    if loads_model:
        add = parser.add_argument
        add("--handler", metavar="FILE", help="a file with your subclass of OpenAIHandler")
        add(
            "--extra-files",
            action="append",
            default=[],
            metavar="PATHS",
            help="comma-separated",
        )
    return parser.add_argument
