"""Measures what the KV cache buys within a request, and the prefix cache between requests."""

import random
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, product

from tsvllm.config import Config
from tsvllm.errors import ConfigError, TsvllmError
from tsvllm.measure import progress
from tsvllm.measure.load.stats import Figures, cached_percent, grouped
from tsvllm.measure.load.workload import Load, Prompt, Workload
from tsvllm.measure.report.page import Page, Runs, cell, curves, new_page, summary
from tsvllm.measure.report.results import Report, Results
from tsvllm.measure.servers.child import ChildFailed
from tsvllm.measure.servers.launch import OURS, Launcher
from tsvllm.measure.servers.targets import Server

_TURNS = 8
_QUESTION_TOKENS = 32
_SCENES = {"conversation": "A conversation", "document": "Questions over one document"}


@dataclass(frozen=True)
class Study:
    """What `bench --kv-cache` runs."""

    longest: int  # the tokens of the longest prompt, of the document and of the conversation
    reply: int
    rounds: int
    workload: Workload
    report: Report

    def fitted(self, max_model_len: int | None) -> "Study":
        """The study with prompts that fit the model's context."""
        fitting = (max_model_len or 2**31) - max(self.reply, 2 * _QUESTION_TOKENS)
        if (longest := min(self.longest, fitting)) < (least := 16 * _TURNS):
            raise ConfigError(f"--kv-cache needs prompts of {least} tokens, and room for a reply")
        return replace(self, longest=longest)

    def run(self, name: str, config: Config | None, launcher: Launcher) -> bool:
        """Measures the server `name` and then Transformers. Returns whether both could be."""
        results = self.report.results
        results.update(growth=[], turns=[], errors=[])
        server = launcher.start_one(name, config and config.with_engine(enable_prefix_caching=True))
        results["model"] = server.access.model
        workload = self.workload.fitted_to(server.count_tokens)
        study = replace(self.fitted(server.max_model_len), workload=workload)
        study._measure_server(server)
        try:
            if config:
                study._measure_transformers(config, launcher)
        except ChildFailed as error:
            launcher.keep_logs = True
            results["errors"].append(f"Transformers failed: {error}")
        results["complete"] = True
        return not results["errors"]

    def _measure_growth(self, who: str, time_prompt: Callable[[int], Figures]) -> None:
        progress.say(f"Measuring prefill and decode: {who}")
        for tokens in (self.longest // share for share in (16, 4, 2, 1)):
            time_prompt(tokens)  # as a warm-up
            for _ in range(self.rounds):
                entry = {"who": who, "prompt_tokens": tokens}
                self.report.add("growth", entry | time_prompt(tokens))

    def _measure_transformers(self, config: Config, launcher: Launcher) -> None:
        helper = launcher.start_one("transformers", config)
        for mode in ("on", "off"):
            time_prompt = partial(helper.child.call, mode == "on", self.reply)
            self._measure_growth(f"Transformers, use_cache {mode}", time_prompt)

    def _measure_server(self, server: Server) -> None:
        rng, words = random.Random(self.workload.seed), self.workload.words

        def ask(text: str, reply: int, salt: str) -> Figures:
            """Only requests with the same salt share what is cached."""
            load = Load(1, None, reply, 1)
            fields = {"cache_salt": salt, "ignore_eos": True, "temperature": 0}
            figures = server.apply(load, [self.workload.body(Prompt(text), load, **fields)])
            if figures["failed"]:
                raise TsvllmError(f"a request failed: {next(iter(figures['errors']))}")
            return figures

        def time_prompt(tokens: int) -> Figures:
            text = words.text(tokens - words.special_tokens, rng)
            run = ask(text, self.reply, secrets.token_hex())
            speed = run["tpot_p50_ms"] and 1000 / run["tpot_p50_ms"]
            return {"prefill_ms": run["ttft_p50_ms"], "decode_tokens_per_s": speed}

        self._measure_growth(OURS, time_prompt)
        for scene, _ in product(_SCENES, range(self.rounds)):
            progress.status(f"Measuring the {scene}")
            shared_salt = secrets.token_hex()
            for turn, text in enumerate(self._prompts(scene, rng), 1):
                for mode, salt in (("off", secrets.token_hex()), ("on", shared_salt)):
                    run = ask(text, 2, salt)
                    entry = {key: run[key] for key in ("input_tokens", "cached_tokens")}
                    entry |= {"scene": scene, "turn": turn, "prefix_cache": mode}
                    self.report.add("turns", entry | {"ttft_ms": run["ttft_p50_ms"]})

    def _prompts(self, scene: str, rng: random.Random) -> Iterator[str]:
        words = self.workload.words
        if scene == "conversation":  # its replies are scripted, so both modes are asked the same
            return accumulate(words.text(self.longest // _TURNS, rng) for _ in range(_TURNS))
        document, question = words.text(self.longest, rng), _QUESTION_TOKENS - words.special_tokens
        return (document + words.text(question, rng) for _ in range(_TURNS))


def kv_cache_page(results: Results) -> Page:
    page = new_page("tsvllm bench --kv-cache", results)
    page.warnings += results["errors"]
    _add_growth(page, sorted(results["growth"], key=lambda entry: entry["prompt_tokens"]))
    for (scene,), turns in grouped(results["turns"], "scene").items():
        _add_scene(page, _SCENES[scene], turns)
    if results["turns"] and not any(turn["cached_tokens"] for turn in results["turns"]):
        page.warnings.append("the server reported no cached tokens; is its prefix caching off?")
    return page


def _add_growth(page: Page, growth: Runs) -> None:
    keys, title = ("prefill_ms", "decode_tokens_per_s"), "One client, nothing cached beforehand"
    table = summary(f"{title} (medians, times in ms)", growth, ("prompt_tokens", "who"), keys)
    page.blocks += [curves(title, growth, "who", "prompt_tokens", "prompt_tokens", y) for y in keys]
    page.blocks.append(table)
    ours = {tokens: speed for tokens, who, _, speed in table.rows if who == OURS}
    gains: dict[str, list[str]] = {}
    for tokens, who, _, speed in table.rows:
        if who != OURS and speed and ours[tokens]:
            gains.setdefault(who, []).append(f"{ours[tokens] / speed:.1f} at {tokens:,} tokens")
    page.findings += [f"Our decode speed over that of {x}: {', '.join(gains[x])}." for x in gains]


def _add_scene(page: Page, title: str, turns: Runs) -> None:
    turns = [turn | {"mode": f"prefix cache {turn['prefix_cache']}"} for turn in turns]
    cached = {"cached %": cached_percent}
    by, keys = ("turn", "prefix_cache"), ("input_tokens", "ttft_ms")
    table = summary(f"{title} (medians, times in ms)", turns, by, keys, cached)
    page.blocks += [curves(title, turns, "mode", "turn", "turn", "ttft_ms"), table]
    if len(table.rows) == 2 * _TURNS:
        (*_, off_ms, _), (turn, _, tokens, on_ms, share) = table.rows[-2:]
        page.findings.append(
            f"{title}, turn {turn}: {share}% of {tokens:,.0f} tokens were cached, and TTFT was "
            f"{cell(on_ms)} ms against {cell(off_ms)} ms uncached ({on_ms / off_ms:.2f} of it)."
        )
