"""Turns a command line, and the files that it names, into configs."""

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tsvllm.config import Config, load_target
from tsvllm.config.document import read_document
from tsvllm.config.loader import is_config_file, is_vllm_file
from tsvllm.config.options import parse_command_line
from tsvllm.config.server_file import ServerFile, flag_value, is_server_file, read_server_file
from tsvllm.engine.options import probe
from tsvllm.errors import ConfigError

TARGET = "a YAML file, a model folder or a hub id"
# Those of our flags that a server's file may also set, and that do not say where to listen.
SERVER_FLAGS = ("on_demand", "access_log", "max_loaded", "verbose", "ray", "batch_quota_gb")


def add_targets(add: Any) -> None:
    """Adds the arguments that `load_all` reads."""
    add("targets", nargs="*", metavar="TARGET", help=TARGET)
    add("--model", "--config", dest="flagged", action="append", default=[], help=argparse.SUPPRESS)


def load_all(args: argparse.Namespace) -> tuple[list[Config], dict[str, Any]]:
    """A config for each target, and the HTTP server's options that no flag of ours has taken."""
    targets, options, own = _parse(args)
    if not targets:
        raise ConfigError(f"name a model: {TARGET}")
    server: dict[str, Any] = {}
    files = [file for file in args.flagged if _holds_vllm_options(file)]
    models = [target for target in targets if not is_config_file(target)]
    # As in `vllm serve MODEL --config FILE`, such a file holds the options of the named models.
    shared = files[0] if len(files) == 1 and models else None
    configs = [
        load_target(shared, options | {"model": target}, server, probe.flags)
        if shared and target in models
        else load_target(target, options, server, probe.flags)
        for target in targets
        if target != shared
    ]
    _print_notes(configs)
    return list(map(ServerFile(Path(), own).apply, configs)), server


def load_server_file(args: argparse.Namespace) -> ServerFile | None:
    """If the one target is a server's file, reads it with the command line's flags on top."""
    targets, options, own = _parse(args)
    if len(targets) != 1 or not is_server_file(targets[0]):
        return None
    file = read_server_file(Path(targets[0]), options | own, probe.flags)
    _print_notes(file.configs)
    return file


def load_one(args: argparse.Namespace) -> Config:
    """As `load_all`, for a command that takes one model and starts no server."""
    configs, _ = load_all(args)
    if len(configs) > 1:
        named = ", ".join(config.served_names[0] for config in configs)
        raise ConfigError(f"`tsvllm {args.command}` takes one model, not {len(configs)}: {named}")
    return configs[0]


def _holds_vllm_options(target: str) -> bool:
    return is_config_file(target) and is_vllm_file(read_document(Path(target).expanduser()))


def _parse(args: argparse.Namespace) -> tuple[list[str], dict[str, Any], dict[str, Any]]:
    """The targets, vLLM's options and our own flags. Their paths count from the current folder."""
    among_options, options = parse_command_line(args.vllm_options, probe.flags)
    but_model = {key: value for key, value in options.items() if key != "model"}
    targets = args.targets + among_options + args.flagged
    return targets, options | Config(but_model).with_full_paths().engine, own_flags(args)


def own_flags(args: argparse.Namespace) -> dict[str, Any]:
    """Those that were given. A switch that is off or an empty value is not, but the number 0 is."""
    given = {name: getattr(args, name, None) for name in (*SERVER_FLAGS, "handler", "extra_files")}
    return {
        name: flag_value(Path.cwd(), name, value)
        for name, value in given.items()
        if value or type(value) in (int, float)
    }


def _print_notes(configs: Iterable[Config]) -> None:
    for note in dict.fromkeys(note for config in configs for note in config.notes):
        print(f"note: {note}", file=sys.stderr)


def add_command(commands: Any, name: str, run: Any, summary: str, loads_model: bool = True) -> Any:
    more = "Any other option is one of `vllm serve`; `tsvllm serve --help=all` lists them."
    parser = commands.add_parser(
        name, help=summary, description=summary, epilog=more if loads_model else None
    )
    parser.set_defaults(run=run, takes_vllm_options=loads_model)
    if loads_model:
        add = parser.add_argument
        add("--handler", metavar="FILE", help="a file with your subclass of OpenAIHandler")
        add("--extra-files", action="append", default=[], metavar="PATHS", help="comma-separated")
    return parser.add_argument
