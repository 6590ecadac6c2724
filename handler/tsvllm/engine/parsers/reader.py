"""Gives one of vLLM's parsers a reply to read, as the chat route would."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from tsvllm.engine.parsers.samples import QUESTION, TOOLS, Template


class Reading(NamedTuple):
    """What a client would get."""

    reasoning: str = ""
    content: str = ""
    calls: tuple[tuple[str, Any], ...] = ()


class Reader:
    """Raises whatever the parser does, as when the tokenizer lacks its tokens."""

    def __init__(
        self, parser_type: Any, template: Template, variables: dict[str, Any], earlier: str = ""
    ) -> None:
        """`variables` are the request's for the template, and `earlier` goes before the prompt.

        A tool parser's request has tools.
        """
        self._type, self._renderer = parser_type, template.renderer
        self._tokenizer = template.renderer.tokenizer
        self._variables = template.defaults | variables
        self._tools = {"tools": TOOLS} if parser_type.tool_parser_cls else {}
        self._prompt = template.encode(
            earlier + template.render([QUESTION], **variables, **self._tools)
        )
        self._request = self._adjusted_request()

    def reads(self, tokens: list[int], expected: Reading) -> bool:
        return self.whole(tokens) == expected == self.streamed(tokens)

    def whole(self, tokens: list[int]) -> Reading:
        reasoning, content, calls = self._parser(self._request).parse(
            self._decode(tokens), self._request, True, model_output_token_ids=tokens
        )
        parsed = tuple((call.name, json.loads(call.arguments)) for call in calls or ())
        return Reading((reasoning or "").strip(), (content or "").strip(), parsed)

    def streamed(self, tokens: list[int]) -> Reading:
        parser, reasoning, content = self._parser(self._request), "", ""
        calls: dict[int, list[str]] = {}
        for piece, ids, is_last in self._pieces(tokens):
            delta = parser.parse_delta(piece, ids, self._request, self._prompt, finished=is_last)
            if delta is None:
                continue
            reasoning += delta.reasoning or ""
            content += delta.content or ""
            for call in filter(lambda call: call.function, delta.tool_calls):
                so_far = calls.setdefault(call.index, ["", ""])
                so_far[0] += call.function.name or ""
                so_far[1] += call.function.arguments or ""
        parsed = tuple((name, json.loads(arguments)) for name, arguments in calls.values())
        return Reading(reasoning.strip(), content.strip(), parsed)

    def waits_for_reasoning(self) -> bool:
        """Whether the engine would hold structured output back until some thoughts have ended."""
        return not self._parser(self._request).is_reasoning_end(self._prompt)

    def grammar_allows(self, tokens: list[int]) -> bool | None:
        """Whether a model that has to call a tool may say this. None if there is no such rule."""
        import xgrammar

        request = self._adjusted_request(tool_choice="required")
        if not (rule := getattr(request.structured_outputs, "structural_tag", "")):
            return None
        compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([]), max_threads=1)
        matcher = xgrammar.GrammarMatcher(compiler.compile_structural_tag(rule))
        return matcher.accept_string(self._tokenizer.decode(tokens).strip())

    def _adjusted_request(self, **fields: Any) -> Any:
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

        body = {"messages": [QUESTION], **self._tools, **fields}
        request = ChatCompletionRequest.model_validate_json(json.dumps(body))
        return self._parser(request).adjust_request(request)

    def _parser(self, request: Any) -> Any:
        parser = self._type(
            self._tokenizer,
            request.tools,
            chat_template_kwargs=dict(self._variables),
            model_config=self._renderer.model_config,
        )
        if hasattr(parser, "set_prompt_token_ids"):
            parser.set_prompt_token_ids(self._prompt)
        return parser

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=self._request.skip_special_tokens)

    def _pieces(self, tokens: list[int]) -> Iterator[tuple[str, list[int], bool]]:
        """Each token's text, and last the end of the turn, which has none."""
        sent = ""
        for count, token in enumerate(tokens, 1):
            text = self._decode(tokens[:count]).removesuffix("\N{REPLACEMENT CHARACTER}")
            yield text[len(sent) :], [token], False
            sent = text
        yield "", [self._tokenizer.eos_token_id], True
