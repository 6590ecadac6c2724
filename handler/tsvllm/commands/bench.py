"""`tsvllm bench`: from its options to the loads, the servers and the settings to measure."""

import argparse
import math
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from tsvllm.commands import measuring
from tsvllm.commands.measuring import count, count_or_zero, listed, positive, refuse
from tsvllm.config.document import parse_document, plain_key
from tsvllm.config.treatments import SERVER, TRANSLATED, UNUSED
from tsvllm.errors import ConfigError
from tsvllm.measure import progress
from tsvllm.measure.load import traces
from tsvllm.measure.load.transcript import read_transcript
from tsvllm.measure.load.workload import AGENT, TASKS, Load, Workload
from tsvllm.measure.report.results import Report

_CLIENTS, _ROUNDS, _DURATION_S, _TRANSCRIPT_REPLY = 16, 3, 120, 1024
_LEAST_WAVES = 3  # with fewer requests for each client, a round is mostly its own start and end
_LOAD_FORM = "CLIENTS,IN,OUT[,REQUESTS][,ENDPOINT]"


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    def add_many(flag: str, metavar: str, about: str, **more: Any) -> None:
        add(flag, action="append", default=[], metavar=metavar, help=f"{about}; repeatable", **more)

    about = f"requests at a time; a load for each ({_CLIENTS})"
    parser = measuring.add_parser(commands, "bench", "measure a server", about)
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add("config", nargs="?", metavar="CONFIG", help="a YAML file, model folder or id to start")
    add("--url", help="measure this running server; CONFIG then serves only for the peers")
    add_many("--against", "PEER", "vllm, vllm-multi, vllm-rust, engine or a URL")
    add_many("--sweep", "OPTION=A,B", "restart for each value")
    add("--kv-cache", action="store_true", help="show what the KV cache and the prefix cache buy")
    add("--rounds", type=count, metavar="N", help="of each load (1; 3 with --against, --kv-cache)")
    add("--start-timeout", type=positive, metavar="S", help="for each server to be ready (1800)")
    add("--rate", type=listed(positive), metavar="R,...", help="arrivals a second; a load for each")
    add("--tools", type=count_or_zero, default=8, metavar="N", help="that an agent defines (8)")
    add("--new-connections", action="store_true", help="open a connection for each request")
    add("--transcript", type=Path, metavar="FILE", help="replay an agent's recorded session")
    add_many("--load", _LOAD_FORM, "a whole load", type=_options_of_load)
    add = parser.add_argument_group("agents that play traces (or --endpoint tasks)").add_argument
    add("--trace", type=Path, metavar="FILE", help="JSON Lines with one conversation a line")
    add("--agents", dest="clients", type=listed(count), metavar="N,...", help="as --clients")
    add("--duration", type=positive, metavar="S", help=f"of each run ({_DURATION_S})")
    add("--scale", type=positive, metavar="X", help="of tokens and pauses (to fit the context)")
    add("--max-pause", type=positive, metavar="S", help="shorten longer ones, after scaling")
    add("--pause", type=positive, metavar="S", help="the median one, with --endpoint tasks")


def _run(args: argparse.Namespace) -> int:
    from tsvllm.measure.bench import kv_cache, page, rounds

    if not args.config and not args.url:
        raise ConfigError("name a CONFIG to start, or the --url of a running server")
    if args.vllm_options and not args.config:
        option = args.vllm_options[0]
        raise ConfigError(f"'{option}' is not an option of bench, and vLLM's options need a CONFIG")
    if args.url:
        refuse(args, "--url: a running server cannot be restarted", "sweep")
    config = measuring.config_of(args) if args.config else None
    workload = measuring.workload_of(args)
    if args.transcript:
        others = ("prompts", "trace", "load", "input_len", "endpoint", "clients", "rate")
        refuse(args, "--transcript", *others)
        prompts, tools = read_transcript(args.transcript)
        workload = Workload(args.seed, prompts, tools | args.extra_body, is_transcript=True)
        args.clients, args.output_len = [1], args.output_len or _TRANSCRIPT_REPLY
    report = Report(args.report, "kv-cache" if args.kv_cache else "bench", config, workload)
    servers = rounds.server_names(args.url, args.against, config)
    if args.kv_cache:
        of_loads = ("clients", "rate", "load", "requests", "warmup", "prompts", "endpoint", "trace")
        refuse(args, "--kv-cache", "against", "sweep", "transcript", *of_loads)
        lengths = args.input_len or 4000, args.output_len or 64
        study = kv_cache.Study(*lengths, args.rounds or _ROUNDS, workload, report).fitted(None)
        with measuring.measuring(args, report, kv_cache.kv_cache_page) as launcher:
            return 0 if study.run(servers[0], config, launcher) else 1
    loads = _loads(args, workload)
    is_short = not args.transcript and any(load.endpoint != TASKS for load in loads)
    repeats = args.rounds or (_ROUNDS if args.against and is_short else 1)
    played = traces.read_traces(args.trace) if args.trace else []
    bench = rounds.Bench(
        servers, config, _settings(args), workload, loads, played, repeats, args.warmup, report
    )
    with measuring.measuring(args, report, page.bench_page) as launcher:
        return 0 if bench.run(launcher) else 1


