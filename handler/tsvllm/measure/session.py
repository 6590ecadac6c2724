"""Runs one command from its arguments to its report."""

import argparse
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tsvllm.errors import ConfigError
from tsvllm.measure import arguments, progress
from tsvllm.measure.api import Api
from tsvllm.measure.bench import Bench, Plan
from tsvllm.measure.bench_page import bench_page
from tsvllm.measure.launch import OURS, PEERS, Launcher
from tsvllm.measure.page import Page, render_text
from tsvllm.measure.results import ReportFiles, Results, new_results
from tsvllm.measure.targets import Access

_ROUNDS = 3


@contextmanager
def _launcher(args: argparse.Namespace) -> Iterator[Launcher]:
    """Being told to stop is like Ctrl-C: the servers are stopped and the results are kept."""
    signals = [x for x in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(x) == signal.SIG_DFL]
    for number in signals:
        signal.signal(number, signal.default_int_handler)
    try:
        with Launcher(Access(args.api_key, args.model_name, args.timeout, args.seed)) as launcher:
            yield launcher
    finally:
        for number in signals:
            signal.signal(number, signal.SIG_DFL)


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
