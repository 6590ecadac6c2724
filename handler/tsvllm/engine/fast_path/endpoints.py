"""vLLM's chat and completion services, behind the few calls that the fast path makes of them."""

import copy
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tsvllm.engine.fast_path import deltas
from tsvllm.engine.fast_path.shapes import Fields


@dataclass(slots=True)
class Prepared:
    """One request on the fast path, from its body to its reply."""

    request: Any  # vLLM's validated request, as its parsers have adjusted it
    model_name: str
    template_kwargs: dict[str, Any]
    id: str = ""
    engine_request: Any = None
    # A reasoning parser is built early, since the engine must know whether the reasoning has ended.
    parser: Any = None
    media_tokens: dict[str, int] = field(default_factory=dict)


class Completions:
    name = "completion"
    prompt_field = "prompt"
    id_prefix, engine_id_suffix = "cmpl-", "-0"

    def __init__(self, service: Any) -> None:
        from vllm.entrypoints.openai.completion import serving

        self.service, self.request_type = service, serving.CompletionRequest
        self.fields = Fields(is_chat=False)
        self._metadata = serving.RequestResponseMetadata

    async def render(self, request: Any) -> tuple[Prepared, Any] | Any:
        """The prepared request and its prompt, or vLLM's ErrorResponse."""
        rendered = await self.service.render_completion_request(request)
        is_error = not isinstance(rendered, list)
        return rendered if is_error else (Prepared(request, "", {}), rendered[0])

    def max_tokens(self, request: Any) -> int | None:
        return request.max_tokens

    def adapter(self, request: Any) -> Any:
        return self.service._maybe_get_adapters(request)

    def note_reasoning(self, prepared: Prepared) -> None:
        pass

    def new_deltas(self, prepared: Prepared, rules: deltas.CallRules) -> deltas.Deltas:
        return deltas.CompletionText()

    def events(self, prepared: Prepared, results: AsyncIterator[Any]) -> AsyncGenerator[str, None]:
        """The stream as vLLM writes it."""
        return self.service.completion_stream_generator(
            prepared.request,
            [{"type": "token", "prompt_token_ids": []}],
            ((0, result) async for result in results),
            *(prepared.id, int(time.time()), prepared.model_name),
            num_prompts=1,
            tokenizer=self.service.renderer.tokenizer,
            request_metadata=self._metadata(request_id=prepared.id),
        )

    async def whole(self, prepared: Prepared, result: Any) -> Any:
        created = int(prepared.engine_request.arrival_time)
        return self.service.request_output_to_completion_response(
            *([result], prepared.request, prepared.id, created, prepared.model_name),
            *(self.service.renderer.tokenizer, self._metadata(request_id=prepared.id)),
        )


