"""`add`, `upgrade`, `remove`, `load` and `unload`. Each asks the server, and shows the progress."""

import argparse
import pickle
import signal
import uuid
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from tsvllm.commands.client import add_server_flags, client_of, read_status
from tsvllm.commands.serve import add_model_flags
from tsvllm.config import Config
from tsvllm.controller.changes.change import ChangeRequest, ChangeStatus
from tsvllm.controller.launch.progress import Progress, say, stop_signals
from tsvllm.deploy import arguments
from tsvllm.errors import ConfigError, TsvllmError

if TYPE_CHECKING:
    from httpx import Client

_SAVE = "write the change to the server's file, so that it outlasts a restart"


def add_commands(commands: Any) -> None:
    add = arguments.add_command(commands, "add", _add, "Add a model or an adapter to a server.")
    add_model_flags(add)
    add_server_flags(add)
    add("--adapter", action="append", metavar="NAME=FOLDER", help="add this in place of a model")
    add("--name", help="the name to serve the model under, or the model that gets the adapter")
    add("--save", action="store_true", help=_SAVE)

    summary = "Replace a running model with no downtime."
    add = arguments.add_command(commands, "upgrade", _upgrade, summary)
    add_model_flags(add)
    add_server_flags(add)
    add("--name", help="the model to replace; default: the first served model name")
    add("--version", help="default: the next whole number")
    add("--save", action="store_true", help=_SAVE)

    for action, summary in (
        ("remove", "Remove a model or an adapter from a server."),
        ("load", "Load a model now, so that its next request does not wait."),
        ("unload", "Free a model's memory until its next request."),
    ):
        add = arguments.add_command(commands, action, _by_name, summary, loads_model=False)
        add("name", metavar="NAME")
        add_server_flags(add)
        if action == "remove":
            add("--save", action="store_true", help=_SAVE)


def _add(args: argparse.Namespace) -> int:
    if args.adapter:
        return _add_adapters(args)
    for config in _configs(args, several=not args.name):
        named = config.with_engine(served_model_name=[args.name]) if args.name else config
        _ask(args, ChangeRequest("add", save=args.save), named)
    return 0


def _add_adapters(args: argparse.Namespace) -> int:
    if args.targets or args.flagged or args.vllm_options:
        raise ConfigError("--adapter takes no model and no vLLM option; give the model as --name")
    for adapter in args.adapter:
        name, _, source = adapter.partition("=")
        if not (name and source):
            raise ConfigError(f"--adapter takes NAME=FOLDER, not {adapter!r}")
        folder = Path(source).expanduser()
        path = str(folder.resolve()) if folder.exists() else source  # else it may be a hub id
        _ask(
            args, ChangeRequest("add", args.name or "", args.save, adapter=name, adapter_path=path)
        )
    return 0


def _upgrade(args: argparse.Namespace) -> int:
    [config] = _configs(args, several=False)
    _ask(args, ChangeRequest("upgrade", args.name or "", args.save, version=args.version), config)
    return 0


def _by_name(args: argparse.Namespace) -> int:
    _ask(args, ChangeRequest(args.command, args.name, getattr(args, "save", False)))
    return 0


def _configs(args: argparse.Namespace, several: bool) -> list[Config]:
    configs, server_options = arguments.load_all(args)
    if len(configs) > 1 and not several:
        raise ConfigError(f"name one model, not {len(configs)}")
    if server_options:
        say(f"note: a running server keeps its own {', '.join(server_options)}")
    return configs


def _ask(args: argparse.Namespace, asked: ChangeRequest, config: Config | None = None) -> None:
    with client_of(args, managing=True) as admin:
        print(_follow(admin, asked, config, getattr(args, "verbose", False)))


def _follow(admin: "Client", asked: ChangeRequest, config: Config | None, verbose: bool) -> str:
    """A signal asks the server to undo the change. If we are killed, the server finishes it."""
    server = read_status(admin)
    if config:
        asked.config_file = uuid.uuid4().hex
        source = config.source and config.source.absolute()
        file = Path(server.private_folder, f"{asked.config_file}.pickle")
        try:
            file.write_bytes(pickle.dumps(replace(config, source=source)))
        except OSError as error:
            problem = "run this on the server's machine, as the server's user"
            raise TsvllmError(f"{problem}: {error.strerror}") from None
    signals: list[int] = []
    for number in stop_signals():
        signal.signal(number, lambda number, frame: signals.append(number))
    progress = Progress(Path(server.log), verbose)
    begun = admin.post("/tsvllm/changes", params={"asked": msgspec.json.encode(asked).decode()})
    path, status, passed_on = f"/tsvllm/changes/{begun.json()}", ChangeStatus(), 0
    while not status.is_done:
        interrupts = passed_on < len(signals)
        passed_on += interrupts
        shown = len(status.steps)
        reply = admin.request("DELETE" if interrupts else "GET", path)
        status = msgspec.json.decode(reply.content, type=ChangeStatus)
        for step in status.steps[shown:]:
            progress.step(step)
        progress.follow()
    if status.exit_code:
        by = signal.Signals(signals[0]) if signals else None
        failure = TsvllmError(f"{status.outcome} by {by.name}" if by else status.outcome)
        failure.exit_code = 128 + by if by else status.exit_code
        raise failure
    return status.outcome
