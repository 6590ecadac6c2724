"""Turns a body into the engine's request.

vLLM does that for the first request with a given set of options. The result is kept as a `Plan`,
and a later request with the same options has only its prompt rendered and tokenized.
"""

import copy
import logging
import time
from dataclasses import dataclass, replace
from typing import Any

import msgspec
from prometheus_client import Counter

from tsvllm.engine.cache import Cache
from tsvllm.engine.fast_path.chat_template import ChatTemplate, Messages
from tsvllm.engine.fast_path.endpoints import Chat, Endpoint, Job
from tsvllm.engine.fast_path.renderer import CHAT_PARAMS, PromptTokenizer
from tsvllm.engine.releases import release

MAX_PLAN_BYTES = 32 * 1024**2
# A plan's objects take this much, and this many times the packed size of its options.
_PLAN_BYTES, _GROWTH = 12_000, 20
# These fields are left out of a plan's key, within the range where vLLM treats all values alike.
_NUMBERS = {
    "max_tokens": range(1, 2**31),
    "max_completion_tokens": range(1, 2**31),
    "seed": range(2**63),
    "priority": range(-(2**31), 2**31),
}
_LABELS = ("user", "prompt_cache_key", "request_id")
_REUSED = Counter(
    "tsvllm_fast_path_reused_requests",
    "Requests that reused the validated options of an earlier one.",
    ["model_name"],
)
log = logging.getLogger("tsvllm")


@dataclass(slots=True)
class Plan:
    job: Job
    """The first request's, without its prompt."""
    chat_params: Any
    is_usable: bool = True
    template: ChatTemplate | None = None
    length_limits: Any = None
    """vLLM's TokenizeParams, from the last request."""