def _options_of_load(text: str) -> dict[str, Any]:
    """The options that one `--load` stands for."""
    parts = text.split(",")
    own = {"endpoint": [measuring.endpoint(parts.pop())]} if parts[-1].strip().isalpha() else {}
    if len(parts) not in (3, 4):
        raise argparse.ArgumentTypeError(f"expected {_LOAD_FORM}, not '{text}'")
    numbers = zip(("input_len", "output_len", "requests"), map(count, parts[1:]), strict=False)
    return {"clients": [count(parts[0])], **dict(numbers), **own}


def _loads(args: argparse.Namespace, workload: Workload) -> list[Load]:
    if args.trace:
        refuse(args, "--trace", "endpoint", "load", "input_len", "output_len", "pause")
    if args.load:
        refuse(args, "--load", "clients", "rate", "input_len", "output_len", "prompts")
    loads = []
    for options in args.load or [{"endpoint": [TASKS]} if args.trace else {}]:
        own = argparse.Namespace(**vars(args) | options)
        clients = own.clients or [None if args.rate else _CLIENTS]
        levels = product(measuring.endpoints_of(own, workload), clients, args.rate or [None])
        loads += [_load(own, workload, *level) for level in levels]
    if len({load.label for load in loads}) < len(loads):
        raise ConfigError("two --load options have the same clients and lengths; use --rounds")
    if all(load.endpoint != TASKS for load in loads):
        refuse(args, "a load other than --trace or tasks", "duration", "scale", "max_pause")
    return loads


def _load(
    args: argparse.Namespace, workload: Workload, endpoint: str, clients: int, rate: float | None
) -> Load:
    if endpoint in (AGENT, TASKS):
        refuse(args, "an agent load", "rate", "prompts")
    if endpoint == TASKS:
        return _trace_load(args, clients)
    load = measuring.load_of(args, workload, endpoint, clients, rate)
    load = replace(load, tools=args.tools) if endpoint == AGENT else load
    if not rate and load.requests < (least := _LEAST_WAVES * clients):
        progress.say(f"{load.label}: {least} requests, so that each client sends {_LEAST_WAVES}")
        return replace(load, requests=least)
    return load


def _trace_load(args: argparse.Namespace, agents: int) -> Load:
    duration_s = args.duration or (None if args.requests else _DURATION_S)
    load = Load(agents, None, 0, args.requests or 0, None, TASKS, duration_s=duration_s)
    if not args.trace:  # a median that is not given shrinks in proportion to the prompts
        prompt = args.input_len or traces.PROMPT_TOKENS
        share = prompt / traces.PROMPT_TOKENS
        reply = args.output_len or math.ceil(share * traces.REPLY_TOKENS)
        pause_s = args.pause or share * traces.PAUSE_S
        load = replace(load, input_len=prompt, output_len=reply, pause_s=pause_s)
    return replace(load, scale=args.scale, max_pause_s=args.max_pause)


def _settings(args: argparse.Namespace) -> list[dict[str, Any]]:
    """Every combination of the swept values, each in the form that a config would give it."""
    axes: dict[str, list[Any]] = {}
    for sweep in args.sweep:
        name, _, text = sweep.partition("=")
        # The values are read as a YAML list, so that the commas inside a JSON value divide nothing.
        values = parse_document(Path("--sweep"), f"values: [{text}]").values["values"]
        if not (key := plain_key(name)) or not values or None in values:
            raise ConfigError(f"--sweep takes OPTION=VALUE,VALUE,..., not '{sweep}'")
        if key in SERVER or key in TRANSLATED or key in UNUSED:
            raise ConfigError(f"--sweep takes an engine's options; '{key}' is the HTTP server's")
        if key in axes:
            raise ConfigError(f"--sweep names '{key}' twice")
        axes[key] = list({repr(value): value for value in values}.values())
    settings = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    return [{key: measuring.config_of(args, each).engine[key] for key in each} for each in settings]
