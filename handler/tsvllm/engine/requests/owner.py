"""Ties each request in the engine to the client's request that caused it."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass

from tsvllm.errors import RequestError


class KillsEngines(RequestError):
    def __init__(self) -> None:
        problem = "This request makes the model's engine crash, so it will not be run again."
        super().__init__(problem, 500, headers={"x-should-retry": "false"})


@dataclass(eq=False, slots=True)
class Owner:
    """One client's request, which may be several in the engine."""

    fail: Callable[[RequestError], None] = lambda error: None
    key: str = ""
    weight: float = 1.0
    batch: str = ""  # "spare" or "due" for a line of a batch
    conversation: str = ""  # the request's prompt_cache_key
    deaths_elsewhere: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0


# The worker sets this in each request's task, and vLLM's code inherits it from there.
OWNER: ContextVar[Owner | None] = ContextVar("owner", default=None)
