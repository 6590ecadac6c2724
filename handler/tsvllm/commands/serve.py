"""`tsvllm serve`, and the two commands that ready Java and the plugin for `torchserve`."""

import argparse
import shlex
from functools import partial
from pathlib import Path
from typing import Any

from tsvllm.config.secrets import state_home
from tsvllm.config.server_file import ServerFile
from tsvllm.controller.launch import listen, torchserve
from tsvllm.deploy import arguments, java
from tsvllm.errors import ConfigError


def add_commands(commands: Any) -> None:
    summary = "Serve models, or a server's file, in the foreground."
    add = arguments.add_command(commands, "serve", _serve, summary)
    add_model_flags(add)
    listen.add_flags(add)
    add("--max-loaded", type=int, metavar="N", help="load at most this many models at a time")
    add("--state-dir", type=Path, metavar="DIR", help="default ~/.local/state/tsvllm/PORT")
    add("--ray", metavar="ADDRESS", help="run the engines on this Ray cluster, or on `auto`")
    add("--batch-quota-gb", type=float, metavar="N", help="for the files of batches; default 20")

    summary = "Print the flags that give `torchserve --start` our plugin."
    arguments.add_command(commands, "flags", _flags, summary, loads_model=False)

    summary = "Show the Java in use, and build the plugin if need be."
    add = arguments.add_command(commands, "java", _java, summary, loads_model=False)
    add("--install", action="store_true", help="put OpenJDK 17 in this Python environment")


def add_model_flags(add: Any) -> None:
    arguments.add_targets(add)
    add("--on-demand", action="store_true", help="load a model when a request asks for it")
    add("--access-log", action="store_true", help="log one line a request")
    add("--verbose", action="store_true", help="show the whole log")


def _serve(args: argparse.Namespace) -> int:
    from tsvllm.controller.launch.run import serve  # its imports would slow every command

    file = arguments.load_server_file(args)
    configs, from_file = (file.configs, file.server) if file else arguments.load_all(args)
    where = listen.from_arguments(args, from_file)
    state = args.state_dir or from_file.get("state_dir") or state_home() / str(where.port)
    given = from_file | arguments.own_flags(args)
    flags = {name: given[name] for name in arguments.SERVER_FLAGS if name in given}
    read_again = partial(_read_again, args) if file else None
    state = Path(state).expanduser().resolve()
    serve(configs, where, state, file or ServerFile(Path(), flags), read_again)
    return 0


def _read_again(args: argparse.Namespace) -> ServerFile:
    if file := arguments.load_server_file(args):
        return file
    raise ConfigError("a server's file needs 'models'", where=f"{(args.targets or ['it'])[0]}:1")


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
