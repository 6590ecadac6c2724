"""Turns the words of `bench` and `tune` into loads, a workload and a config."""

import argparse
import json
import math
import os
from collections.abc import Callable
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, TypeVar

from tsvllm.config import Config, load_target
from tsvllm.config.document import plain_key
from tsvllm.config.options import parse_options
from tsvllm.config.treatments import SERVER, TRANSLATED, UNUSED
from tsvllm.errors import ConfigError
from tsvllm.measure import progress
from tsvllm.measure.load import traces
from tsvllm.measure.load.api import Access
from tsvllm.measure.load.prompt_file import read_prompts
from tsvllm.measure.load.workload import AGENT, TASKS, Load, Workload, default_requests

Value = TypeVar("Value")
INPUT_LEN, OUTPUT_LEN, CLIENTS, DURATION_S = 256, 128, 16, 120
_LEAST_WAVES = 3  # with fewer, a round is mostly its own start and end
_ENDPOINTS = ("completions", "chat", AGENT, TASKS)
LOAD_FORM = "CLIENTS,IN,OUT[,REQUESTS][,ENDPOINT]"


def _checked(
    convert: Callable[[str], Value], allowed: Callable[[Value], bool], expected: str
) -> Callable[[str], Value]:
    def parse(text: str) -> Value:
        try:
            if allowed(value := convert(text.strip())):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {expected}, not '{text}'")

    return parse


def listed(parse: Callable[[str], Value]) -> Callable[[str], list[Value]]:
    return lambda text: list(dict.fromkeys(parse(item) for item in text.split(",")))


count = _checked(int, lambda n: n > 0, "a whole number above 0")
count_or_zero = _checked(int, lambda n: n >= 0, "a whole number")
positive = _checked(float, lambda n: 0 < n < math.inf, "a number above 0")
endpoint = _checked(str, lambda name: name in _ENDPOINTS, "completions, chat, agent or tasks")
json_object = _checked(json.loads, lambda value: isinstance(value, dict), "a JSON object")


def whole_load(text: str) -> tuple[list[int], list[str]]:
    """The numbers of one `--load`, and its own endpoint if it names one."""
    parts = text.split(",")
    own = [endpoint(parts.pop())] if parts[-1].strip().isalpha() else []
    if len(parts) not in (3, 4):
        raise argparse.ArgumentTypeError(f"expected {LOAD_FORM}, not '{text}'")
    return [count(part) for part in parts], own


def add_workload_options(parser: argparse.ArgumentParser, clients_help: str) -> Any:
    """Returns the function that adds one more to the group."""
    add = parser.add_argument_group("workload").add_argument
    add("--clients", type=listed(count), metavar="N,...", help=clients_help)
    add("--input-len", type=count, metavar="N", help=f"tokens in a random prompt ({INPUT_LEN})")
    add("--output-len", type=count, metavar="N", help=f"tokens in a reply ({OUTPUT_LEN})")
    add("--prompts", type=Path, metavar="FILE", help="JSON Lines, in place of random prompts")
    add(
        "--endpoint",
        type=listed(endpoint),
        metavar="NAME",
        help="completions (default), chat, agent or tasks",
    )
    add("--requests", type=count, metavar="N", help="in each run (4 a client, at least 16)")
    add("--warmup", type=count_or_zero, metavar="N", help="requests not measured (one a client)")
    add("--seed", type=int, default=0, help="of the prompts and arrival times (0)")
    add("--extra-body", type=json_object, default={}, metavar="JSON", help="added to each request")
    add("--model-name", metavar="NAME", help="the served name or adapter to ask for (the first)")
    add("--timeout", type=positive, default=600, metavar="S", help="for one request (600)")
    first_key = os.environ.get("VLLM_API_KEY", "").split(",")[0].strip()
    add("--api-key", default=first_key or None, metavar="KEY", help="or the first in VLLM_API_KEY")
    return add


def refuse(args: argparse.Namespace, beside: str, *options: str) -> None:
    for option in options:
        if getattr(args, option) not in (None, []):
            raise ConfigError(f"--{option.replace('_', '-')} does not go with {beside}")


def config_of(args: argparse.Namespace, setting: dict[str, Any] | None = None) -> Config:
    # Options of vLLM's HTTP server are dropped: each server gets a free port on loopback.
    return load_target(args.config, parse_options(args.vllm_options) | (setting or {}), {})


def access_of(args: argparse.Namespace) -> Access:
    return Access(args.api_key, args.model_name, args.timeout, args.seed)


def workload_of(args: argparse.Namespace) -> Workload:
    prompts = []
    if args.prompts:
        refuse(args, "--prompts", "input_len")
        prompts = read_prompts(args.prompts)
    return Workload(args.seed, prompts, args.extra_body)


