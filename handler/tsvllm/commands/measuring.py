"""What `bench` and `tune` share: the options that describe a load, and how a run ends."""

import argparse
import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from textwrap import fill
from typing import TYPE_CHECKING, Any

from tsvllm import keys
from tsvllm.commands.table import table
from tsvllm.config import Config, load_target
from tsvllm.config.loader import require_engine
from tsvllm.config.options import parse_options
from tsvllm.errors import ConfigError
from tsvllm.measure import progress
from tsvllm.measure.load.prompt_file import read_prompts
from tsvllm.measure.load.workload import ENDPOINTS, Load, Workload, default_requests
from tsvllm.measure.report.page import Page, Table
from tsvllm.measure.report.results import Report, Results, write_whole

if TYPE_CHECKING:
    from tsvllm.measure.servers.launch import Launcher

Parse = Callable[[str], Any]  # an argument's `type`
INPUT_LEN, OUTPUT_LEN = 256, 128


def _checked(convert: Parse, is_allowed: Callable[[Any], bool], expected: str) -> Parse:
    def parse(text: str) -> Any:
        try:
            if is_allowed(value := convert(text.strip())):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {expected}, not '{text}'")

    return parse


def listed(parse: Parse) -> Parse:
    return lambda text: list(dict.fromkeys(parse(item) for item in text.split(",")))


count = _checked(int, lambda n: n > 0, "a whole number above 0")
count_or_zero = _checked(int, lambda n: n >= 0, "a whole number")
positive = _checked(float, lambda n: 0 < n < math.inf, "a number above 0")
endpoint = _checked(str, lambda name: name in ENDPOINTS, f"one of {', '.join(ENDPOINTS)}")
_json_object = _checked(json.loads, lambda value: isinstance(value, dict), "a JSON object")


def add_parser(commands: Any, name: str, about: str, about_clients: str) -> argparse.ArgumentParser:
    more = "Any other option is an option of `vllm serve`, and goes on top of the config."
    parser = commands.add_parser(name, help=about, epilog=more, allow_abbrev=False)
    parser.set_defaults(takes_vllm_options=True, start_timeout=None, new_connections=False)
    about = "writes NAME.json and NAME.html (%(default)s)"
    parser.add_argument("--report", default=f"tsvllm-{name}", metavar="NAME", help=about)
    add = parser.add_argument_group("workload").add_argument
    add("--clients", type=listed(count), metavar="N,...", help=about_clients)
    add("--input-len", type=count, metavar="N", help=f"tokens in a random prompt ({INPUT_LEN})")
    add("--output-len", type=count, metavar="N", help=f"tokens in a reply ({OUTPUT_LEN})")
    add("--prompts", type=Path, metavar="FILE", help="JSON Lines, in place of random prompts")
    add("--endpoint", type=listed(endpoint), metavar="NAME", help=", ".join(ENDPOINTS))
    add("--requests", type=count, metavar="N", help="in each run (4 a client, at least 16)")
    add("--warmup", type=count_or_zero, metavar="N", help="requests not measured (one a client)")
    add("--seed", type=int, default=0, help="of the prompts and arrival times (0)")
    add("--extra-body", type=_json_object, default={}, metavar="JSON", help="added to each request")
    add("--model-name", metavar="NAME", help="the served name or adapter to ask for (the first)")
    add("--timeout", type=positive, default=600, metavar="S", help="for one request (600)")
    add("--api-key", metavar="KEY", help="for every server (for ours, the first in VLLM_API_KEY)")
    return parser


def refuse(args: argparse.Namespace, beside: str, *options: str) -> None:
    for option in options:
        if getattr(args, option) not in (None, []):
            raise ConfigError(f"--{option.replace('_', '-')} does not go with {beside}")


def config_of(args: argparse.Namespace, setting: dict[str, Any] | None = None) -> Config:
    # Options of vLLM's HTTP server are dropped, since each server gets a free port on loopback.
    options = parse_options(args.vllm_options) | (setting or {})
    return require_engine(load_target(args.config, options, {}))


def workload_of(args: argparse.Namespace) -> Workload:
    if args.prompts:
        refuse(args, "--prompts", "input_len")
    return Workload(args.seed, read_prompts(args.prompts) if args.prompts else [], args.extra_body)


def endpoints_of(args: argparse.Namespace, workload: Workload) -> list[str]:
    has_chats = any(isinstance(prompt.content, list) for prompt in workload.prompts)
    if has_chats and "completions" in (args.endpoint or ()):
        raise ConfigError(f'{args.prompts} has "messages", which only --endpoint chat takes')
    return args.endpoint or ["chat" if has_chats else "completions"]


def load_of(
    args: argparse.Namespace,
    workload: Workload,
    endpoint: str,
    clients: int | None,
    rate: float | None = None,
) -> Load:
    requests = args.requests or max(default_requests(clients, rate), len(workload.prompts))
    if clients and not rate and requests < clients:
        raise ConfigError(f"{requests} requests cannot keep {clients} clients busy")
    input_len = None if workload.prompts else args.input_len or INPUT_LEN
    return Load(clients, input_len, args.output_len or OUTPUT_LEN, requests, rate, endpoint)


@contextmanager
def measuring(
    args: argparse.Namespace, report: Report, page_of: Callable[[Results], Page]
) -> Iterator["Launcher"]:
    """However the block ends, its servers are stopped, and what it has measured is reported."""
    # These take long to import, and the other commands do not need them.
    from tsvllm.measure.interrupts import stops_as_interrupts
    from tsvllm.measure.load.client import Access
    from tsvllm.measure.report.html import render_html
    from tsvllm.measure.servers.launch import Launcher

    key = args.api_key or next(iter(keys.listed(keys.KEYS_VARIABLE)), None)
    access = Access(key, args.model_name, args.timeout, args.new_connections, not args.api_key)
    with stops_as_interrupts():
        try:
            with Launcher(access, args.start_timeout) as launcher:
                yield launcher
        finally:
            if report.is_saved:
                report.save()
                print(f"\n{render_text(page := page_of(report.results))}", flush=True)
                write_whole(report.html, render_html(page))
                progress.say(f"Wrote {report.json} and {report.html}")


def render_text(page: Page) -> str:
    tables = [
        f"{block.title}\n{table(block.cells(), right_from=block.labels)}"
        for block in page.blocks
        if isinstance(block, Table) and block.rows and block.in_terminal
    ]
    notes = page.findings + [f"Warning: {warning}" for warning in page.warnings]
    return "\n\n".join(filter(None, [page.title, *tables, fill(page.terms, 100), "\n".join(notes)]))
