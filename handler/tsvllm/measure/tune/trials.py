"""Runs the measurements that the search asks for: within the budget, and each only once."""

import asyncio
import hashlib
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tsvllm.config import Config, dump_config
from tsvllm.errors import ConfigError
from tsvllm.measure import progress
from tsvllm.measure.load.stats import Figures
from tsvllm.measure.load.workload import Load, Workload
from tsvllm.measure.report.page import run_line, setting_label
from tsvllm.measure.report.results import Report, Results
from tsvllm.measure.servers.child import StartFailed
from tsvllm.measure.servers.launch import OURS, STARTUP_TIMEOUT_S, Launcher
from tsvllm.measure.servers.targets import Server
from tsvllm.measure.tune.levels import Setting
from tsvllm.measure.tune.search import CONFIRM, OVERLOAD, REPEATS, SEARCH, OutOfTime

# The client keeps to each `max_in_flight` that is tried, so that trying another needs no restart.
_NO_REFUSALS = 2**20
_OVERLOAD_FACTOR = 3


def fingerprint(config: Config, *conditions: Any) -> str:
    """A search takes over only those measurements that have its own fingerprint."""
    facts = ascii((dump_config(config.with_full_paths()), conditions))
    return hashlib.sha256(facts.encode()).hexdigest()


def resume(report: Report, fingerprint: str) -> None:
    """Takes over the measurements of an unfinished search under the same conditions."""
    report.results["fingerprint"] = fingerprint
    if not (earlier := report.earlier()) or earlier["complete"]:
        return
    if earlier["fingerprint"] == fingerprint:
        progress.say(f"Going on from the {len(earlier['runs'])} runs in {report.json}")
        report.results |= {"runs": earlier["runs"], "starts": earlier["starts"]}
    else:
        progress.say(f"{report.json} is of another config, workload or machine; starting anew")


class Engines:
    """Keeps one server running, with the setting that was last asked for."""

    def __init__(
        self, config: Config, workload: Workload, launcher: Launcher, warmup: int | None
    ) -> None:
        self._config = replace(config, limits=replace(config.limits, max_in_flight=_NO_REFUSALS))
        self._workload = workload
        self._launcher = launcher
        self._warmup = warmup
        self.setting: Setting | None = None

    def start(self, setting: Setting, timeout_s: float) -> None:
        self.setting = None
        progress.say(setting_label(setting.options()))
        config = self._config.with_engine(**setting.options())
        server: Server = self._launcher.start_one(OURS, config, min(timeout_s, STARTUP_TIMEOUT_S))
        self._server, self._is_warm, self.setting = server, False, setting
        self._workload = self._workload.fitted_to(server.count_tokens)

    def run(self, load: Load, draw: str, timeout_s: float) -> Figures:
        """Raises asyncio.TimeoutError."""
        self._server.deadline = time.monotonic() + timeout_s
        if not self._is_warm and (warmup := load.warmup(self._warmup)):
            self._server.apply(warmup, self._workload.bodies(warmup, "warm-up"))
        self._is_warm = True
        figures = self._server.measure(load, self._workload.bodies(load, draw), self._workload.seed)
        if figures["failed"]:  # its engine may be dead or busy, so the next run gets a new one
            self._launcher.keep_logs, self.setting = True, None
        return figures


class Trials:
    """The search's `measure`. What `results` already holds is not measured again."""

    def __init__(
        self,
        engines: Engines,
        load_for: Callable[[int], Load],
        results: Results,
        save: Callable[[], None],
        budget_s: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._engines = engines
        self._load_for = load_for
        self._runs: list[Figures] = results.setdefault("runs", [])
        self._starts: list[Figures] = results.setdefault("starts", [])
        self._save = save
        self._clock = clock
        self._budget_s = budget_s
        self._deadline = clock() + budget_s

    def measure(self, setting: Setting, clients: int, phase: str, repeat: int) -> Figures:
        key = {"setting": setting_label(setting.options()), "clients": clients}
        key |= {"phase": phase, "repeat": repeat}
        for run in self._runs:
            if key.items() <= run.items():
                return run
        load = self._load_for(clients)
        if phase == OVERLOAD:
            served = self.measure(setting, clients, CONFIRM, 0)["requests_per_s"]
            load = replace(load, rate=round(_OVERLOAD_FACTOR * served, 3), turn_away=True)
        if self._engines.setting != setting:
            self._start(setting, phase)
        try:
            figures = self._engines.run(load, f"{phase} {repeat}", self._time_for(phase))
        except asyncio.TimeoutError:
            raise OutOfTime from None
        for error in figures["errors"]:
            if error.startswith(("HTTP 400", "HTTP 404")):
                raise ConfigError(f"the server refuses this workload: {error}")
        left = max(0, self._deadline - self._clock()) / 60
        progress.say(f"{phase}: {load.label}: {run_line(figures)} ({left:.0f} min left)")
        self._runs.append(key | figures)
        self._save()
        return self._runs[-1]

    def _start(self, setting: Setting, phase: str) -> None:
        label = setting_label(setting.options())
        # A start that failed is not tried again. But if the earlier search never got an engine to
        # run, the cause may have had nothing to do with the setting, and may be mended by now.
        for start in self._starts if self._runs else ():
            if start["setting"] == label and "error" in start:
                raise StartFailed(start["error"])
        began = self._clock()
        allowed_s = self._time_for(phase, self._start_s())
        try:
            self._engines.start(setting, allowed_s)
        except StartFailed as error:
            if self._clock() - began >= allowed_s:
                raise OutOfTime from None
            self._starts.append({"setting": label, "error": str(error)})
            self._save()
            raise
        self._starts[:] = [x for x in self._starts if x["setting"] != label or "error" not in x]
        self._starts.append({"setting": label, "seconds": self._clock() - began})

    def _start_s(self) -> float:
        """How long the latest start took. The first may have been slowed by compiling."""
        return next((x["seconds"] for x in reversed(self._starts) if "seconds" in x), 0)

    def _time_for(self, phase: str, needed_s: float = 0) -> float:
        """The seconds that this phase may still use. The search leaves time for confirming."""
        left = self._deadline - self._clock()
        if phase == SEARCH and self._runs:
            run_s = max(run["duration_s"] for run in self._runs)
            left -= min(1.2 * self._start_s() + (4 * REPEATS + 3) * run_s, self._budget_s / 2)
        if left <= needed_s:
            raise OutOfTime
        return left
