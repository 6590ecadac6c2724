"""Finds the reasoning parser: the one that tells thoughts from an answer, and loses no answer.

Many parsers take all that comes before their closing tag for thoughts. So each is tried on what
the model says with thinking on, with it off, and with neither asked for.
"""

import argparse
import logging
from contextlib import suppress
from typing import Any, NamedTuple

from tsvllm.config import Config
from tsvllm.engine.options import vllm_args
from tsvllm.engine.parsers.reader import Reader, Reading
from tsvllm.engine.parsers.samples import ANSWER, QUESTION, THOUGHT, Template, said, text_renderer
from tsvllm.engine.parsers.search import Choice, NoParser, best_parser, registered, unlogged
from tsvllm.engine.parsers.tools import is_harmony

log = logging.getLogger("tsvllm")

# The variables by which templates turn thinking on and off. vLLM's parsers read them too.
SWITCHES = ("enable_thinking", "thinking")


class ThinkTags(NamedTuple):
    """The texts between which a model thinks, such as <think> and </think>."""

    start: str
    end: str


def is_left_to_us(config: Config, args: argparse.Namespace) -> bool:
    named = args.reasoning_parser or args.structured_outputs_config.reasoning_parser
    return not (named or config.engine.get("reasoning_parser"))  # only the config keeps a "none"


def add_parser(args: argparse.Namespace) -> bool:
    """Puts the parser into the options, before an engine is built from them. False for none.

    The engine needs it too, to begin structured output only after the thoughts.
    """
    try:
        renderer = text_renderer(args)
        if renderer is None or is_harmony(renderer):
            return False
        choice, defaults = find_parser(renderer, args)
    except NoParser as error:
        log.info("%s", error)
        return False
    except Exception as error:
        log.warning("%s", NoParser("reasoning", f"the search met {error!r:.300}"))
        return False
    log.info("%s", choice)
    args.reasoning_parser, args.default_chat_template_kwargs = choice.parser, defaults or None
    return True


def model_reasons(config: Config) -> bool:
    """Whether a server gives this model's thoughts apart from its answer. It needs no engine."""
    args = vllm_args.parse(config)
    if not is_left_to_us(config, args):
        return bool(args.reasoning_parser or args.structured_outputs_config.reasoning_parser)
    with suppress(NoParser):
        return bool((renderer := text_renderer(args)) and find_parser(renderer, args))
    return False


def constrain_raw_prompts_at_once(llm: Any) -> None:
    """With a reasoning parser, the engine applies a grammar only after the closing tag.

    A completion's prompt leads to no such tag, so a parser that nobody asked for would turn its
    structured output off. Only the routes that parse reasoning set these fields, so any other
    request is marked as past its reasoning.
    """
    assign_id = llm.input_processor.assign_request_id

    def mark_and_assign_id(request: Any) -> None:
        if request.reasoning_ended is None and request.reasoning_parser_kwargs is None:
            request.reasoning_ended = True
        assign_id(request)

    llm.input_processor.assign_request_id = mark_and_assign_id


def find_parser(renderer: Any, args: argparse.Namespace) -> tuple[Choice, dict[str, Any]]:
    """The parser, and the default variables of the template that it needs. Raises NoParser."""
    from vllm.parser import ParserManager
    from vllm.utils.mistral import is_mistral_tokenizer

    template = Template(renderer, args)
    if is_harmony(renderer):  # vLLM sets this one by itself
        return Choice("reasoning", "openai_gptoss", [], is_a_tie=False), template.defaults
    if is_mistral_tokenizer(renderer.tokenizer):
        raise NoParser("reasoning", "Mistral's tokenizer does not show whether the model thinks")
    try:
        modes = _modes(template)
        may_think = modes[0].is_on is not None or not _answers_at_once(template, modes[0].prompt)
    except Exception as error:
        raise NoParser("reasoning", f"the chat template fails ({error!s:.200})") from error
    if not (may_think and (tags := _tags(template, modes))):
        raise NoParser("reasoning", "the chat template shows no sign of thinking")

    def trial(name: str) -> list[bool] | None:
        ParserManager.get_parser(args.tool_call_parser, name, True)  # it raises if they do not mix
        parser = ParserManager.get_parser(None, name)
        usual, on, off = (
            _is_right(Reader(parser, template, mode.variables), template, mode, tags)
            for mode in modes
        )
        # An agent sends earlier thoughts back. A parser that does not know this model's turns takes
        # their closing tag for the end of the new thoughts, and gives those as the answer.
        later = Reader(parser, template, modes[1].variables, tags.start + THOUGHT + tags.end)
        merits = [off, _is_right(later, template, modes[1], tags)]
        # To a model that cannot stop thinking, a parser that obeys "off" only gives the raw text.
        return merits if usual and on and (off or modes[0].is_on is None) else None

    if choice := best_parser("reasoning", renderer.model_config.hf_config.model_type, trial):
        return choice, template.defaults
    problem = f"none of vLLM's reads {tags.start}...{tags.end} and is sure to keep the answer"
    raise NoParser("reasoning", problem)


