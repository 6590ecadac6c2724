"""Turns a body into the engine's request.

vLLM does that for the first request with a given set of options, and the result is kept as
`CachedOptions`. A later request with the same options has only its prompt rendered and tokenized.
"""

import copy
import logging
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import msgspec
from cachetools import LRUCache
from prometheus_client import Counter

from tsvllm.engine.cache_scopes import scoped
from tsvllm.engine.fast_path.chat_template import ChatTemplate, Messages
from tsvllm.engine.fast_path.endpoints import Chat, Endpoint, Prepared
from tsvllm.engine.fast_path.renderer import CHAT_PARAMS, PromptTokenizer

MAX_BYTES = 32 * 1024**2
# In memory, an entry takes this many bytes, plus this many times the packed size of its options.
_ENTRY_BYTES, _GROWTH = 12_000, 20
# A request can reuse an entry with other values of these fields, as long as both are in these
# ranges, where vLLM's validation treats all values alike.
_NUMBERS = {
    "max_tokens": range(1, 2**31),
    "max_completion_tokens": range(1, 2**31),
    "seed": range(2**63),
    "priority": range(-(2**31), 2**31),
}
_LABELS = ("user", "request_id")
_REUSED = Counter(
    "tsvllm_fast_path_reused_requests",
    "Requests that reused the validated options of an earlier one.",
    ["model_name"],
)
log = logging.getLogger("tsvllm")


@dataclass(slots=True)
class CachedOptions:
    prepared: Prepared  # the first request, without its prompt
    size: int  # in bytes
    chat_params: Any
    is_usable: bool = True  # false if only vLLM may render these options
    template: ChatTemplate | None = None
    length_limits: Any = None  # vLLM's TokenizeParams, from the latest request


