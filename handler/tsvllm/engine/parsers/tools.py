"""Finds the tool parser: the one that reads back the calls that the chat template writes."""

import argparse
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tsvllm.config import Config
from tsvllm.engine.parsers.reader import Reader, Reading
from tsvllm.engine.parsers.samples import ANSWER, ARGUMENTS, NAMES, Template
from tsvllm.engine.parsers.search import Choice, NoParser, best_parser

_FLAGS = {"tool_call_parser", "enable_auto_tool_choice", "no_enable_auto_tool_choice"}
_CALLS = tuple((name, ARGUMENTS) for name in NAMES)

Trial = Callable[[str], list[bool] | None]


def is_left_to_us(config: Config) -> bool:
    return not _FLAGS & config.engine.keys()


def find_parser(renderer: Any, args: argparse.Namespace) -> Choice:
    """Raises NoParser. `renderer` is vLLM's."""
    trial = _trial_with_no_template(renderer)
    problem = "vLLM has none for this model's format"
    if trial is None:
        template = Template(renderer, args)
        try:
            one_call = template.tool_calls(NAMES[:1])
        except Exception as error:
            problem = f"the chat template cannot write a tool call ({error!s:.200})"
            raise NoParser("tool", problem) from error
        text = renderer.tokenizer.decode(one_call).strip()
        if NAMES[0] not in text:
            raise NoParser("tool", "the chat template does not write tool calls")
        trial = _trial_by_template(template, one_call, args.reasoning_parser)
        problem = f"none of vLLM's reads what the chat template writes, {text[:120]!r}"
    if choice := best_parser("tool", renderer.model_config.hf_config.model_type, trial):
        return choice
    raise NoParser("tool", problem)


def _trial_with_no_template(renderer: Any) -> Trial | None:
    """Where vLLM writes the prompts with code of its own, it knows the one parser that fits."""
    from vllm.parser.harmony import HarmonyParser
    from vllm.tool_parsers import ToolParserManager
    from vllm.utils.mistral import is_mistral_tokenizer, is_mistral_tool_parser

    def fits_harmony(name: str) -> list[bool]:
        # A subclass, since vLLM keeps the parsers that serve requests on the class itself.
        parts = {"tool_parser_cls": ToolParserManager.get_tool_parser(name)}
        type("Trial", (HarmonyParser,), parts)(renderer.tokenizer)  # it raises for a wrong one
        return []

    def fits_mistral(name: str) -> list[bool] | None:
        return [] if is_mistral_tool_parser(ToolParserManager.get_tool_parser(name)) else None

    if is_harmony(renderer):
        return fits_harmony
    return fits_mistral if is_mistral_tokenizer(renderer.tokenizer) else None


def is_harmony(renderer: Any) -> bool:
    """By this same test vLLM chooses OpenAI's Harmony format in place of a chat template."""
    return renderer.model_config.hf_config.model_type == "gpt_oss"


def _trial_by_template(template: Template, one_call: list[int], reasoning_parser: str) -> Trial:
    from vllm.parser import ParserManager

    answer = template.encode(ANSWER)

    def trial(name: str) -> list[bool] | None:
        ParserManager.get_parser(name, reasoning_parser, True)  # it raises if the two do not mix
        reader = Reader(ParserManager.get_parser(name, None, True), template, {})
        if not (
            reader.reads(one_call, Reading(calls=_CALLS[:1]))
            and reader.reads(answer, Reading(content=ANSWER))
        ):
            return None
        tests: list[Callable[[], bool]] = [
            lambda: reader.grammar_allows(one_call) is not False,
            lambda: reader.whole(template.tool_calls(NAMES)) == Reading(calls=_CALLS),
            lambda: reader.streamed(template.tool_calls(NAMES)) == Reading(calls=_CALLS),
            lambda: reader.whole(answer + one_call) == Reading("", ANSWER, _CALLS[:1]),
            lambda: reader.grammar_allows(one_call) is True,
        ]
        merits = [False] * len(tests)
        for index, test in enumerate(tests):
            with suppress(Exception):  # some templates refuse two calls in one turn
                merits[index] = test()
        return merits

    return trial
