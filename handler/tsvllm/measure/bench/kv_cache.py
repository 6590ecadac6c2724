"""Measures what the KV cache buys within a request, and the prefix cache between requests."""

import random
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tsvllm.config import Config
from tsvllm.errors import ConfigError, TsvllmError
from tsvllm.measure import progress
from tsvllm.measure.bench.rounds import running_server
from tsvllm.measure.load.stats import Figures
from tsvllm.measure.load.workload import Load, Prompt, Words, Workload
from tsvllm.measure.report.results import Results
from tsvllm.measure.servers import pipe
from tsvllm.measure.servers.child import ChildFailed
from tsvllm.measure.servers.launch import OURS, Launcher, stop
from tsvllm.measure.servers.targets import Server

TURNS = 8
_SHORT = 32  # tokens in a question, and in a reply where only TTFT counts


@dataclass(frozen=True)
class Lengths:
    """`longest` is the longest prompt, the document, and about the whole conversation."""

    longest: int
    reply: int

    def fitted(self, max_model_len: int | None) -> "Lengths":
        room = (max_model_len or 2**31) - max(self.reply, 2 * _SHORT)
        if min(room, self.longest) < 16 * TURNS:
            raise ConfigError(
                f"--kv-cache needs prompts of {16 * TURNS} tokens or more, with room for a reply"
            )
        return Lengths(min(room, self.longest), self.reply)

    @property
    def prompts(self) -> list[int]:
        return [self.longest // share for share in (16, 4, 2, 1)]


def _conversation(words: Words, tokens: int, rng: random.Random) -> Iterator[str]:
    """The replies in it are scripted, so that both modes are asked the very same."""
    text = ""
    for _ in range(TURNS):
        text += words.text(tokens // TURNS, rng)
        yield text


def _questions(words: Words, tokens: int, rng: random.Random) -> Iterator[str]:
    document = words.text(tokens, rng)
    for _ in range(TURNS):
        yield document + words.text(_SHORT - words.special_tokens, rng)


class KvCache:
    def __init__(
        self,
        lengths: Lengths,
        rounds: int,
        workload: Workload,
        results: Results,
        save: Callable[[], None],
    ) -> None:
        self._lengths = lengths
        self._rounds = rounds
        self._workload = workload
        self._results = results
        self._save = save
        results.update(growth=[], turns=[], errors=[])

    def run(self, config: Config | None, url: str | None, launcher: Launcher) -> bool:
        """Whether all of it could be measured."""
        if url:
            self._measure_server(running_server(url, launcher))
        elif config:
            caching = config.with_engine(enable_prefix_caching=True)
            with launcher.running([OURS], caching) as (started, failures):
                if failures:
                    raise TsvllmError(f"the server did not start: {failures[OURS]}")
                assert isinstance(started[0], Server)
                self._measure_server(started[0])
        if config:  # only now, when the device's memory is free again
            self._measure_transformers(config, launcher)
        self._results["complete"] = True
        launcher.keep_logs |= bool(self._results["errors"])
        return not self._results["errors"]

    def _ask(self, server: Server, text: str, reply: int, salt: str) -> Figures:
        """One request. Only requests with the same salt share what is cached."""
        load = Load(1, None, reply, 1)
        fields = {"cache_salt": salt, "ignore_eos": True, "temperature": 0}
        figures = server.apply(load, [self._workload.body(Prompt(text), load, **fields)])
        if figures["failed"]:
            raise TsvllmError(f"a request failed: {next(iter(figures['errors']))}")
        return figures

    def _measure_server(self, server: Server) -> None:
        self._results["model"] = server.model
        self._lengths = self._lengths.fitted(server.max_model_len)
        words = self._workload.fitted_to(server.count_tokens).words
        rng = random.Random(self._workload.seed)
        progress.say("Measuring prefill and decode")
        for tokens in self._lengths.prompts:
            for number in range(self._rounds + 1):  # the first is a warm-up
                text = words.text(tokens - words.special_tokens, rng)
                figures = self._ask(server, text, self._lengths.reply, secrets.token_hex(8))
                if number:
                    self._add_growth(OURS, tokens, figures["ttft_p50_ms"], figures["tpot_p50_ms"])
        for scene, script in (("conversation", _conversation), ("document", _questions)):
            progress.say(f"Measuring the {scene}")
            for _ in range(self._rounds):
                shared = secrets.token_hex(8)
                for turn, text in enumerate(script(words, self._lengths.longest, rng), 1):
                    for mode, salt in (("off", secrets.token_hex(8)), ("on", shared)):
                        figures = self._ask(server, text, 2, salt)
                        kept = {key: figures[key] for key in ("input_tokens", "cached_tokens")}
                        kept |= {"scene": scene, "turn": turn, "prefix_cache": mode}
                        self._results["turns"].append(kept | {"ttft_ms": figures["ttft_p50_ms"]})
                self._save()

    def _add_growth(self, who: str, tokens: int, prefill_ms: float, tpot_ms: float | None) -> None:
        entry = {"who": who, "prompt_tokens": tokens, "prefill_ms": prefill_ms}
        self._results["growth"].append(
            entry | {"decode_tokens_per_s": 1000 / tpot_ms if tpot_ms else None}
        )
        self._save()

    def _measure_transformers(self, config: Config, launcher: Launcher) -> None:
        progress.say("Measuring Transformers")
        child = launcher.child("transformers", config, "tsvllm.measure.servers.transformers_alone")
        try:
            pipe.receive(child, "Loading the model in Transformers")
            for use_cache in (True, False):
                who = f"Transformers, use_cache {'on' if use_cache else 'off'}"
                for tokens in self._lengths.prompts:
                    order = {"use_cache": use_cache, "prompt": tokens, "reply": self._lengths.reply}
                    for number in range(self._rounds + 1):
                        pipe.send(child.process.stdin, order)
                        times = pipe.receive(child, f"{who}: {tokens} tokens")
                        if number:
                            self._add_growth(who, tokens, **times)
        except (ChildFailed, BrokenPipeError) as error:
            self._results["errors"].append(f"Transformers failed: {error}")
        finally:
            stop([child])
