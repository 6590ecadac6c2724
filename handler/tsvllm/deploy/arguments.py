"""Turns the command line, and a `vllm serve --config` file, into configs."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from tsvllm.config import Config, load_target
from tsvllm.config.document import read_document
from tsvllm.config.loader import is_config_file, is_vllm_file
from tsvllm.config.options import parse_command_line
from tsvllm.engine import probe
from tsvllm.errors import ConfigError

TARGET = "a YAML file, a model folder or a hub id"


def add_targets(add: Any) -> None:
    """Adds the arguments that `load_all` reads."""
    add("targets", nargs="*", metavar="TARGET", help=TARGET)
    add("--model", "--config", dest="flagged", action="append", default=[], help=argparse.SUPPRESS)


def load_all(args: argparse.Namespace) -> tuple[list[Config], dict[str, Any]]:
    """A config for each target, and the HTTP server's options that no flag of ours has taken."""
    among_options, options = parse_command_line(args.vllm_options, probe.flags)
    targets = args.targets + among_options + args.flagged
    if not targets:
        raise ConfigError(f"name a model: {TARGET}")
    server: dict[str, Any] = {}
    files = [file for file in args.flagged if _holds_vllm_options(file)]
    models = [target for target in targets if not is_config_file(target)]
    if len(files) != 1 or not models:
        return [_load(args, target, options, server) for target in targets], server
    # As in `vllm serve MODEL --config FILE`, the file holds the model's options.
    configs = [
        _load(args, files[0], options | {"model": target}, server)
        if target in models
        else _load(args, target, options, server)
        for target in targets
        if target != files[0]
    ]
    return configs, server


def load_one(args: argparse.Namespace) -> Config:
    """As `load_all`, for a command that takes one model and starts no server."""
    configs, _ = load_all(args)
    if len(configs) > 1:
        named = ", ".join(config.served_names[0] for config in configs)
        raise ConfigError(f"`tsvllm {args.command}` takes one model, not {len(configs)}: {named}")
    return configs[0]


def _holds_vllm_options(target: str) -> bool:
    return is_config_file(target) and is_vllm_file(read_document(Path(target).expanduser()))


def _load(
    args: argparse.Namespace, target: str, options: dict[str, Any], server: dict[str, Any]
) -> Config:
    """One target with the command line's options on top. Their paths count from here."""
    but_model = {key: value for key, value in options.items() if key != "model"}
    options = options | Config(but_model).with_full_paths().engine
    config = load_target(target, options, server, probe.flags)
    for note in config.notes:
        print(f"note: {note}", file=sys.stderr)
    extra_files = (
        str(Path(p).absolute()) for listed in args.extra_files for p in listed.split(",")
    )
    entry = str(Path(args.handler).absolute()) if args.handler else config.entry
    return replace(config, entry=entry, extra_files=(*config.extra_files, *extra_files))


def add_command(commands: Any, name: str, run: Any, summary: str, loads_model: bool = True) -> Any:
    more = "Any other option is one of `vllm serve`; `tsvllm serve --help=all` lists them."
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
