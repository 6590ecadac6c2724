"""Applies each load to each server, in rounds, for each engine setting."""

import math
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import islice
from typing import Any

from tsvllm.config import Config
from tsvllm.engine.options import vllm_args
from tsvllm.errors import ConfigError
from tsvllm.measure import progress
from tsvllm.measure.bench.ratios import ratios, ratios_to_best
from tsvllm.measure.load.client import TIMED_OUT
from tsvllm.measure.load.driver import Work
from tsvllm.measure.load.replay import Script
from tsvllm.measure.load.traces import Trace, Turn, fitting_turns, made_up_traces, scale_to_fit
from tsvllm.measure.load.transcript import turns_that_fit
from tsvllm.measure.load.workload import AGENT, TASKS, Load, Workload
from tsvllm.measure.report.page import run_line, setting_label
from tsvllm.measure.report.results import Report
from tsvllm.measure.servers.child import ChildFailed
from tsvllm.measure.servers.launch import OURS, PEERS, Launcher, sharing_device
from tsvllm.measure.servers.targets import Server, Target, base_url


def server_names(url: str | None, peers: Sequence[str], config: Config | None) -> list[str]:
    """Ours comes first. Each is the name of a server to start, or the URL of one that runs."""
    for peer in peers:
        if peer not in PEERS and "://" not in peer:
            raise ConfigError(f"--against takes {', '.join(PEERS)} or a URL, not '{peer}'")
        if peer in PEERS and not config:
            raise ConfigError(f"--against {peer} needs a CONFIG to start it from")
    names = [base_url(url) if url else OURS, *(x if x in PEERS else base_url(x) for x in peers)]
    if len(set(names)) < len(names):
        raise ConfigError("a server is named twice")
    return names


@dataclass
class Bench:
    servers: Sequence[str]
    config: Config | None
    settings: Sequence[dict[str, Any]]
    workload: Workload
    loads: Sequence[Load]
    traces: Sequence[Trace]  # from the user's file
    rounds: int
    warmup: int | None
    report: Report

    def run(self, launcher: Launcher) -> bool:
        """Whether every server started and every request was answered."""
        results = self.report.results
        results.update(servers=[], runs=[], ratios=[], ratios_to_best=[])
        for setting, config in zip(map(setting_label, self.settings), self._configs(), strict=True):
            if setting:
                progress.say(setting)
            targets = launcher.start(self.servers, config)
            for target in targets:
                if config and target.child:
                    share = config.engine.get("gpu_memory_utilization")
                    entry = {"server": target.name, "setting": setting, "memory_share": share}
                    key = "error" if target.error else "startup_s"
                    self.report.add("servers", entry | {key: getattr(target, key)})
            if not targets[0].error:
                self._measure([target for target in targets if not target.error], setting)
        results["complete"] = True
        launcher.keep_logs |= any("error" in server for server in results["servers"])
        launcher.keep_logs |= any(run["failed"] for run in results["runs"])
        return not launcher.keep_logs

    def _configs(self) -> Sequence[Config | None]:
        started = [name for name in self.servers if name in (OURS, *PEERS)]
        if not self.config or not started:
            return [None]
        configs = [self.config.with_engine(**setting) for setting in self.settings]
        if len(configs) > 1 or started != [OURS]:
            for config in configs:  # a wrong option shows now, and not after minutes of measuring
                vllm_args.command_line(config)
        engines = len(started) + (self.servers[0] != OURS)
        return [sharing_device(config, engines) for config in configs]

    def _measure(self, targets: list[Target], setting: str) -> None:
        """Applies every load. A server that dies leaves `targets`, and misses the later loads."""
        assert isinstance(targets[0], Server)
        self.report.results["model"] = targets[0].access.model
        workload = self.workload.fitted_to(targets[0].count_tokens)
        if any(target.child is None for target in targets):
            workload = replace(workload, salt=secrets.token_hex(8))
        context = min((x.max_model_len for x in targets if x.max_model_len), default=math.inf)
        loads = self.loads
        if workload.is_transcript:
            # A tenth of the context is kept for the chat template and the tools.
            room = 0.9 * context - loads[0].output_len
            turns = turns_that_fit(workload.prompts, room, targets[0].count_tokens)
            workload = replace(workload, prompts=turns)
            loads = [replace(load, requests=min(load.requests, len(turns))) for load in loads]
        for load in loads:
            taking_part = list(targets)
            for number, each, work in self._rounds(workload, load, context):
                # Each round begins with another server, so that a drift in speed favours none.
                first = (number - 1) % max(1, len(taking_part))
                for target in taking_part[first:] + taking_part[:first]:
                    try:
                        problem = self._run_once(target, setting, each, work, number)
                    except ChildFailed as error:
                        problem = str(error)
                        targets.remove(target)
                    if problem:
                        taking_part.remove(target)
                        progress.say(f"{target.name} failed: {load.label}: {problem}")
                        entry = {"server": target.name, "setting": setting}
                        self.report.add("servers", entry | {"error": f"{load.label}: {problem}"})

    def _rounds(
        self, workload: Workload, load: Load, context: float
    ) -> Iterator[tuple[int, Load, Work]]:
        """Each round's number, its load and what it sends. Round 0 is the warm-up."""
        conversations = workload.agent_bodies(load)
        load, turns = self._scaled(load, context) if load.endpoint == TASKS else (load, None)
        work: Work
        for number in range(self.rounds + 1):
            if not (each := load if number else load.warmup(self.warmup)):
                continue
            if load.endpoint == AGENT:
                work = list(islice(conversations, each.requests))
            elif turns:
                fields, draw = workload.streamed(ignore_eos=True), f"{load.label} round {number}"
                work = Script(turns, load.clients or 1, workload.seed, fields, draw)
            else:
                work = workload.bodies(each, f"round {number}")
            yield number, each, work

    def _scaled(self, load: Load, context: float) -> tuple[Load, list[Turn]]:
        traces = self.traces
        if load.input_len:
            traces = made_up_traces(load.input_len, load.output_len, load.pause_s)
        scale = load.scale or scale_to_fit(traces, context)
        turns = fitting_turns(traces, scale, context, self.workload.seed)
        if left_out := (total := sum(map(len, traces))) - len(turns):
            progress.say(f"{left_out} of {total} turns exceed the context, and are left out")
        return replace(load, scale=scale), turns

    def _run_once(self, target: Target, setting: str, load: Load, work: Work, number: int) -> str:
        """Returns the error of a peer that refused every request. It may serve the next load.

        Raises ChildFailed if the server has died or hangs, so that it costs no more time.
        """
        figures = (target.measure if number else target.apply)(load, work, self.workload.seed)
        if number:
            progress.say(f"{load.label}; round {number}; {target.name}: {run_line(figures)}")
            run = {"server": target.name, "setting": setting, "load": load.label, "round": number}
            results = self.report.results
            results["runs"].append(run | {"shape": load.shape} | asdict(load) | figures)
            results["ratios"] = ratios(results["runs"], self.servers[0])
            results["ratios_to_best"] = ratios_to_best(results["ratios"])
            self.report.save()
        if target.child:
            target.child.check()
        if figures["completed"] or target.name == self.servers[0]:
            return ""
        if (error := next(iter(figures["errors"]), "")).startswith(TIMED_OUT):
            raise ChildFailed(error)
        return error
