"""Finds the parser of vLLM's that reads back the tool calls that the model's template writes."""

import argparse
import logging
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from unittest import mock

from tsvllm.config import Config
from tsvllm.engine.tools import samples
from tsvllm.engine.tools.reader import Reader
from tsvllm.errors import TsvllmError

_FLAGS = {"tool_call_parser", "enable_auto_tool_choice", "no_enable_auto_tool_choice"}


class NoParser(TsvllmError):
    def __init__(self, reason: str) -> None:
        advice = "For tools, pass --enable-auto-tool-choice --tool-call-parser NAME."
        super().__init__(f"no tool parser was chosen: {reason}. {advice}")


@dataclass(frozen=True)
class Choice:
    parser: str
    others: list[str]  # which read the calls too
    is_a_tie: bool  # nothing told it from the best of those

    def __str__(self) -> str:
        others = f" (and so can {', '.join(self.others)})" if self.others else ""
        return (
            f"the tool parser is '{self.parser}', which reads back the calls that the model's "
            f"template writes{others}. --tool-call-parser names another."
        )


def is_left_to_us(config: Config) -> bool:
    return not _FLAGS & config.engine.keys()


def describe_choice(args: argparse.Namespace) -> str | None:
    """What a server would choose, in words, with no engine. None for a model that does not chat."""
    from vllm import AsyncEngineArgs
    from vllm.config import VllmConfig
    from vllm.renderers.registry import renderer_from_config

    model = AsyncEngineArgs.from_cli_args(args).create_model_config()
    if model.runner_type != "generate" or model.skip_tokenizer_init:
        return None
    try:
        return str(find_parser(renderer_from_config(VllmConfig(model_config=model)), args))
    except NoParser as error:
        return str(error)


def find_parser(renderer: Any, args: argparse.Namespace) -> Choice:
    """Raises NoParser. `renderer` is vLLM's."""
    from vllm.tool_parsers import ToolParserManager
    from vllm.utils.mistral import is_mistral_tokenizer

    family = renderer.model_config.hf_config.model_type
    if family == "gpt_oss" or is_mistral_tokenizer(renderer.tokenizer):
        raise NoParser("vLLM serves this model's requests without one, and their replies stay so")
    try:
        written = samples.Samples(renderer, args)
        one_call = written.calls(samples.NAMES[:1])
    except Exception as error:
        raise NoParser(f"the chat template cannot write a tool call ({error!s:.200})") from error
    text = renderer.tokenizer.decode(one_call).strip()
    if samples.NAMES[0] not in text:
        raise NoParser("the chat template does not write tool calls")
    right: defaultdict[type, list[str]] = defaultdict(list)  # one parser can have several names
    ranks = {}
    with _unlogged():
        for name in ToolParserManager.list_registered():
            with suppress(Exception):
                reader = Reader(name, renderer, written.prompt)
                if reader.kind in right or _is_right(reader, written, one_call):
                    right[reader.kind].append(name)
                    ranks[reader.kind] = _merits(reader, written, one_call)
    if not right:
        raise NoParser(f"none of vLLM's reads what the chat template writes, {text[:120]!r}")

    def rank(kind: type) -> tuple[bool, list[bool], int]:
        """A parser with the family's name comes first. One with many names serves many models."""
        stems = (re.split("[^a-z]", name)[0] for name in right[kind])
        is_namesake = any(stem and family.startswith(stem) for stem in stems)
        return is_namesake, ranks[kind], len(right[kind])

    kinds = sorted(right, key=rank, reverse=True)
    best, *others = (min(right[kind], key=len) for kind in kinds)
    return Choice(best, others, is_a_tie=bool(others) and rank(kinds[0]) == rank(kinds[1]))


def _is_right(reader: Reader, written: samples.Samples, one_call: list[int]) -> bool:
    """It finds the call and nothing else, streamed or not, and leaves a plain answer alone."""
    call = ("", [(samples.NAMES[0], samples.ARGUMENTS)])
    return all(
        read(one_call) == call and read(written.answer) == (samples.ANSWER, [])
        for read in (reader.whole, reader.streamed)
    )


def _merits(reader: Reader, written: samples.Samples, one_call: list[int]) -> list[bool]:
    """What tells apart the parsers that are right, weightiest first."""
    both = ("", [(name, samples.ARGUMENTS) for name in samples.NAMES])
    after_text = (samples.ANSWER, both[1][:1])
    trials: list[Callable[[], bool]] = [
        lambda: reader.grammar_allows(one_call) is not False,
        lambda: reader.whole(written.calls(samples.NAMES)) == both,
        lambda: reader.streamed(written.calls(samples.NAMES)) == both,
        lambda: reader.whole(written.answer + one_call) == after_text,
        lambda: reader.grammar_allows(one_call) is True,
    ]
    merits = [False] * len(trials)
    for index, trial in enumerate(trials):
        with suppress(Exception):  # some templates refuse two calls in one turn
            merits[index] = trial()
    return merits


@contextmanager
def _unlogged() -> Iterator[None]:
    """The wrong parsers log errors of what they are given. Other threads are still heard."""
    thread, handle = threading.get_ident(), logging.Logger.handle

    def handle_others(logger: logging.Logger, record: logging.LogRecord) -> None:
        if record.thread != thread:
            handle(logger, record)

    with mock.patch.object(logging.Logger, "handle", handle_others):
        yield
