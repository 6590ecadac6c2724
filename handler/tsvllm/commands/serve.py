"""The commands that start a server, and those that change a running one."""

import argparse
import json
import os
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from tsvllm.commands import status as report
from tsvllm.config import Config
from tsvllm.controller import listen, torchserve
from tsvllm.controller.admin import Admin
from tsvllm.controller.changes import Change
from tsvllm.controller.ports import DEFAULT_PORT, find_management_port
from tsvllm.controller.progress import say
from tsvllm.controller.run import Options, serve
from tsvllm.controller.status import ModelStatus, ServerStatus
from tsvllm.deploy import arguments, java
from tsvllm.errors import ConfigError


def add_commands(commands: Any) -> None:
    add = arguments.add_command(commands, "serve", _serve, "Serve models in the foreground.")
    _add_model_flags(add)
    listen.add_flags(add)
    add("--max-loaded", type=int, metavar="N", help="load at most this many models at a time")
    add("--state-dir", type=Path, metavar="DIR", help="default ~/.local/state/tsvllm/PORT")

    add = arguments.add_command(commands, "add", _add, "Add a model or an adapter to a server.")
    _add_model_flags(add)
    _add_server_flags(add)
    add("--adapter", action="append", metavar="NAME=FOLDER", help="add this in place of a model")
    add("--name", help="the name to serve the model under, or the model that gets the adapter")

    add = arguments.add_command(
        commands, "upgrade", _upgrade, "Replace a running model with no downtime."
    )
    _add_model_flags(add)
    _add_server_flags(add)
    add("--name", help="the model to replace; default: the first served model name")
    add("--version", help="default: the next whole number")

    add = arguments.add_command(
        commands, "remove", _remove, "Remove a model or an adapter from a server.", False
    )
    add("name", metavar="NAME")
    _add_server_flags(add)

    add = arguments.add_command(
        commands, "status", _status, "Show what a server's models are doing.", False
    )
    _add_server_flags(add)
    add("--json", action="store_true")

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


def _add_model_flags(add: Any) -> None:
    arguments.add_targets(add)
    add("--on-demand", action="store_true", help="load a model when a request asks for it")
    add("--access-log", action="store_true", help="log one line a request")
    add("--verbose", action="store_true", help="show the whole log")


def _add_server_flags(add: Any) -> None:
    add("--port", type=int, default=DEFAULT_PORT, help="the server's --port")
    add("--api-key", nargs=1, metavar="KEY", help="or set VLLM_API_KEY")


def _admin(args: argparse.Namespace) -> Admin:
    return Admin(find_management_port(args.port), next(iter(listen.api_keys(args)), None))


def _with_flags(config: Config, args: argparse.Namespace, on_demand: bool = False) -> Config:
    return replace(
        config,
        on_demand=config.on_demand or args.on_demand or on_demand,
        access_log=config.access_log or args.access_log,
    )


def _serve(args: argparse.Namespace) -> int:
    if args.max_loaded is not None and args.max_loaded < 1:
        raise ConfigError(f"--max-loaded must be at least 1, not {args.max_loaded}")
    configs, server_options = arguments.load_all(args)
    where = listen.from_arguments(args, server_options)
    home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    state = (args.state_dir or home / "tsvllm" / str(where.port)).expanduser().resolve()
    options = Options(where, state, args.on_demand, args.max_loaded or 0, args.verbose)
    serve([_with_flags(config, args) for config in configs], options)
    return 0


def _load_for_server(args: argparse.Namespace, several: bool) -> list[Config]:
    configs, server_options = arguments.load_all(args)
    if len(configs) > 1 and not several:
        raise ConfigError(f"name one model, not {len(configs)}")
    if server_options:
        say(f"note: a running server keeps its own {', '.join(server_options)}")
    return configs


def _add(args: argparse.Namespace) -> int:
    if args.adapter:
        return _add_adapters(args)
    configs = _load_for_server(args, several=not args.name)
    if args.name:
        configs = [configs[0].with_engine(served_model_name=[args.name])]
    change = Change(_admin(args), args.verbose)
    for loaded in configs:
        config = _with_flags(loaded, args, change.status.on_demand)
        change.add(config)
        print(config.served_names[0], "loads on demand" if config.on_demand else "is serving")
    return 0


def _add_adapters(args: argparse.Namespace) -> int:
    if args.targets or args.flagged or args.vllm_options:
        raise ConfigError("--adapter takes no model and no vLLM option; give the model as --name")
    admin = _admin(args)
    status = admin.status()
    if not args.name and len({model.name for model in status.models}) != 1:
        raise ConfigError(f"say with --name which model gets the adapter: {status.listing()}")
    model = _versions(status, args.name or status.models[0].name)[-1]
    for adapter in args.adapter:
        name, _, source = adapter.partition("=")
        if not (name and source):
            raise ConfigError(f"--adapter takes NAME=FOLDER, not {adapter!r}")
        folder = Path(source).expanduser()
        path = str(folder.resolve()) if folder.exists() else source  # else it may be a hub id
        admin.call("POST", "/tsvllm/adapters", model=model.name, name=name, path=path)
        print(f"{name} is an adapter of {model.served_name}")
    return 0


def _versions(status: ServerStatus, name: str, advice: str = "") -> list[ModelStatus]:
    if versions := status.versions(name):
        return versions
    raise ConfigError(f"the server has no model '{name}'; it has: {status.listing()}.{advice}")


def _upgrade(args: argparse.Namespace) -> int:
    [config] = _load_for_server(args, several=False)
    change = Change(_admin(args), args.verbose)
    advice = " Add a new model with `tsvllm add`, or say with --name which one this replaces."
    old = _versions(change.status, args.name or config.name, advice)[-1]
    version = change.upgrade(_with_flags(config, args, old.on_demand), old, args.version)
    print(f"{old.name} {version} is serving")
    return 0


def _remove(args: argparse.Namespace) -> int:
    admin = _admin(args)
    versions = _versions(admin.status(), args.name)
    if any(args.name in model.adapters for model in versions):
        admin.call("DELETE", "/tsvllm/adapters", model=versions[0].name, name=args.name)
    else:
        Change(admin).remove(versions)
    print(f"{args.name} is removed")
    return 0


def _status(args: argparse.Namespace) -> int:
    status = _admin(args).status()
    print(json.dumps(report.as_document(status), indent=2) if args.json else report.as_text(status))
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