class Mode(NamedTuple):
    """One way to ask the model a question."""

    variables: dict[str, bool]
    prompt: str
    is_on: bool | None  # whether the switch is on, or None if the template has no switch


def _modes(template: Template) -> list[Mode]:
    """Returns the default mode, then thinking on, then thinking off.

    It may add a variable to the template's defaults.
    """
    usual = template.render([QUESTION])
    for switch in SWITCHES:
        on, off = (
            Mode({switch: state}, template.render([QUESTION], **{switch: state}), state)
            for state in (True, False)
        )
        if on.prompt != off.prompt:
            if usual == off.prompt:  # a parser would assume "on", so this has to be spelled out
                template.defaults = off.variables | template.defaults
            return [Mode({}, usual, usual != off.prompt), on, off]
    # A request's `reasoning_effort` sets this switch for the parser, whatever the template does.
    return [Mode(each, usual, None) for each in ({}, {SWITCHES[0]: True}, {SWITCHES[0]: False})]


def _answers_at_once(template: Template, prompt: str) -> bool:
    """True for most models that do not think, so that their starts can skip the search."""
    answered = template.render([QUESTION, said(ANSWER)])
    return answered.partition(ANSWER)[0].strip() == prompt.strip()


def _tags(template: Template, modes: list[Mode]) -> ThinkTags | None:
    """The tags of one of vLLM's parsers that the template writes, or cuts out of old turns."""
    known = set()
    for _, parser_type in registered("reasoning"):
        with unlogged(), suppress(Exception):  # the tokenizer lacks its tokens
            parser = parser_type(template.renderer.tokenizer)
            if parser.reasoning_start_str and parser.reasoning_end_str:
                known.add(ThinkTags(parser.reasoning_start_str, parser.reasoning_end_str))
    for tags in sorted(known):
        if any(mode.prompt.rstrip().endswith(tags) for mode in modes):
            return tags
        with suppress(Exception):
            turn = said(tags.start + THOUGHT + tags.end + ANSWER)
            later = template.render([QUESTION, turn, QUESTION])
            if ANSWER in later and THOUGHT not in later:
                return tags
    return None


def _is_right(reader: Reader, template: Template, mode: Mode, tags: ThinkTags) -> bool:
    """Whether the parser correctly reads every kind of reply that this prompt allows.

    If the prompt leaves it open whether the model thinks, that is a reply with reasoning and one
    without.
    """
    prompt = mode.prompt.rstrip()
    has_begun, has_ended = prompt.endswith(tags.start), prompt.endswith(tags.end)
    may_think = has_begun or not (has_ended or mode.is_on is False)
    may_answer_at_once = has_ended or not (has_begun or mode.is_on)
    thinking = template.encode(("" if has_begun else tags.start) + THOUGHT + tags.end + ANSWER)
    if may_think and not reader.reads(thinking, Reading(THOUGHT, ANSWER)):
        return False
    return not may_answer_at_once or (
        reader.reads(template.encode(ANSWER), Reading(content=ANSWER))
        and not reader.waits_for_reasoning()
    )
