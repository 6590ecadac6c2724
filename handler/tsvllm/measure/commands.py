"""The `bench` and `tune` commands. Their work is imported only when one of them runs."""

import argparse
from pathlib import Path

from tsvllm.measure.arguments import (
    LOAD_FORM,
    add_workload_options,
    count,
    listed,
    positive,
    whole_load,
)

_MORE = "Any other option is an option of `vllm serve`, and goes on top of the config."


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    _add_bench(
        commands.add_parser("bench", help="measure a server", epilog=_MORE, allow_abbrev=False)
    )
    _add_tune(
        commands.add_parser(
            "tune",
            help="find the fastest settings within latency targets",
            epilog=_MORE,
            allow_abbrev=False,
        )
    )


def _add_bench(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_bench, takes_vllm_options=True)
    add = parser.add_argument
    add(
        "config", nargs="?", metavar="CONFIG", help="a YAML file, model folder or model id to start"
    )
    add("--url", help="measure this running server; CONFIG then serves only for the peers")
    add(
        "--against",
        action="append",
        default=[],
        metavar="PEER",
        help="vllm, vllm-rust, engine or a URL; repeatable",
    )
    add(
        "--sweep",
        action="append",
        default=[],
        metavar="OPTION=A,B",
        help="restart for each value; repeatable",
    )
    add("--kv-cache", action="store_true", help="show what the KV cache and the prefix cache buy")
    add(
        "--rounds",
        type=count,
        metavar="N",
        help="runs of each load (1; 3 with --against or --kv-cache)",
    )
    add(
        "--report",
        default="tsvllm-bench",
        metavar="NAME",
        help="writes NAME.json and NAME.html (%(default)s)",
    )
    add = add_workload_options(parser, "requests at a time; one load for each (16)").add_argument
    add(
        "--rate",
        type=listed(positive),
        metavar="R,...",
        help="Poisson arrivals a second; one load for each",
    )
    add(
        "--load",
        type=whole_load,
        action="append",
        default=[],
        metavar=LOAD_FORM,
        help="a whole load; repeatable",
    )


def _add_tune(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_tune, takes_vllm_options=True)
    add = parser.add_argument
    add("config", metavar="CONFIG", help="a YAML file, model folder or model id")
    add("--ttft-p95", type=positive, required=True, metavar="MS", help="time to the first token")
    add("--tpot-p95", type=positive, required=True, metavar="MS", help="time for each later token")
    add("--output", type=Path, metavar="FILE", help="the new YAML (NAME.tuned.yaml beside CONFIG)")
    add("--overwrite", action="store_true", help="let --output be CONFIG itself")
    add("--budget", type=positive, default=60, metavar="MINUTES", help="for this run (60)")
    add(
        "--report",
        default="tsvllm-tune",
        metavar="NAME",
        help="writes NAME.json and NAME.html, and resumes from them (%(default)s)",
    )
    add_workload_options(parser, "try only these client counts (any from 1 to 1024)")


def _tune(args: argparse.Namespace) -> int:
    from tsvllm.measure.session import tune

    return tune(args)


def _bench(args: argparse.Namespace) -> int:
    from tsvllm.measure.session import bench

    return bench(args)