def load_of(
    args: argparse.Namespace,
    workload: Workload,
    clients: int | None,
    route: str,
    rate: float | None = None,
) -> Load:
    if route == TASKS:
        return _agents_load(args, clients)
    requests = args.requests or max(default_requests(clients, rate), len(workload.prompts))
    if clients and not rate and requests < clients:
        raise ConfigError(f"{requests} requests cannot keep {clients} clients busy")
    input_len = None if workload.prompts else args.input_len or INPUT_LEN
    return Load(clients, input_len, args.output_len or OUTPUT_LEN, requests, rate, route)


def _agents_load(args: argparse.Namespace, agents: int | None) -> Load:
    refuse(args, "--trace or a tasks load", "rate", "prompts")
    duration_s = args.duration or (None if args.requests else DURATION_S)
    load = Load(agents, None, 0, args.requests or 0, None, TASKS, duration_s=duration_s)
    if not args.trace:  # what is not given shrinks in proportion to the prompts
        prompt = args.input_len or traces.PROMPT_TOKENS
        share = prompt / traces.PROMPT_TOKENS
        reply = args.output_len or math.ceil(share * traces.REPLY_TOKENS)
        pause_s = args.pause or share * traces.PAUSE_S
        load = replace(load, input_len=prompt, output_len=reply, pause_s=pause_s)
    return replace(load, scale=args.scale, max_pause_s=args.max_pause)


def endpoints_of(args: argparse.Namespace, workload: Workload) -> list[str]:
    chat = any(isinstance(prompt.content, list) for prompt in workload.prompts)
    if chat and "completions" in (args.endpoint or ()):
        raise ConfigError(f'{args.prompts} has "messages", which only --endpoint chat takes')
    return args.endpoint or ["chat" if chat else "completions"]


def loads_of(args: argparse.Namespace, workload: Workload) -> list[Load]:
    loads = []
    for asked in _asked_loads(args, workload):
        load = asked
        if load.endpoint == AGENT:
            refuse(args, "an agent load", "rate", "prompts")
            load = replace(load, tools=args.tools)
        least = _LEAST_WAVES * (load.clients or 1)
        if load.endpoint != TASKS and not load.rate and load.requests < least:
            progress.say(f"{load.label}: a round is three waves at least, so {least} requests")
            load = replace(load, requests=least)
        loads.append(load)
    if all(load.endpoint != TASKS for load in loads):
        refuse(args, "a load other than --trace or tasks", "duration", "scale", "max_pause")
    return loads


def _asked_loads(args: argparse.Namespace, workload: Workload) -> list[Load]:
    if args.trace:
        refuse(args, "--trace", "endpoint", "load", "input_len", "output_len", "pause")
    routes = [TASKS] if args.trace else endpoints_of(args, workload)
    if not args.load:
        levels = product(
            routes, args.clients or [None if args.rate else CLIENTS], args.rate or [None]
        )
        return [load_of(args, workload, clients, route, rate) for route, clients, rate in levels]
    refuse(args, "--load", "clients", "rate", "input_len", "output_len", "prompts")
    loads = []
    for (clients, tokens_in, tokens_out, *requests), own_route in args.load:
        lengths = {"input_len": tokens_in, "output_len": tokens_out}
        own = vars(args) | lengths | {"requests": requests[0] if requests else args.requests}
        for route in own_route or routes:
            loads.append(load_of(argparse.Namespace(**own), workload, clients, route))
    if len({load.label for load in loads}) < len(loads):
        raise ConfigError("two --load options have the same clients and lengths; use --rounds")
    return loads


def settings_of(args: argparse.Namespace) -> list[dict[str, Any]]:
    """Every combination of the swept values, each in the form that a config would give it."""
    axes: dict[str, list[str]] = {}
    for sweep in args.sweep:
        name, _, text = sweep.partition("=")
        key = plain_key(name)
        values = _split_values(text)
        if not key or not all(values):
            raise ConfigError(f"--sweep takes OPTION=VALUE,VALUE,..., not '{sweep}'")
        if key in SERVER or key in TRANSLATED or key in UNUSED:
            raise ConfigError(f"--sweep takes an engine's options; '{key}' is the HTTP server's")
        if key in axes:
            raise ConfigError(f"--sweep names '{key}' twice")
        axes[key] = list(dict.fromkeys(values))
    settings = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    return [{key: config_of(args, each).engine[key] for key in each} for each in settings]


def _split_values(text: str) -> list[str]:
    """Splits at the commas that lie outside JSON values."""
    values, depth = [""], 0
    for character in text:
        depth += (character in "{[") - (character in "}]")
        if character == "," and not depth:
            values.append("")
        else:
            values[-1] += character
    return [value.strip() for value in values]
