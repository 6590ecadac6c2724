"""Turns a chat's new text into the `delta` of an event, with or without vLLM's parsers."""

from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec.json import encode

_CONTENT, _REASONING = b'{"content":%b}', b'{"reasoning":%b}'


class ParserError(Exception):
    """A parser has raised. vLLM's own stream would report the cause to the client, so we do too."""


class CallRules(NamedTuple):
    """What vLLM does with a parser's tool calls. That depends on its release and on the request."""

    are_sent: bool = False
    rename_a_stop: bool = False  # after a call, the finish reason "stop" becomes "tool_calls"
    rename_any_end: bool = False  # and so does any other finish reason


class Deltas:
    """For a chat with no parser. The subclasses serve the other cases."""

    def next(self, text: str, ids: list[int], finished: bool) -> bytes | None:
        """The delta as JSON, or None if there is nothing to send."""
        return _CONTENT % encode(text)

    def finish_reason(self, reason: str) -> str:
        return reason

    def reasoning_tokens(self, ids: list[int]) -> int:
        return 0

    def close(self) -> None:
        pass


class CompletionText(Deltas):
    def next(self, text: str, ids: list[int], finished: bool) -> bytes | None:
        return encode(text)


class ToollessDeltas(Deltas):
    """With no tool to call, vLLM does not run a tool parser, and only leaves out empty text."""

    def next(self, text: str, ids: list[int], finished: bool) -> bytes | None:
        return _CONTENT % encode(text) if text else None


class ParsedDeltas(Deltas):
    def __init__(self, parser: Any, request: Any, prompt_ids: list[int], rules: CallRules) -> None:
        self._parser, self._request, self._prompt_ids = parser, request, prompt_ids
        self._rules = rules
        self._made_calls = False

    def next(self, text: str, ids: list[int], finished: bool) -> bytes | None:
        try:
            delta = self._parser.parse_delta(
                delta_text=text,
                delta_token_ids=ids,
                request=self._request,
                prompt_token_ids=self._prompt_ids,
                finished=finished,
            )
        except Exception as error:
            raise ParserError from error
        if delta is None:
            return None
        if delta.tool_calls:
            return self._with_tool_calls(delta)
        fields, given = vars(delta), delta.model_fields_set
        return encode({k: fields[k] for k in ("role", "content", "reasoning") if k in given})

    def _with_tool_calls(self, delta: Any) -> bytes | None:
        if not self._rules.are_sent:
            delta.tool_calls = []
            if not (delta.content or delta.reasoning):
                return None
        else:
            self._made_calls = True
        if self._request.parallel_tool_calls is False:
            delta.tool_calls = [call for call in delta.tool_calls if call.index == 0]
        return delta.model_dump_json(exclude_unset=True).encode()

    def finish_reason(self, reason: str) -> str:
        renames = self._rules.rename_a_stop if reason == "stop" else self._rules.rename_any_end
        return "tool_calls" if self._made_calls and renames else reason

    def reasoning_tokens(self, ids: list[int]) -> int:
        has_reasoning = self._parser.reasoning_parser_cls is not None
        return self._parser.count_reasoning_tokens(tuple(ids)) if has_reasoning else 0


class Delimiters(NamedTuple):
    """The delimiters, such as <think> or <tool_call>, at which a parser's state may change."""

    first_characters: set[str]
    token_ids: set[int]


def delimiters_of(parser: Any) -> Delimiters | None:
    """Returns None unless the reasoning and tool parsers both change state only at delimiters."""
    delimiters = Delimiters(set(), set())
    for part in filter(None, (parser.reasoning_parser, parser.tool_parser)):
        if is_vllms(type(part), "Hermes2ProToolParser"):
            delimiters.first_characters.add("<")
            continue
        try:
            machine = part._parser_engine._engine
            delimiters.first_characters.update(machine._lexer._literal_first_chars)
            delimiters.token_ids.update(machine._resolved_token_ids)
        except AttributeError:
            return None
        # A subclass of the state machine, or a plugin's parser, may hold back other text too.
        is_stock = type(part._parser_engine).__module__.startswith("vllm.")
        if not (is_stock and is_vllms(type(machine), "StreamingParserEngine")):
            return None
    return delimiters


class SkippingDeltas(ParsedDeltas):
    """Runs the parser only near its delimiters, since it is the largest cost of streaming a token.

    Once the parser has passed a piece of text on unchanged, as reasoning or as content, it will
    keep doing so until a delimiter may begin. The pieces up to then are sent without calling it,
    and it reads them later in one call.
    """

    def __init__(
        self, delimiters: Delimiters, count_runs: Callable[[int], None], *parsing: Any
    ) -> None:
        super().__init__(*parsing)
        self._delimiters, self._count_runs = delimiters, count_runs
        self._template = b""  # for each delta while the parser is skipped, or else empty
        self._texts: list[str] = []
        self._ids: list[int] = []

    def next(self, text: str, ids: list[int], finished: bool) -> bytes | None:
        characters, tokens = self._delimiters
        is_plain = text and not finished and characters.isdisjoint(text) and tokens.isdisjoint(ids)
        # Some parsers hold white space back, in case the thoughts end with it.
        if is_plain and self._template and (self._template is _CONTENT or not text[-1].isspace()):
            self._texts.append(text)
            self._ids += ids
            return self._template % encode(text)
        if self._texts:
            super().next("".join(self._texts), self._ids, False)  # all of it has been sent
            self._texts.pop()  # vLLM has counted that run
            self._ids = []
            self.close()
        delta, self._template = super().next(text, ids, finished), b""
        if is_plain and not text[-1].isspace():
            templates = (each for each in (_CONTENT, _REASONING) if delta == each % encode(text))
            self._template = next(templates, b"")
        return delta

    def close(self) -> None:
        """vLLM's metrics count each delta that the tool parser would have read."""
        parser = self._parser
        is_wanted = parser._engine_based or self._request.tool_choice != "none"
        if self._texts and is_wanted and parser._in_tool_call_phase(parser._stream_state):
            self._count_runs(len(self._texts))
        self._texts.clear()


def is_vllms(kind: Any, name: str) -> bool:
    """False for a plugin's subclass, which may do more than we know."""
    return kind.__name__ == name and kind.__module__.startswith("vllm.")
