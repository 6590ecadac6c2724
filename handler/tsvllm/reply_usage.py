"""Reads the tokens that a reply says it has used, in any of the APIs."""

from msgspec import Struct


class _Details(Struct):
    cached_tokens: int | None = 0
    reasoning_tokens: int | None = 0


class ReplyUsage(Struct):
    """A reply's `usage`, with the names that each of the routes gives its fields."""

    prompt_tokens: int = 0
    input_tokens: int = 0
    completion_tokens: int | None = 0
    output_tokens: int = 0
    total_tokens: int = 0
    # Anthropic leaves these two out of `input_tokens`.
    cache_read_input_tokens: int | None = 0
    cache_creation_input_tokens: int | None = 0
    prompt_tokens_details: _Details | None = None
    input_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None

    def tokens(self) -> list[int]:
        """The prompt, cached and output tokens."""
        details = self.prompt_tokens_details or self.input_tokens_details or _Details()
        output = self.completion_tokens or self.output_tokens
        read, created = self.cache_read_input_tokens or 0, self.cache_creation_input_tokens or 0
        prompt = self.prompt_tokens or self.input_tokens + read + created
        prompt = prompt or max(0, self.total_tokens - output)  # a rerank may give only the total
        return [prompt, details.cached_tokens or read, output]

    def reasoning_tokens(self) -> int:
        details = self.completion_tokens_details or self.output_tokens_details or _Details()
        return details.reasoning_tokens or 0