class Chat:
    name = "chat"
    prompt_field = "messages"
    id_prefix, engine_id_suffix = "chatcmpl-", ""

    def __init__(self, service: Any) -> None:
        from vllm.entrypoints.openai.chat_completion import serving
        from vllm.parser.abstract_parser import DelegatingParser

        self.service, self.request_type = service, serving.ChatCompletionRequest
        self.fields = Fields(is_chat=True)
        self._metadata = serving.RequestResponseMetadata
        self._count_media = serving._get_mm_token_counts
        self.parser_type = service.parser_cls
        self._has_reasoning = getattr(self.parser_type, "reasoning_parser_cls", None) is not None
        tool_parser: Any = getattr(self.parser_type, "tool_parser_cls", None)
        # Some models have a parser class of their own, which may do anything with any text.
        self._is_delegating = getattr(self.parser_type, "__bases__", ()) == (DelegatingParser,)
        self._only_finds_tools = self._is_delegating and not (
            self._has_reasoning or tool_parser.engine_based_streaming
        )

    async def render(self, request: Any) -> tuple[Prepared, Any] | Any:
        """The prepared request and its prompt, or vLLM's ErrorResponse."""
        prepared = Prepared(request, "", self.service._effective_chat_template_kwargs(request))
        rendered = await self.service.render_chat_request(request)
        if not isinstance(rendered, tuple):
            return rendered
        _, [prompt] = rendered
        prepared.media_tokens = self._count_media(prompt)
        return prepared, prompt

    def max_tokens(self, request: Any) -> int | None:
        limit = request.max_completion_tokens
        return vars(request)["max_tokens"] if limit is None else limit  # the attribute warns

    def adapter(self, request: Any) -> Any:
        return self.service._maybe_get_adapters(request, supports_default_mm_loras=True)

    def note_reasoning(self, prepared: Prepared) -> None:
        """Tells the engine whether a grammar has to wait for the end of the reasoning."""
        request, for_engine = prepared.request, prepared.engine_request
        if self._has_reasoning:
            prepared.parser = self._new_parser(prepared)
            for_engine.reasoning_parser_kwargs = {"chat_template_kwargs": prepared.template_kwargs}
        parser, ids = prepared.parser, for_engine.prompt_token_ids or []
        if hasattr(self.request_type, "resolve_reasoning_ended"):
            for_engine.reasoning_ended = request.resolve_reasoning_ended(parser, ids)
        elif not request.include_reasoning or request._grammar_from_parser:  # as vLLM 0.30 decides
            for_engine.reasoning_ended = True
        else:
            for_engine.reasoning_ended = parser and parser.is_reasoning_end(ids)

    def new_deltas(self, prepared: Prepared, rules: deltas.CallRules) -> deltas.Deltas:
        if self.parser_type is None:
            return deltas.Deltas()
        request = prepared.request
        if self._only_finds_tools and request.include_reasoning and request.tool_choice == "none":
            return deltas.ToollessDeltas()
        parser = prepared.parser or self._new_parser(prepared)
        parsing = (parser, request, prepared.engine_request.prompt_token_ids, rules)
        # A stop string holds text back, so that a delimiter's token can come before its text.
        if (
            self._is_delegating
            and not request.stop
            and (delimiters := deltas.delimiters_of(parser))
        ):
            return deltas.SkippingDeltas(delimiters, self._count_parser_runs, *parsing)
        return deltas.ParsedDeltas(*parsing)

    @cached_property
    def _count_parser_runs(self) -> Callable[[int], None]:
        from vllm.parser import metrics

        if (counter := metrics._tool_call_parser_invocations) is None:
            return lambda runs: None
        labels = {
            "mode": "streaming",
            "outcome": "no_tool_call",
            "request_type": "chat_completions",
        }
        return counter.labels(model_name=metrics._model_name, **labels).inc

    def _new_parser(self, prepared: Prepared) -> Any:
        return self.parser_type(
            self.service.renderer.tokenizer,
            prepared.request.tools,
            chat_template_kwargs=prepared.template_kwargs,
            model_config=self.service.model_config,
        )

    def events(
        self, prepared: Prepared, results: AsyncIterator[Any], parser_type: Any = None
    ) -> AsyncGenerator[str, None]:
        """The stream as vLLM writes it with this parser in place of the model's, or with none."""
        service = copy.copy(self.service)
        service.parser_cls = parser_type
        return service.chat_completion_stream_generator(
            *self._arguments(prepared, results), mm_token_counts=prepared.media_tokens
        )

    async def whole(self, prepared: Prepared, result: Any) -> Any:
        return await self.service.chat_completion_full_generator(
            *self._arguments(prepared, replay(result)),
            parser=prepared.parser or (self.parser_type and self._new_parser(prepared)),
            mm_token_counts=prepared.media_tokens,
        )

    def _arguments(self, prepared: Prepared, results: AsyncIterator[Any]) -> tuple[Any, ...]:
        """The first arguments of vLLM's streaming and non-streaming chat generators.

        Neither needs the conversation, so it is left empty.
        """
        tokenizer, metadata = (
            self.service.renderer.tokenizer,
            self._metadata(request_id=prepared.id),
        )
        return prepared.request, results, prepared.id, prepared.model_name, [], tokenizer, metadata


Endpoint = Chat | Completions


async def replay(*results: Any) -> AsyncIterator[Any]:
    """Results or an error that we already hold, in the form that vLLM's services take them in."""
    for result in results:
        if isinstance(result, Exception):
            raise result
        yield result
