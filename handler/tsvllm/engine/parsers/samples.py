"""Short conversations, as the model's own chat template writes them."""

import argparse
import copy
import json
from collections.abc import Sequence
from itertools import takewhile
from operator import eq
from types import SimpleNamespace
from typing import Any

QUESTION = {"role": "user", "content": "What is the weather?"}
THOUGHT = "I should look outside."
ANSWER = "It is sunny, and 3 degrees."
# One value of each kind that parsers tell apart.
ARGUMENTS = {"city": "São Paulo, Brazil", "days": 3, "metric": True, "hours": [6, 18]}
_TYPES: dict[str, dict[str, Any]] = {
    "city": {"type": "string"},
    "days": {"type": "integer"},
    "metric": {"type": "boolean"},
    "hours": {"type": "array", "items": {"type": "integer"}},
}
_SCHEMA = {
    "type": "object",
    "properties": {name: kind | {"description": name} for name, kind in _TYPES.items()},
    "required": list(_TYPES),
}
NAMES = ["get_weather", "get_forecast"]
TOOLS = [
    {"type": "function", "function": {"name": name, "description": name, "parameters": _SCHEMA}}
    for name in NAMES
]


def text_renderer(args: argparse.Namespace) -> Any:
    """vLLM's renderer with no engine and no media processor. None if the model does not chat."""
    from vllm import AsyncEngineArgs
    from vllm.renderers.registry import RENDERER_REGISTRY
    from vllm.tokenizers.registry import cached_tokenizer_from_config, tokenizer_args_from_config

    model = AsyncEngineArgs.from_cli_args(copy.deepcopy(args)).create_model_config()
    if model.runner_type != "generate" or model.is_encoder_decoder or model.skip_tokenizer_init:
        return None
    model.multimodal_config = None
    # A real VllmConfig would run the platform's set-up, which on some devices compiles the model.
    parallel = SimpleNamespace(_api_process_rank=0)
    config = SimpleNamespace(model_config=model, parallel_config=parallel)
    tokenizer, (mode, *_) = cached_tokenizer_from_config(model), tokenizer_args_from_config(model)
    # Given a tokenizer, the usual renderer would spend seconds on a copy of it for each thread.
    renderer = RENDERER_REGISTRY.load_renderer(mode, config, None if mode == "hf" else tokenizer)
    renderer.tokenizer = tokenizer
    return renderer


class Template:
    """The chat template, with the server's default variables. Its errors are raised."""

    def __init__(self, renderer: Any, args: argparse.Namespace) -> None:
        from vllm.entrypoints.launchers.api_server.app_state import load_chat_template

        self.renderer = renderer
        self.defaults: dict[str, Any] = args.default_chat_template_kwargs or {}
        self._source = load_chat_template(args.chat_template)
        self._content_format = args.chat_template_content_format

    def render(self, messages: list[Any], **variables: Any) -> str:
        from vllm.renderers import ChatParams

        variables |= {"add_generation_prompt": messages[-1] is QUESTION, "tokenize": False}
        params = ChatParams(self._source, self._content_format, self.defaults | variables)
        _, prompt = self.renderer.render_messages(copy.deepcopy(messages), params)
        return prompt.get("prompt") or self.renderer.tokenizer.decode(prompt["prompt_token_ids"])

    def encode(self, text: str) -> list[int]:
        return self.renderer.tokenizer.encode(text, add_special_tokens=False)

    def tool_calls(self, names: list[str]) -> list[int]:
        """What the model says to call these tools, without what begins and ends every turn."""
        calls = [
            {"id": f"call0000{number}", "type": "function"}
            | {"function": {"name": name, "arguments": json.dumps(ARGUMENTS)}}
            for number, name in enumerate(names)
        ]
        prompt, answered, text = (
            self.render([QUESTION, *turn], tools=TOOLS)
            for turn in ([], [said(ANSWER)], [said("", tool_calls=calls)])
        )
        before, _, after = answered.rpartition(ANSWER)
        tokens = self.encode(text.removeprefix(before))
        if not text.startswith(before):  # a turn with a call begins in another way than an answer
            starts = map(self.encode, (before, prompt))
            tokens = tokens[max(shared_length(tokens, start) for start in starts) :]
        tokens = tokens[: len(tokens) - shared_length(tokens[::-1], self.encode(after)[::-1])]
        ends = self.renderer.model_config.try_get_generation_config().get("eos_token_id") or []
        ends = {self.renderer.tokenizer.eos_token_id, *(ends if type(ends) is list else [ends])}
        return tokens[: next((at for at, token in enumerate(tokens) if token in ends), None)]


def said(content: str, **fields: Any) -> dict[str, Any]:
    return {"role": "assistant", "content": content, **fields}


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """The length of their common beginning."""
    return len(list(takewhile(bool, map(eq, one, other))))
