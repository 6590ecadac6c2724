"""`tsvllm tune`: from its options to a search, and from the search's choice to a new config."""

import argparse
from functools import partial
from pathlib import Path

from tsvllm.commands import measuring
from tsvllm.commands.measuring import positive
from tsvllm.config import Config
from tsvllm.errors import ConfigError
from tsvllm.measure.load.workload import AGENT, TASKS
from tsvllm.measure.report.results import Report, check_writable


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    about = "find the fastest settings within latency targets"
    clients = "try only these client counts (any from 1 to 1024)"
    parser = measuring.add_parser(commands, "tune", about, clients)
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add("config", metavar="CONFIG", help="a YAML file, model folder or model id")
    add("--ttft-p95", type=positive, required=True, metavar="MS", help="time to the first token")
    add("--tpot-p95", type=positive, required=True, metavar="MS", help="time for each later token")
    add("--output", type=Path, metavar="FILE", help="the new YAML (NAME.tuned.yaml beside CONFIG)")
    add("--overwrite", action="store_true", help="let --output be CONFIG itself")
    add("--budget", type=positive, default=60, metavar="MINUTES", help="for this run (60)")


def _run(args: argparse.Namespace) -> int:
    from tsvllm.measure.tune import config_file, levels, page, search, trials

    if any(word.partition("=")[0] in ("--rate", "--load") for word in args.vllm_options):
        raise ConfigError("tune finds the load itself; --clients can limit what it tries")
    config, workload = measuring.config_of(args), measuring.workload_of(args)
    output = _output(args, config)
    endpoint, *others = measuring.endpoints_of(args, workload)
    if others or endpoint in (AGENT, TASKS):
        raise ConfigError("tune takes one --endpoint: completions or chat")
    load_for = partial(measuring.load_of, args, workload, endpoint)
    load_for(max(args.clients or [1]))  # raises now if --requests are too few for the most clients
    space = config_file.space_of(config, args.clients, args.requests)
    targets = levels.Targets(args.ttft_p95, args.tpot_p95)
    report = Report(args.report, "tune", config, workload)
    results = report.results
    results |= {"shape": load_for(1).shape, "targets": vars(targets), "compiled": space.fixed}
    conditions = (results["machine"], workload, load_for(1), args.requests, args.model_name)
    trials.resume(report, trials.fingerprint(config, *conditions))
    with measuring.measuring(args, report, page.tune_page) as launcher:
        engines = trials.Engines(config, workload, launcher, args.warmup)
        measure = trials.Trials(engines, load_for, results, report.save, args.budget * 60).measure
        found = search.Search(measure, targets, space)
        found.run()
        if found.choice:
            results["max_in_flight"] = config_file.write_tuned(config, found.choice, output)
            results["output"] = str(output)
        results |= {"verdict": page.verdict(found), "complete": not found.out_of_time}
        report.save()
    return 0 if found.choice else 1


def _output(args: argparse.Namespace, config: Config) -> Path:
    source = config.source
    beside = source.with_name(f"{source.stem}.tuned.yaml") if source else Path("tuned.yaml")
    output: Path = (args.output or (source if args.overwrite else None) or beside).expanduser()
    if source and output.exists() and output.samefile(source) and not args.overwrite:
        raise ConfigError(f"--output is {source} itself; add --overwrite to replace it")
    check_writable(output)
    return output
