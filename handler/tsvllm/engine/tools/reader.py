"""Gives one of vLLM's tool parsers a reply to read, as the chat route would."""

import json
from collections.abc import Iterator
from typing import Any

from tsvllm.engine.tools import samples

Calls = list[tuple[str, Any]]


class Reader:
    """Raises whatever the parser does, as when the tokenizer lacks its tokens."""

    def __init__(self, name: str, renderer: Any, prompt: list[int]) -> None:
        from vllm.parser import ParserManager

        self._type = ParserManager.get_parser(tool_parser_name=name, enable_auto_tools=True)
        self._renderer, self._tokenizer, self._prompt = renderer, renderer.tokenizer, prompt
        self.kind = self._type.tool_parser_cls
        self._request = self._adjusted_request("auto")

    def whole(self, tokens: list[int]) -> tuple[str, Calls]:
        """The text and the calls that a client would get."""
        _, text, calls = self._parser(self._request).parse(
            self._decode(tokens), self._request, True, model_output_token_ids=tokens
        )
        return (text or "").strip(), [(c.name, json.loads(c.arguments)) for c in calls or ()]

    def streamed(self, tokens: list[int]) -> tuple[str, Calls]:
        parser, text = self._parser(self._request), ""
        calls: dict[int, list[str]] = {}
        for piece, ids, is_last in self._pieces(tokens):
            delta = parser.parse_delta(piece, ids, self._request, self._prompt, finished=is_last)
            text += (delta and delta.content) or ""
            for call in filter(lambda call: call.function, delta.tool_calls if delta else ()):
                so_far = calls.setdefault(call.index, ["", ""])
                so_far[0] += call.function.name or ""
                so_far[1] += call.function.arguments or ""
        return text.strip(), [(name, json.loads(arguments)) for name, arguments in calls.values()]

    def grammar_allows(self, tokens: list[int]) -> bool | None:
        """Whether a model that has to call a tool may say this. None if there is no such rule."""
        import xgrammar

        rule = getattr(self._adjusted_request("required").structured_outputs, "structural_tag", "")
        if not rule:
            return None
        compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([]), max_threads=1)
        matcher = xgrammar.GrammarMatcher(compiler.compile_structural_tag(rule))
        return matcher.accept_string(self._tokenizer.decode(tokens).strip())

    def _adjusted_request(self, tool_choice: str) -> Any:
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

        body = {"messages": [samples.QUESTION], "tools": samples.TOOLS, "tool_choice": tool_choice}
        request = ChatCompletionRequest.model_validate_json(json.dumps(body))
        parser = self._parser(request)
        if hasattr(parser, "set_prompt_token_ids"):
            parser.set_prompt_token_ids(self._prompt)
        return parser.adjust_request(request)

    def _parser(self, request: Any) -> Any:
        return self._type(self._tokenizer, request.tools, model_config=self._renderer.model_config)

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
