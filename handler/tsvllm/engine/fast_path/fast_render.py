"""Renders and tokenizes a short prompt on the event loop.

vLLM hands each prompt to a thread, through several tasks. For a short one, that costs more than the
work, and under load the thread waits milliseconds for the interpreter's lock.
"""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from tsvllm.engine.exchange import Incoming

# About a millisecond of tokenizing. Longer prompts go to the thread, so that no stream waits.
_SHORT_BYTES = 4096
_IS_SHORT = ContextVar("is_short", default=False)


def install(engine: Any) -> None:
    renderer = engine.renderer
    # This one keeps a spare tokenizer for the loop's thread. Media would be fetched by blocking.
    if type(renderer).__name__ == "HfRenderer" and not engine.model_config.is_multimodal_model:
        renderer.render_cmpl_async = _either(renderer.render_cmpl, renderer.render_cmpl_async)
        renderer.render_chat_async = _either(renderer.render_chat, renderer.render_chat_async)


def allow_if_short(call: Incoming) -> None:
    """Call this in the request's own task, once its payload is validated."""
    payload = call.payload
    messages = payload.get("messages", [])
    is_text = isinstance(messages, list) and all(
        isinstance(message, dict) and isinstance(message.get("content"), str)
        for message in messages
    )
    # A template's arguments can make it run for long, and vLLM times that out only on its thread.
    _IS_SHORT.set(
        is_text and len(call.body) <= _SHORT_BYTES and "chat_template_kwargs" not in payload
    )


def _either(
    here: Callable[..., Any], on_thread: Callable[..., Awaitable[Any]]
) -> Callable[..., Awaitable[Any]]:
    async def render(*args: Any, **kwargs: Any) -> Any:
        return here(*args, **kwargs) if _IS_SHORT.get() else await on_thread(*args, **kwargs)

    return render