class Preparer:
    def __init__(
        self, endpoint: Endpoint, engine: Any, tokenizer: PromptTokenizer | None, model_name: str
    ) -> None:
        from vllm.entrypoints.serve.utils.api_utils import get_max_tokens

        self._endpoint, self._service, self._engine = endpoint, endpoint.service, engine
        self._get_max_tokens = get_max_tokens
        self._tokenizer = tokenizer if _depends_only_on_options(endpoint, engine) else None
        self._cache: LRUCache[bytes | None, CachedOptions] = LRUCache(
            MAX_BYTES, lambda cached: cached.size
        )
        self._messages = Messages(engine.model_config)
        self._reused = _REUSED.labels(model_name)
        self._vocabulary = engine.model_config.get_vocab_size()
        self._ids_fit = engine.renderer.tokenizer.max_token_id < self._vocabulary
        self._time_rendering = None
        with suppress(ImportError):  # older releases have no such metric
            from vllm.renderers.metrics import observe_request_render_duration

            self._time_rendering = observe_request_render_duration

    async def prepare(self, payload: dict[str, Any]) -> Prepared | Any | None:
        """The prepared request, or vLLM's ErrorResponse, or None for a body that is not valid."""
        key = self._key(payload) if self._tokenizer else None
        cached = self._cache.get(key)
        if cached and cached.is_usable and (prepared := await self._reuse(cached, payload)):
            self._service._preflight()
            self._reused.inc()
            return prepared
        try:
            request = self._endpoint.request_type.model_validate(dict(payload))
        except Exception:
            return None
        prepared = await self._ask_vllm(request)
        if key and (cached is None or self._is_stale(cached)) and isinstance(prepared, Prepared):
            self._cache[key] = self._keep(prepared, _ENTRY_BYTES + _GROWTH * len(key))
        return prepared

    def _key(self, payload: dict[str, Any]) -> bytes | None:
        options = self._endpoint.fields.read_by_vllm(payload)
        del options[self._endpoint.prompt_field]
        for name, alike in _NUMBERS.items():
            if type(value := options.get(name)) is int and value in alike:
                options[name] = 1
        for name in _LABELS:
            if type(value := options.get(name)) is str and value.isascii():
                del options[name]
        try:
            key = msgspec.msgpack.encode((scoped(None), options))
        except (ValueError, TypeError, OverflowError):
            return None
        # Options so large that they would evict most others are not kept.
        return key if _GROWTH * len(key) < MAX_BYTES // 4 else None

    async def _ask_vllm(self, request: Any) -> Prepared | Any | None:
        rendered = await self._endpoint.render(request)
        if not isinstance(rendered, tuple):
            return rendered
        prepared, prompt = rendered
        adapter = self._endpoint.adapter(request)
        prepared.model_name = self._service.models.model_name(adapter)
        limit = self._max_tokens(request, self._service._extract_prompt_len(prompt))
        params = request.to_sampling_params(limit, self._service.default_sampling_params)
        tasks = await self._engine.get_supported_tasks()
        try:
            prepared.engine_request = self._engine.input_processor.process_inputs(
                "", prompt, params, supported_tasks=tasks, lora_request=adapter
            )
        except Exception:
            return None  # vLLM reports this in its own way, which in a stream is an event
        return prepared

    def _max_tokens(self, request: Any, prompt_length: int) -> int:
        return self._get_max_tokens(
            self._engine.model_config.max_model_len,
            self._endpoint.max_tokens(request),
            prompt_length,
            self._service.default_sampling_params,
            self._service.override_max_tokens,
        )

    def _keep(self, prepared: Prepared, size: int) -> CachedOptions:
        request = prepared.request.model_copy(update={self._endpoint.prompt_field: None})
        request.model_extra.clear()  # what vLLM ignores is not in the key, and may be large
        bare = msgspec.structs.replace(
            prepared.engine_request, prompt_token_ids=None, prompt_embeds=None, mm_features=None
        )
        kept = replace(prepared, request=request, engine_request=bare, media_tokens={})
        if not isinstance(self._endpoint, Chat):
            return CachedOptions(kept, size, None)
        # A number or a list can make a template loop for long. vLLM renders on a thread, with a
        # time limit, and we render on the event loop.
        arguments = (request.chat_template_kwargs or {}).values()
        return CachedOptions(
            kept, size, CHAT_PARAMS.get(), all(type(one) in (bool, str) for one in arguments)
        )

    def _is_stale(self, cached: CachedOptions) -> bool:
        """True if its adapter has been unloaded or replaced."""
        adapter = self._service.models.lora_requests.get(cached.prepared.request.model)
        return adapter is not cached.prepared.engine_request.lora_request

    async def _reuse(self, cached: CachedOptions, payload: dict[str, Any]) -> Prepared | None:
        """None for a prompt that is unusual or wrong, which vLLM must then render or refuse."""
        if self._is_stale(cached):
            return None
        arrived, began = time.time(), time.perf_counter()
        first, field = cached.prepared, self._endpoint.prompt_field
        own = {name: payload[name] for name in _NUMBERS if type(payload.get(name)) is int}
        request = first.request.model_copy(update=own | {field: payload[field]})
        try:
            ids = await self._token_ids(cached, request, payload[field])
        except Exception:
            log.debug("A prompt is left to vLLM's renderer", exc_info=True)
            return None
        rendering_s = time.perf_counter() - began
        if not 0 < len(ids) < self._engine.model_config.max_model_len:
            return None
        params, limit = first.engine_request.sampling_params, self._max_tokens(request, len(ids))
        if limit < params.min_tokens:
            return None
        seed = own["seed"] if own.get("seed", -1) >= 0 else params.seed
        if (limit, seed) != (params.max_tokens, params.seed):
            params = copy.copy(params)
            params.max_tokens, params.seed = limit, seed
        prepared = Prepared(request, first.model_name, first.template_kwargs)
        prepared.engine_request = msgspec.structs.replace(
            first.engine_request, prompt_token_ids=ids, sampling_params=params, arrival_time=arrived
        )
        if self._time_rendering:
            served_name = self._engine.model_config.served_model_name
            self._time_rendering(served_name, self._endpoint.name, rendering_s)
        return prepared

    async def _token_ids(self, cached: CachedOptions, request: Any, prompt: Any) -> list[int]:
        assert self._tokenizer is not None
        params, salt = cached.length_limits, scoped(request.cache_salt)
        if params is None or (params.max_output_tokens or 0) != (
            self._endpoint.max_tokens(request) or 0
        ):
            params = cached.length_limits = request.build_tok_params(self._engine.model_config)
        if cached.chat_params:
            prompt = self._render(cached, prompt, salt)
        if type(prompt) is str and prompt:
            ids = await self._tokenizer.tokenize(prompt, params, salt)
            if self._ids_fit:
                return ids
        elif type(prompt) is list and set(map(type, prompt)) == {int} and min(prompt) >= 0:
            ids = prompt
            params.apply_post_tokenization(None, {"prompt_token_ids": ids})
        else:
            raise ValueError("neither text nor token ids")
        if max(ids) >= self._vocabulary:
            raise ValueError("a token that the model may not have")
        return ids

    def _render(self, cached: CachedOptions, messages: Any, salt: str | None) -> str:
        if cached.template:
            return cached.template.render(messages, salt)
        renderer = self._engine.renderer
        cached.is_usable = False
        template = ChatTemplate(renderer, cached.chat_params, self._messages)
        cached.is_usable = True
        text = template.render(messages, salt)
        # Transformers is released separately from vLLM, so the first text is compared with vLLM's
        # own.
        validated = self._endpoint.request_type.model_validate(
            copy.deepcopy({"messages": messages})
        )
        if renderer.render_messages(validated.messages, cached.chat_params)[1] != {"prompt": text}:
            cached.is_usable = False
            raise ValueError("vLLM renders this template differently")
        cached.template = template
        return text


def _depends_only_on_options(endpoint: Endpoint, engine: Any) -> bool:
    """False if something here may derive a request's sampling from its prompt, or by chance."""
    from vllm.platforms import Platform, current_platform

    parser = getattr(endpoint, "parser_type", None)
    parts = (getattr(parser, name, None) for name in ("tool_parser_cls", "reasoning_parser_cls"))
    return (
        all(part.__module__.startswith("vllm.") for part in parts if part)
        # Such a parser, as Beam's, makes a request's grammar from the end of its prompt.
        and not getattr(parser, "always_adjust_request", False)
        and getattr(current_platform.validate_request, "__func__", None)
        is Platform.validate_request.__func__
        and getattr(engine.vllm_config, "watermark_config", None) is None
        and not (isinstance(endpoint, Chat) and endpoint.service.online_renderer.use_harmony)
    )
