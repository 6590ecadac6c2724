"""From a request's text or chat to token ids, through vLLM's own renderer."""

import argparse
from dataclasses import replace
from typing import Any

from tsvllm.engine.generation.request import GenerateRequest
from tsvllm.engine.requests.owner import OWNER


def load_renderer(arguments: argparse.Namespace) -> Any:
    """The tokenizer and the chat template, with no weights."""
    from vllm import AsyncEngineArgs
    from vllm.config import VllmConfig
    from vllm.renderers import renderer_from_config

    model = AsyncEngineArgs.from_cli_args(arguments).create_model_config()
    model.quantization = None  # or vLLM would ask for a device that can run it
    return renderer_from_config(VllmConfig(model_config=model))


class Prompts:
    def __init__(self, renderer: Any, args: argparse.Namespace) -> None:
        from vllm.renderers import ChatParams
        from vllm.utils.mistral import is_mistral_tokenizer

        try:
            from vllm.renderers.chat_utils import load_chat_template
        except ModuleNotFoundError:  # where older releases have it
            from vllm.entrypoints.chat_utils import load_chat_template

        self._renderer = renderer
        options = {"add_generation_prompt": True, **(args.default_chat_template_kwargs or {})}
        self._chat = ChatParams(
            chat_template=load_chat_template(args.chat_template),
            chat_template_content_format=args.chat_template_content_format,
            chat_template_kwargs=options | {"tokenize": is_mistral_tokenizer(renderer.tokenizer)},
        )

    async def token_ids(self, request: GenerateRequest) -> list[int]:
        renderer = self._renderer
        if request.messages is None:
            prompt, params = {"prompt": request.text}, renderer.default_cmpl_tok_params
        else:
            chat = replace(self._chat, chat_template_kwargs=self._variables())
            _, prompt = await renderer.render_messages_async(request.messages, chat)
            # The template has written the special tokens already.
            params = renderer.default_chat_tok_params.with_kwargs(add_special_tokens=False)
        (tokens,) = await renderer.tokenize_prompts_async([prompt], params)
        return tokens["prompt_token_ids"]

    def _variables(self) -> dict[str, Any]:
        """The server's variables for the chat template, which the request's preset overrides."""
        owner, variables = OWNER.get(), dict(self._chat.chat_template_kwargs)
        preset = owner.preset_fields if owner else {}
        if effort := preset.get("reasoning_effort"):
            variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        for name, value in preset.items():
            if name.startswith("chat_template_kwargs."):
                variables[name.partition(".")[2]] = value
        return variables
