"""From a request's text or chat to token ids, through vLLM's own renderer."""

import argparse
from typing import Any

from tsvllm.engine.generation.request import Request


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

    async def token_ids(self, request: Request) -> list[int]:
        renderer = self._renderer
        if request.messages is None:
            prompt, params = {"prompt": request.text}, renderer.default_cmpl_tok_params
        else:
            _, prompt = await renderer.render_messages_async(request.messages, self._chat)
            # The template has written the special tokens already.
            params = renderer.default_chat_tok_params.with_kwargs(add_special_tokens=False)
        (tokens,) = await renderer.tokenize_prompts_async([prompt], params)
        return tokens["prompt_token_ids"]
