"""The worker's way into this package. Importing it does not import vLLM."""

from collections.abc import Awaitable, Callable
from typing import Any

from tsvllm.config import Limits


def build_app(
    state: Any, name: str, version: str, limits: Limits
) -> Callable[[Any, Any, Any], Awaitable[None]]:
    """An ASGI app for Triton's routes. `state` is that of vLLM's app.

    A refusal escapes as RequestError, for the caller to send in Triton's shape.
    """
    from tsvllm.triton.protocol.routes import Routes

    return Routes(state, name, version, limits)
