"""The commands that start a server, and those that change a running one."""

import argparse
import os
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from tsvllm.deploy import arguments
from tsvllm.deploy.serve import java, listen, torchserve
from tsvllm.deploy.serve.admin import Admin
from tsvllm.deploy.serve.listen import DEFAULT_PORT
from tsvllm.deploy.serve.run import serve
from tsvllm.deploy.serve.upgrade import upgrade
from tsvllm.errors import ConfigError


def add_commands(commands: Any) -> None:
    add = arguments.add_command(commands, "serve", _serve, "Serve models in the foreground.")
    add("targets", nargs="*", metavar="TARGET", help=arguments.TARGET)
    add("--model", "--config", dest="flagged", action="append", default=[], help=argparse.SUPPRESS)
    listen.add_flags(add)
    add("--access-log", action="store_true", help="log one line a request")
    add("--state-dir", type=Path, metavar="DIR", help="default ~/.local/state/tsvllm/PORT")
    add("--verbose", action="store_true", help="show the whole log")

    add = arguments.add_command(
        commands, "upgrade", _upgrade, "Replace a running model with no downtime."
    )
    add("target", metavar="CONFIG", help=arguments.TARGET)
    add("--port", type=int, default=DEFAULT_PORT, help="the server's --port")
    add("--api-key", nargs=1, metavar="KEY", help="or set VLLM_API_KEY")
    add("--name", help="the model to replace; default: the first served model name")
    add("--version", help="default: the next whole number")

    arguments.add_command(
        commands,
        "flags",
        _flags,
        "Print the flags that give `torchserve --start` our plugin.",
        False,
    )

    add = arguments.add_command(
        commands, "java", _java, "Show the Java in use, and build the plugin if need be.", False
    )
    add("--install", action="store_true", help="put OpenJDK 17 in this Python environment")


def _serve(args: argparse.Namespace) -> int:
    if not (targets := args.targets + args.flagged):
        raise ConfigError(f"name a model to serve, before any vLLM option: {arguments.TARGET}")
    from_file: dict[str, Any] = {}
    configs = [arguments.load(args, target, from_file) for target in targets]
    if args.access_log:
        configs = [replace(config, access_log=True) for config in configs]
    where = listen.from_arguments(args, from_file)
    home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    state = args.state_dir or home / "tsvllm" / str(where.port)
    serve(configs, where, state.expanduser().resolve(), args.verbose)
    return 0


def _upgrade(args: argparse.Namespace) -> int:
    config = arguments.load(args, args.target, {})
    name = args.name or config.name
    admin = Admin(args.port, next(iter(listen.api_keys(args)), None))
    print(f"{name} {upgrade(config, admin, name, args.version)} is serving")
    return 0


def _flags(args: argparse.Namespace) -> int:
    flags = {
        "--ts-config": torchserve.PROPERTIES,
        "--log-config": torchserve.LOG_CONFIG,
        "--plugins-path": java.plugin_folder(),
    }
    print(shlex.join(str(word) for flag in flags.items() for word in flag))
    return 0


def _java(args: argparse.Namespace) -> int:
    if args.install:
        java.install_java()
    print(f"java: {java.find_java()}\nplugin: {java.plugin_folder()}")
    return 0
