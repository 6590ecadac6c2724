"""vLLM's engine with no API server around it."""

import dataclasses
from collections.abc import AsyncIterator
from itertools import count
from typing import Any

from tsvllm.config import Config
from tsvllm.engine.options import vllm_args
from tsvllm.engine.options.build import engine_arguments, start_engine


def engine_keyword(option: str) -> str | None:
    """The keyword of AsyncEngineArgs that an option sets; None for one of vLLM's API server."""
    from vllm import AsyncEngineArgs

    name = vllm_args.argument_name(option)
    return name if name in {field.name for field in dataclasses.fields(AsyncEngineArgs)} else None


class BareEngine:
    def __init__(self, config: Config) -> None:
        self._engine = start_engine(engine_arguments(config))
        self._defaults = self._engine.model_config.get_diff_sampling_param()
        self._ids = count()

    def encode(self, body: dict[str, Any]) -> tuple[dict[str, Any], Any, str]:
        """Tokenizes the body of an OpenAI completion or chat request, for `generate`."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        tokenizer = self._engine.get_tokenizer()
        if "messages" in body:
            options = {"tools": body.get("tools"), "tokenize": False, "add_generation_prompt": True}
            text = tokenizer.apply_chat_template(body["messages"], **options)
            tokens = tokenizer.encode(text, add_special_tokens=False)
        elif isinstance(tokens := body["prompt"], str):
            tokens = tokenizer.encode(tokens)
        prompt = {"type": "token", "prompt_token_ids": tokens}
        if "cache_salt" in body:
            prompt["cache_salt"] = body["cache_salt"]
        fields = self._defaults | {"max_tokens": body.get("max_completion_tokens")} | body
        known = {key: fields[key] for key in SamplingParams.__struct_fields__ if key in fields}
        params = SamplingParams(**known, output_kind=RequestOutputKind.DELTA, skip_clone=True)
        return prompt, params, str(next(self._ids))

    def generate(self, request: tuple[dict[str, Any], Any, str]) -> AsyncIterator[Any]:
        """vLLM's outputs, each with what is new since the last."""
        return self._engine.generate(*request)
