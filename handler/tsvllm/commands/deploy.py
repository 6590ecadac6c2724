"""The commands that check and package a model."""

import argparse
import json
import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tsvllm.controller.progress import say
from tsvllm.deploy import arguments
from tsvllm.deploy.check import checks as check
from tsvllm.deploy.check import model_folder
from tsvllm.deploy.check.report import Report
from tsvllm.deploy.package import packaging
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
        configs, _ = arguments.load_all(args)
        check.check([replace(c, on_demand=True) if args.on_demand else c for c in configs], report)
    if args.json:
        print(
            json.dumps({"format_version": 1, "ok": not report.errors, **asdict(report)}, indent=2)
        )
    else:
        kinds = {"ok": report.notes, "warning": report.warnings, "error": report.errors}
        print("\n".join(f"{kind}: {line}" for kind, lines in kinds.items() for line in lines))
    return ConfigError.exit_code if report.errors else 0
