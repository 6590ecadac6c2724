"""Runs one command from its arguments to its report."""

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from tsvllm.config import Config
from tsvllm.errors import ConfigError
from tsvllm.measure import arguments, progress
from tsvllm.measure.api import Api
from tsvllm.measure.bench import Bench, Plan
from tsvllm.measure.bench_page import bench_page
from tsvllm.measure.interrupts import stops_as_interrupts
from tsvllm.measure.kv_cache import KvCache, Lengths
from tsvllm.measure.kv_cache_page import kv_cache_page
from tsvllm.measure.launch import OURS, PEERS, Launcher
from tsvllm.measure.levels import Targets
from tsvllm.measure.page import Page, render_text
from tsvllm.measure.results import ReportFiles, Results, check_writable, new_results
from tsvllm.measure.search import Search
from tsvllm.measure.targets import Access
from tsvllm.measure.trials import Engines, Trials
from tsvllm.measure.tune import fingerprint, space_of, verdict, write_tuned
from tsvllm.measure.tune_page import tune_page
from tsvllm.measure.workload import Workload

_ROUNDS = 3


def _launcher(args: argparse.Namespace) -> Launcher:
    return Launcher(Access(args.api_key, args.model_name, args.timeout, args.seed))


@contextmanager
def _reporting(
    files: ReportFiles, results: Results, page_of: Callable[[Results], Page]
) -> Iterator[Callable[[], None]]:
    """Gives a function that saves the results so far. They are shown however the run ends."""
    files.check()
    saved = False

    def save() -> None:
        nonlocal saved
        files.save(results, page_of(results))
        saved = True

    try:
        yield save
    finally:
        if saved:
            save()
            progress.say(f"Wrote {files.json} and {files.html}")
            print(f"\n{render_text(page_of(results))}", flush=True)


@stops_as_interrupts()
def bench(args: argparse.Namespace) -> int:
    if not args.config and not args.url:
        raise ConfigError("name a CONFIG to start, or the --url of a running server")
    if args.vllm_options and not args.config:
        raise ConfigError(
            f"'{args.vllm_options[0]}' is no option of bench, and vLLM's need a CONFIG"
        )
    if args.url:
        arguments.refuse(args, "--url: a running server cannot be restarted", "sweep")
    config = arguments.config_of(args) if args.config else None
    workload = arguments.workload_of(args)
    files = ReportFiles(args.report)
    if args.kv_cache:
        return _kv_cache(args, config, workload, files)
    plan = Plan(
        servers=_servers(args),
        config=config,
        settings=arguments.settings_of(args),
        loads=arguments.loads_of(args, workload),
        rounds=args.rounds or (_ROUNDS if args.against else 1),
        warmup=args.warmup,
    )
    results = new_results("bench", config, workload)
    with _reporting(files, results, bench_page) as save, _launcher(args) as launcher:
        return 0 if Bench(plan, workload, launcher, results, save).run() else 1


def _kv_cache(
    args: argparse.Namespace, config: Config | None, workload: Workload, files: ReportFiles
) -> int:
    loads = ("clients", "rate", "load", "requests", "warmup", "prompts", "endpoint")
    arguments.refuse(args, "--kv-cache", "against", "sweep", *loads)
    lengths = Lengths(args.input_len or 4000, args.output_len or 64).fitted(None)
    results = new_results("kv-cache", config, workload)
    with _reporting(files, results, kv_cache_page) as save, _launcher(args) as launcher:
        study = KvCache(lengths, args.rounds or _ROUNDS, workload, results, save)
        return 0 if study.run(config, args.url, launcher) else 1


def _servers(args: argparse.Namespace) -> list[str]:
    for peer in args.against:
        if peer not in PEERS and "://" not in peer:
            raise ConfigError(f"--against takes {', '.join(PEERS)} or a URL, not '{peer}'")
        if peer in PEERS and not args.config:
            raise ConfigError(f"--against {peer} needs a CONFIG to start it from")
    servers = [Api(args.url).url if args.url else OURS]
    servers += [peer if peer in PEERS else Api(peer).url for peer in args.against]
    if len(set(servers)) < len(servers):
        raise ConfigError("a server is named twice")
    return servers


@stops_as_interrupts()
def tune(args: argparse.Namespace) -> int:
    if any(word.partition("=")[0] in ("--rate", "--load") for word in args.vllm_options):
        raise ConfigError("tune finds the load itself; --clients can limit what it tries")
    config = arguments.config_of(args)
    output = _output(args, config)
    workload = arguments.workload_of(args)
    route, *others = arguments.endpoints_of(args, workload)
    if others:
        raise ConfigError("tune takes one --endpoint")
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
    with _reporting(files, results, tune_page) as save, _launcher(args) as launcher:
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
