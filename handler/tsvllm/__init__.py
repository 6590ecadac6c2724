"""Serve any vLLM model through TorchServe, with the OpenAI API."""

from typing import TYPE_CHECKING, Any

from tsvllm.errors import RequestError

if TYPE_CHECKING:
    from tsvllm.handler import OpenAIHandler
    from tsvllm.worker.pipeline.hooks import Request

__all__ = ["OpenAIHandler", "Request", "RequestError"]
__version__ = "0.2.0"


def __getattr__(name: str) -> Any:
    # The handler pulls in torch, which the command line must not wait for.
    if name == "OpenAIHandler":
        from tsvllm.handler import OpenAIHandler

        return OpenAIHandler
    if name == "Request":
        from tsvllm.worker.pipeline.hooks import Request

        return Request
    raise AttributeError(f"module 'tsvllm' has no attribute {name!r}")
