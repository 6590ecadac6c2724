"""The `bench` and `tune` commands. Their work is imported only when one of them runs."""

import argparse
from importlib import import_module
from pathlib import Path
from typing import Any

from tsvllm.measure import arguments
from tsvllm.measure.arguments import LOAD_FORM, count, count_or_zero, listed, positive, whole_load

_MORE = "Any other option is an option of `vllm serve`, and goes on top of the config."
_CONFIG = "a YAML file, model folder or model id"


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    for name, about, add_options in (
        ("bench", "measure a server", _add_bench),
        ("tune", "find the fastest settings within latency targets", _add_tune),
    ):
        parser = commands.add_parser(name, help=about, epilog=_MORE, allow_abbrev=False)
        parser.set_defaults(run=_run, takes_vllm_options=True)
        add_options(parser)
        report = "writes NAME.json and NAME.html (%(default)s)"
        parser.add_argument("--report", default=f"tsvllm-{name}", metavar="NAME", help=report)


def _run(args: argparse.Namespace) -> int:
    return import_module(f"tsvllm.measure.{args.command}.command").run(args)


def _add_bench(parser: argparse.ArgumentParser) -> None:
    def add_many(flag: str, metavar: str, about: str, **more: Any) -> None:
        add(flag, action="append", default=[], metavar=metavar, help=f"{about}; repeatable", **more)

    add = parser.add_argument
    add("config", nargs="?", metavar="CONFIG", help=f"{_CONFIG} to start")
    add("--url", help="measure this running server; CONFIG then serves only for the peers")
    add_many("--against", "PEER", "vllm, vllm-multi, vllm-rust, engine or a URL")
    add_many("--sweep", "OPTION=A,B", "restart for each value")
    add("--kv-cache", action="store_true", help="show what the KV cache and the prefix cache buy")
    add("--rounds", type=count, metavar="N", help="of each load (1; 3 with --against, --kv-cache)")
    add("--start-timeout", type=positive, metavar="S", help="for each server to be ready (1800)")
    add = arguments.add_workload_options(parser, "requests at a time; a load for each (16)")
    add("--rate", type=listed(positive), metavar="R,...", help="arrivals a second; a load for each")
    add("--tools", type=count_or_zero, default=8, metavar="N", help="that an agent defines (8)")
    add_many("--load", LOAD_FORM, "a whole load", type=whole_load)
    add = parser.add_argument_group("agents that play traces (or --endpoint tasks)").add_argument
    add("--trace", type=Path, metavar="FILE", help="JSON Lines with one conversation a line")
    add("--agents", dest="clients", type=listed(count), metavar="N,...", help="as --clients")
    add("--duration", type=positive, metavar="S", help=f"of each run ({arguments.DURATION_S})")
    add("--scale", type=positive, metavar="X", help="of tokens and pauses (to fit the context)")
    add("--max-pause", type=positive, metavar="S", help="shorten longer ones, after scaling")
    add("--pause", type=positive, metavar="S", help="the median one, with --endpoint tasks")


def _add_tune(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", metavar="CONFIG", help=_CONFIG)
    add("--ttft-p95", type=positive, required=True, metavar="MS", help="time to the first token")
    add("--tpot-p95", type=positive, required=True, metavar="MS", help="time for each later token")
    add("--output", type=Path, metavar="FILE", help="the new YAML (NAME.tuned.yaml beside CONFIG)")
    add("--overwrite", action="store_true", help="let --output be CONFIG itself")
    add("--budget", type=positive, default=60, metavar="MINUTES", help="for this run (60)")
    arguments.add_workload_options(parser, "try only these client counts (any from 1 to 1024)")