class Admission:
    def __init__(
        self, endpoint: Endpoint, engine: Any, tokenizer: PromptTokenizer | None, model_name: str
    ) -> None:
        from vllm.entrypoints.serve.utils.api_utils import get_max_tokens

        self._endpoint, self._service, self._engine = endpoint, endpoint.service, engine
        self._get_max_tokens = get_max_tokens
        self._tokenizer = tokenizer if _depends_only_on_options(endpoint, engine) else None
        self._plans: Cache[Plan] = Cache(MAX_PLAN_BYTES)
        self._messages = Messages(engine.model_config)
        self._reused = _REUSED.labels(model_name)
        self._vocabulary = engine.model_config.get_vocab_size()
        self._ids_fit = engine.renderer.tokenizer.max_token_id < self._vocabulary
        self._time_rendering = None
        if release() >= (0, 34):
            from vllm.renderers.metrics import observe_request_render_duration

            self._time_rendering = observe_request_render_duration

    async def admit(self, payload: dict[str, Any]) -> Job | Any | None:
        """The job, or vLLM's ErrorResponse, or None for a body that is not valid."""
        key = self._key(payload) if self._tokenizer else None
        plan = self._plans.get(key)
        if plan and plan.is_usable and (job := await self._follow(plan, payload)):
            self._service._preflight()
            self._reused.inc()
            return job
        try:
            request = self._endpoint.request_type.model_validate(dict(payload))
        except Exception:
            return None
        job = await self._ask_vllm(request)
        if (
            key
            and (plan is None or self._is_stale(plan))
            and isinstance(job, Job)
            and not job.error
        ):
            self._plans.put(key, self._make_plan(job), _PLAN_BYTES + _GROWTH * len(key))
        return job

    def _key(self, payload: dict[str, Any]) -> bytes | None:
        options = dict(payload)
        del options[self._endpoint.prompt_field]
        for name, alike in _NUMBERS.items():
            if type(value := options.get(name)) is int and value in alike:
                options[name] = 1
        for name in _LABELS:
            if type(value := options.get(name)) is str and value.isascii():
                del options[name]
        try:
            return msgspec.msgpack.encode(options)
        except (ValueError, TypeError, OverflowError):
            return None

    async def _ask_vllm(self, request: Any) -> Job | Any:
        rendered = await self._endpoint.render(request)
        if not isinstance(rendered, tuple):
            return rendered
        job, prompt = rendered
        adapter = self._endpoint.adapter(request)
        job.model_name = self._service.models.model_name(adapter)
        limit = self._max_tokens(request, self._service._extract_prompt_len(prompt))
        params = request.to_sampling_params(limit, self._service.default_sampling_params)
        tasks = await self._engine.get_supported_tasks()
        try:
            job.engine_request = self._engine.input_processor.process_inputs(
                "", prompt, params, supported_tasks=tasks, lora_request=adapter
            )
        except Exception as error:
            job.error = await self._as_vllm_reports(error, prompt, params, adapter)
        return job

    async def _as_vllm_reports(
        self, error: Exception, prompt: Any, params: Any, adapter: Any
    ) -> Exception:
        """`generate` meets the same error, and wraps some kinds in another."""
        try:
            await anext(self._engine.generate(prompt, params, "invalid", lora_request=adapter))
        except Exception as reported:
            return reported
        return error

    def _max_tokens(self, request: Any, prompt_length: int) -> int:
        return self._get_max_tokens(
            self._engine.model_config.max_model_len,
            self._endpoint.max_tokens(request),
            prompt_length,
            self._service.default_sampling_params,
            self._service.override_max_tokens,
        )

    def _make_plan(self, job: Job) -> Plan:
        request = job.request.model_copy(update={self._endpoint.prompt_field: None})
        bare = msgspec.structs.replace(
            job.engine_request, prompt_token_ids=None, prompt_embeds=None, mm_features=None
        )
        kept = replace(job, request=request, engine_request=bare, media_tokens={})
        if not isinstance(self._endpoint, Chat):
            return Plan(kept, None)
        # A number or a list can make a template run for long, and only vLLM's thread times out.
        arguments = (request.chat_template_kwargs or {}).values()
        return Plan(kept, CHAT_PARAMS.get(), all(type(one) in (bool, str) for one in arguments))

    def _is_stale(self, plan: Plan) -> bool:
        """True if its adapter has been unloaded or replaced."""
        adapter = self._service.models.lora_requests.get(plan.job.request.model)
        return adapter is not plan.job.engine_request.lora_request

    async def _follow(self, plan: Plan, payload: dict[str, Any]) -> Job | None:
        """None for a prompt that is unusual or wrong. vLLM then decides which, and says why."""
        if self._is_stale(plan):
            return None
        arrived, began = time.time(), time.perf_counter()
        first, field = plan.job, self._endpoint.prompt_field
        own = {name: payload[name] for name in _NUMBERS if type(payload.get(name)) is int}
        request = first.request.model_copy(update=own | {field: payload[field]})
        try:
            ids = await self._token_ids(plan, request, payload[field])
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
        job = Job(request, first.model_name, first.template_kwargs)
        job.engine_request = msgspec.structs.replace(
            first.engine_request, prompt_token_ids=ids, sampling_params=params, arrival_time=arrived
        )
        if self._time_rendering:
            served_name = self._engine.model_config.served_model_name
            self._time_rendering(served_name, self._endpoint.name, rendering_s)
        return job

    async def _token_ids(self, plan: Plan, request: Any, prompt: Any) -> list[int]:
        assert self._tokenizer is not None
        params, salt = plan.length_limits, request.cache_salt
        if params is None or (params.max_output_tokens or 0) != (
            self._endpoint.max_tokens(request) or 0
        ):
            params = plan.length_limits = request.build_tok_params(self._engine.model_config)
        if plan.chat_params:
            prompt = self._render(plan, prompt, salt)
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

    def _render(self, plan: Plan, messages: Any, salt: str | None) -> str:
        if plan.template:
            return plan.template.render(messages, salt)
        renderer = self._engine.renderer
        plan.is_usable = False
        template = ChatTemplate(renderer, plan.chat_params, self._messages)
        plan.is_usable = True
        text = template.render(messages, salt)
        # Transformers has releases of its own, so each template is held to vLLM's result once.
        validated = self._endpoint.request_type.model_validate(
            copy.deepcopy({"messages": messages})
        )
        if renderer.render_messages(validated.messages, plan.chat_params)[1] != {"prompt": text}:
            plan.is_usable = False
            raise ValueError("vLLM renders this template differently")
        plan.template = template
        return text


def _depends_only_on_options(endpoint: Endpoint, engine: Any) -> bool:
    """False if something here may derive a request's sampling from its prompt, or by chance."""
    from vllm.platforms import Platform, current_platform

    parser = getattr(endpoint, "parser_type", None)
    parts = (getattr(parser, name, None) for name in ("tool_parser_cls", "reasoning_parser_cls"))
    return (
        all(part.__module__.startswith("vllm.") for part in parts if part)
        and getattr(current_platform.validate_request, "__func__", None)
        is Platform.validate_request.__func__
        and getattr(engine.vllm_config, "watermark_config", None) is None
        and not (isinstance(endpoint, Chat) and endpoint.service.online_renderer.use_harmony)
    )
