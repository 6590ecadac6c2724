"""The commands that check, package, serve and upgrade a model."""

import argparse
import json
import os
import shlex
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tsvllm.deploy import arguments, check, java, model_folder, packaging, torchserve
from tsvllm.deploy.admin import Admin
from tsvllm.deploy.listen import DEFAULT_PORT
from tsvllm.deploy.progress import say
from tsvllm.deploy.report import Report
from tsvllm.deploy.serve import serve
from tsvllm.deploy.upgrade import upgrade
from tsvllm.errors import ConfigError

_TARGET = "a YAML file, a model folder or a hub id"
_REASONS = {
    "asyncCommunication": "without it, one request runs at a time",
    "maxWorkers": "without it, TorchServe starts one engine for each GPU or core",
    "parallelLevel": "that many devices go to each engine",
}


def add_commands(commands: Any) -> None:
    def command(name: str, run: Any, summary: str, loads_model: bool = True) -> Any:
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

    add = command("serve", _serve, "Serve models in the foreground.")
    add("targets", nargs="*", metavar="TARGET", help=_TARGET)
    add("--model", "--config", dest="flagged", action="append", default=[], help=argparse.SUPPRESS)
    add("--host", help="default 127.0.0.1; any other needs a key")
    add("--port", help="default 8080; management and metrics take the next two")
    add("--grpc-port", help="and the next one; default 7070, or free ports if --port is set")
    add("--api-key", nargs="+", action="extend", metavar="KEY", help="or set VLLM_API_KEY")
    add("--allow-no-key", action="store_true", help="serve beyond loopback with no key")
    add("--ssl-keyfile", metavar="FILE", help="an RSA key, as PEM")
    add("--ssl-certfile", metavar="FILE")
    for what in ("origins", "methods", "headers"):
        add(f"--allowed-{what}", nargs="+", metavar="X", help=f"CORS {what}: words, or a JSON list")
    add("--allow-credentials", action="store_true", default=None, help="CORS credentials")
    add("--access-log", action="store_true", help="log one line a request")
    add("--state-dir", type=Path, metavar="DIR", help="default ~/.local/state/tsvllm/PORT")
    add("--verbose", action="store_true", help="show the whole log")

    add = command("package", _package, "Write a no-archive model folder for TorchServe.")
    add("target", metavar="CONFIG", help=_TARGET)
    add("--name", help="default: the first served model name, made legal")
    add("--version", default="1.0")
    add("--store", type=Path, default=Path("model_store"))
    add("--copy", action="store_true", help="copy the weights in, rather than link to them")

    add = command("check", _check, "Check a config, its model and this machine. Loads no weights.")
    add("target", metavar="CONFIG", help=_TARGET)
    add("--json", action="store_true")

    add = command("upgrade", _upgrade, "Replace a running model with no downtime.")
    add("target", metavar="CONFIG", help=_TARGET)
    add("--port", type=int, default=DEFAULT_PORT, help="the server's --port")
    add("--api-key", nargs=1, metavar="KEY", help="or set VLLM_API_KEY")
    add("--name", help="the model to replace; default: the first served model name")
    add("--version", help="default: the next whole number")

    command("flags", _flags, "Print the flags that give `torchserve --start` our plugin.", False)

    add = command("java", _java, "Show the Java in use, and build the plugin if need be.", False)
    add("--install", action="store_true", help="put OpenJDK 17 in this Python environment")


def _serve(args: argparse.Namespace) -> int:
    if not (targets := args.targets + args.flagged):
        raise ConfigError(f"name a model to serve, before any vLLM option: {_TARGET}")
    from_file: dict[str, Any] = {}
    configs = [arguments.load(args, target, from_file) for target in targets]
    if args.access_log:
        configs = [replace(config, access_log=True) for config in configs]
    listen = arguments.listen(args, from_file)
    home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    state = args.state_dir or home / "tsvllm" / str(listen.port)
    serve(configs, listen, state.expanduser().resolve(), args.verbose)
    return 0


def _package(args: argparse.Namespace) -> int:
    config = arguments.load(args, args.target, {})
    model_folder.check_files(config)
    name = packaging.check_name("name", args.name or config.name)
    packaging.package(config, args.store / name, name, args.version, copy=args.copy)
    for key, value in packaging.with_torchserve_keys(config).torchserve.items():
        if key in _REASONS and key not in config.torchserve:
            say(f"set {key}: {json.dumps(value)} ({_REASONS[key]})")
    print(args.store / name)
    return 0


def _check(args: argparse.Namespace) -> int:
    report = Report()
    # vLLM logs to standard output, which --json needs for itself.
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    with report.step():
        check.check(arguments.load(args, args.target, {}), report)
    if args.json:
        print(
            json.dumps({"format_version": 1, "ok": not report.errors, **asdict(report)}, indent=2)
        )
    else:
        kinds = {"ok": report.notes, "warning": report.warnings, "error": report.errors}
        print("\n".join(f"{kind}: {line}" for kind, lines in kinds.items() for line in lines))
    return ConfigError.exit_code if report.errors else 0


def _upgrade(args: argparse.Namespace) -> int:
    config = arguments.load(args, args.target, {})
    name = args.name or config.name
    admin = Admin(args.port, next(iter(arguments.api_keys(args)), None))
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
