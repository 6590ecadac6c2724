"""Runs `tsvllm tune` from its arguments to its report."""

import argparse
from functools import partial
from pathlib import Path

from tsvllm.config import Config
from tsvllm.errors import ConfigError
from tsvllm.measure import arguments, progress
from tsvllm.measure.interrupts import stops_as_interrupts
from tsvllm.measure.load.workload import AGENT, TASKS
from tsvllm.measure.report.results import ReportFiles, Results, check_writable, new_results
from tsvllm.measure.servers.launch import Launcher
from tsvllm.measure.tune.config_file import write_tuned
from tsvllm.measure.tune.levels import Targets
from tsvllm.measure.tune.page import tune_page
from tsvllm.measure.tune.search import Search
from tsvllm.measure.tune.trials import Engines, Trials
from tsvllm.measure.tune.verdict import fingerprint, space_of, verdict


@stops_as_interrupts()
def run(args: argparse.Namespace) -> int:
    if any(word.partition("=")[0] in ("--rate", "--load") for word in args.vllm_options):
        raise ConfigError("tune finds the load itself; --clients can limit what it tries")
    config = arguments.config_of(args)
    output = _output(args, config)
    workload = arguments.workload_of(args)
    route, *others = arguments.endpoints_of(args, workload)
    if others or route in (AGENT, TASKS):
        raise ConfigError("tune takes one --endpoint: completions or chat")
    load_for = partial(arguments.load_of, args, workload, route=route)
    if args.requests:
        load_for(max(args.clients or [1]))  # raises if there are too few requests
    space = space_of(config, args.clients, args.requests)
    targets = Targets(args.ttft_p95, args.tpot_p95)
    files = ReportFiles(args.report)
    results = new_results("tune", config, workload)
    results |= {"shape": load_for(1).shape, "targets": vars(targets), "compiled": space.fixed}
    same = (results["machine"], workload, load_for(1), args.requests, args.model_name)
    results |= {"fingerprint": fingerprint(config, *same), "runs": [], "starts": []}
    _resume(results, files)
    with (
        files.reporting(results, tune_page) as save,
        Launcher(arguments.access_of(args)) as launcher,
    ):
        engines = Engines(config, workload, launcher, args.warmup)
        search = Search(
            Trials(engines, load_for, results, save, args.budget * 60).measure, targets, space
        )
        try:
            search.run()
        finally:
            engines.stop()
        if search.choice:
            results["max_in_flight"] = write_tuned(config, search.choice, output)
            results["output"] = str(output)
        results |= {"verdict": verdict(search), "complete": not search.out_of_time}
        save()
    return 0 if search.choice else 1


def _output(args: argparse.Namespace, config: Config) -> Path:
    source = config.source
    beside = source.with_name(f"{source.stem}.tuned.yaml") if source else Path("tuned.yaml")
    output: Path = (args.output or (source if args.overwrite else None) or beside).expanduser()
    if source and output.exists() and output.samefile(source) and not args.overwrite:
        raise ConfigError(f"--output is {source} itself; add --overwrite to replace it")
    check_writable(output)
    return output


def _resume(results: Results, files: ReportFiles) -> None:
    earlier = files.load("tune")
    if not earlier or earlier["complete"]:
        return
    if earlier["fingerprint"] == results["fingerprint"]:
        progress.say(f"Going on from the {len(earlier['runs'])} runs in {files.json}")
        results |= {"runs": earlier["runs"], "starts": earlier["starts"]}
    else:
        progress.say(f"{files.json} is of another config, workload or machine; starting anew")
