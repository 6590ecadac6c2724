"""Runs `tsvllm bench` from its arguments to its report."""

import argparse

from tsvllm.config import Config
from tsvllm.errors import ConfigError
from tsvllm.measure import arguments
from tsvllm.measure.bench.kv_cache import KvCache, Lengths
from tsvllm.measure.bench.kv_cache_page import kv_cache_page
from tsvllm.measure.bench.page import bench_page
from tsvllm.measure.bench.rounds import Bench, Plan
from tsvllm.measure.interrupts import stops_as_interrupts
from tsvllm.measure.load.api import Api
from tsvllm.measure.load.traces import read_traces
from tsvllm.measure.load.workload import TASKS, Workload
from tsvllm.measure.report.results import ReportFiles, new_results
from tsvllm.measure.servers.launch import OURS, PEERS, Launcher

_ROUNDS = 3


@stops_as_interrupts()
def run(args: argparse.Namespace) -> int:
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
    loads = arguments.loads_of(args, workload)
    is_short = any(load.endpoint != TASKS for load in loads)
    plan = Plan(
        servers=_servers(args),
        config=config,
        settings=arguments.settings_of(args),
        loads=loads,
        rounds=args.rounds or (_ROUNDS if args.against and is_short else 1),
        warmup=args.warmup,
        traces=read_traces(args.trace) if args.trace else [],
    )
    results = new_results("bench", config, workload)
    with (
        files.reporting(results, bench_page) as save,
        Launcher(arguments.access_of(args), args.start_timeout) as launcher,
    ):
        return 0 if Bench(plan, workload, launcher, results, save).run() else 1


def _kv_cache(
    args: argparse.Namespace, config: Config | None, workload: Workload, files: ReportFiles
) -> int:
    loads = ("clients", "rate", "load", "requests", "warmup", "prompts", "endpoint")
    arguments.refuse(args, "--kv-cache", "against", "sweep", "trace", *loads)
    lengths = Lengths(args.input_len or 4000, args.output_len or 64).fitted(None)
    results = new_results("kv-cache", config, workload)
    with (
        files.reporting(results, kv_cache_page) as save,
        Launcher(arguments.access_of(args), args.start_timeout) as launcher,
    ):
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
