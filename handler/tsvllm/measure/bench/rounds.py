"""Applies each load to each server, in rounds, for each engine setting."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from tsvllm.config import Config
from tsvllm.engine import vllm_args
from tsvllm.measure import progress
from tsvllm.measure.bench.ratios import ratios, ratios_to_best
from tsvllm.measure.load.agents import Agents
from tsvllm.measure.load.client import TIMED_OUT
from tsvllm.measure.load.driver import Work
from tsvllm.measure.load.replay import Script
from tsvllm.measure.load.stats import Figures, cached_percent
from tsvllm.measure.load.traces import Trace, Turn, fitting_turns, made_up_traces, scale_to_fit
from tsvllm.measure.load.workload import AGENT, TASKS, Load, Workload
from tsvllm.measure.report.page import cell
from tsvllm.measure.report.results import Results
from tsvllm.measure.servers.child import ChildFailed
from tsvllm.measure.servers.launch import OURS, PEERS, Launcher, sharing_device
from tsvllm.measure.servers.targets import Server, Target


@dataclass(frozen=True)
class Plan:
    servers: Sequence[str]  # ours first; each is a name to start or the URL of a running one
    config: Config | None
    settings: Sequence[dict[str, Any]]
    loads: Sequence[Load]
    rounds: int
    warmup: int | None
    traces: Sequence[Trace]  # of the user's file


def setting_label(setting: dict[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in setting.items())


def run_line(figures: Figures) -> str:
    failed = f", {figures['failed']} FAILED" if figures["failed"] else ""
    if "turns_per_s" in figures:
        return (
            f"{cell(figures['turns_per_s'])} turns/s, {cached_percent([figures])}% cached, "
            f"TTFT p50 {cell(figures['ttft_p50_ms'])} ms, p95 {cell(figures['ttft_p95_ms'])} ms, "
            f"{figures['still_waiting']} still waiting{failed}"
        )
    return (
        f"{cell(figures['tokens_per_s'])} tokens/s, TTFT p95 {cell(figures['ttft_p95_ms'])} ms, "
        f"TPOT p95 {cell(figures['tpot_p95_ms'])} ms{failed}"
    )


def running_server(url: str, launcher: Launcher) -> Server:
    server = Server(url, url, launcher.access)
    server.ready()
    return server


class _Refused(Exception):
    """A peer answered no request of a load. It may still serve the next."""


class Bench:
    def __init__(
        self,
        plan: Plan,
        workload: Workload,
        launcher: Launcher,
        results: Results,
        save: Callable[[], None],
    ) -> None:
        self._plan = plan
        self._workload = workload
        self._launcher = launcher
        self._results = results
        self._save = save
        results.update(servers=[], runs=[], ratios=[], ratios_to_best=[])

    def run(self) -> bool:
        """Whether every server started and every request was answered."""
        plan = self._plan
        names = [name for name in plan.servers if name in (OURS, *PEERS)]
        running = [running_server(url, self._launcher) for url in plan.servers if url not in names]
        if plan.config is None or not names:
            self._measure(list(running), "")
        else:
            configs = [plan.config.with_engine(**setting) for setting in plan.settings]
            if len(configs) > 1 or names != [OURS]:
                for config in configs:  # a mistake shows now, not after the first engine's minutes
                    vllm_args.command_line(config)
            engines = len(names) + (plan.servers[0] != OURS)
            for setting, config in zip(plan.settings, configs, strict=True):
                self._start_and_measure(names, sharing_device(config, engines), setting, running)
        self._results["complete"] = True
        failed = any(run["failed"] for run in self._results["runs"])
        self._launcher.keep_logs |= failed
        return not failed and not any("error" in server for server in self._results["servers"])

    def _start_and_measure(
        self, names: list[str], config: Config, setting: dict[str, Any], running: list[Server]
    ) -> None:
        if label := setting_label(setting):
            progress.say(label)
        with self._launcher.running(names, config) as (started, failures):
            entry = {"setting": label, "memory_share": config.engine.get("gpu_memory_utilization")}
            for target in started:
                self._results["servers"].append(
                    entry | {"server": target.name, "startup_s": target.startup_s}
                )
            for name, error in failures.items():
                self._results["servers"].append(entry | {"server": name, "error": error})
            self._save()
            if OURS not in failures:
                by_name = {target.name: target for target in [*running, *started]}
                self._measure(
                    [by_name[name] for name in self._plan.servers if name in by_name], label
                )

    def _measure(self, targets: list[Target], setting: str) -> None:
        assert isinstance(targets[0], Server)
        self._results["model"] = targets[0].model
        workload = self._workload.fitted_to(targets[0].count_tokens)
        contexts = [each.max_model_len for each in targets if isinstance(each, Server)]
        context = min(filter(None, contexts), default=math.inf)
        for load in self._plan.loads:
            taking_part = list(targets)
            for number, each, work in self._rounds(workload, load, context):
                # Who goes first changes, so that drift favours no one.
                first = (number - 1) % max(1, len(taking_part))
                for target in taking_part[first:] + taking_part[:first]:
                    try:
                        self._turn(target, setting, each, work, number)
                    except (ChildFailed, _Refused) as error:
                        self._note_failure(target, setting, f"{load.label}: {error}")
                        taking_part.remove(target)
                        if isinstance(error, ChildFailed):
                            targets.remove(target)

    def _rounds(
        self, workload: Workload, load: Load, context: float
    ) -> Iterator[tuple[int, Load, Work]]:
        """Round 0 is the warm-up."""
        agents = Agents(workload, load) if load.endpoint == AGENT else None
        load, turns = self._scaled(load, context) if load.endpoint == TASKS else (load, None)
        for number in range(self._plan.rounds + 1):
            if each := load if number else load.warmup(self._plan.warmup):
                if agents:
                    yield number, each, agents.next_bodies(each.requests)
                elif turns:
                    fields = workload.streamed(ignore_eos=True)
                    yield number, each, Script(turns, load.clients or 1, workload.seed, fields)
                else:
                    yield number, each, workload.bodies(each, f"round {number}")

    def _scaled(self, load: Load, context: float) -> tuple[Load, list[Turn]]:
        traces = self._plan.traces
        if load.input_len:
            traces = made_up_traces(load.input_len, load.output_len, load.pause_s)
        scale = load.scale or scale_to_fit(traces, context)
        turns = fitting_turns(traces, scale, context, self._workload.seed)
        if left_out := (total := sum(map(len, traces))) - len(turns):
            progress.say(f"{left_out} of {total} turns exceed the context, and are left out")
        return replace(load, scale=scale), turns

    def _turn(self, target: Target, setting: str, load: Load, work: Work, number: int) -> None:
        """Raises ChildFailed if the server has died or hangs, so that it costs no more time."""
        figures = target.measure(load, work) if number else target.apply(load, work)
        if number:
            self._record(target, setting, load, number, figures)
        if target.child:
            target.child.check()
        if figures["failed"] and not figures["completed"] and target.name != self._plan.servers[0]:
            error = next(iter(figures["errors"]))
            raise (ChildFailed if error.startswith(TIMED_OUT) else _Refused)(error)

    def _note_failure(self, target: Target, setting: str, error: str) -> None:
        progress.say(f"{target.name} failed: {error}")
        self._launcher.keep_logs = True
        self._results["servers"].append({"server": target.name, "setting": setting, "error": error})
        self._save()

    def _record(
        self, target: Target, setting: str, load: Load, number: int, figures: Figures
    ) -> None:
        progress.say(f"{load.label}; round {number}; {target.name}: {run_line(figures)}")
        run = {"server": target.name, "setting": setting, "load": load.label, "round": number}
        self._results["runs"].append(run | {"shape": load.shape} | asdict(load) | figures)
        self._results["ratios"] = ratios(self._results["runs"], self._plan.servers[0])
        self._results["ratios_to_best"] = ratios_to_best(self._results["ratios"])
        self._save()
