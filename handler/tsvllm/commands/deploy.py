"""The commands that check and package a model."""

import argparse
import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tsvllm.config import secrets
from tsvllm.controller.launch import listen
from tsvllm.controller.launch.progress import say
from tsvllm.deploy import arguments, packaging
from tsvllm.deploy.check import checks as check
from tsvllm.deploy.check import model_folder
from tsvllm.deploy.check.report import Report
from tsvllm.errors import ConfigError

_REASONS = {
    "asyncCommunication": "without it, one request runs at a time",
    "maxWorkers": "without it, TorchServe starts one engine for each GPU or core",
    "parallelLevel": "that many devices go to each engine",
}


def add_commands(commands: Any) -> None:
    add = arguments.add_command(
        commands, "package", _package, "Write a no-archive model folder for TorchServe."
    )
    arguments.add_targets(add)
    add("--name", help="default: the first served model name, made legal")
    add("--version", default="1.0")
    add("--store", "--model-store", type=Path, default=Path("model_store"))
    add("--copy", action="store_true", help="copy the weights in, rather than link to them")

    add = arguments.add_command(
        commands, "check", _check, "Check configs, their models and this machine. Loads no weights."
    )
    arguments.add_targets(add)
    add("--on-demand", action="store_true", help="as for `serve`: the models take turns")
    add("--json", action="store_true")


def _package(args: argparse.Namespace) -> int:
    config = arguments.load_one(args)
    model_folder.check_files(config)
    name = packaging.check_name("name", args.name or config.name)
    variables = packaging.package(
        config,
        args.store / name,
        name,
        args.version,
        copy=args.copy,
        secrets_in=secrets.state_home(),
    )
    for note in secrets.advice(variables):
        say(f"note: {note}")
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
        file = arguments.load_server_file(args)
        configs = file.configs if file else arguments.load_all(args)[0]
        if file:
            with report.step(), file.at("server"):
                listen.from_arguments(argparse.Namespace(api_key=None), file.server).check()
                report.notes.append(f"the server's flags in {file.path.name} are sound")
        check.check(configs, report, file.server.get("max_loaded", 0) if file else 0)
    if args.json:
        print(
            json.dumps({"format_version": 1, "ok": not report.errors, **asdict(report)}, indent=2)
        )
    else:
        kinds = {"ok": report.notes, "warning": report.warnings, "error": report.errors}
        print("\n".join(f"{kind}: {line}" for kind, lines in kinds.items() for line in lines))
    return ConfigError.exit_code if report.errors else 0
