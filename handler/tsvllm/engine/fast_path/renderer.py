"""Puts the token cache into vLLM's renderer, where it serves every route that has a prompt."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from prometheus_client import Counter

from tsvllm.engine.cache_scopes import scoped
from tsvllm.engine.fast_path.token_cache import SHORT_CHARS, make_token_cache

_CACHED = Counter(
    "tsvllm_token_cache_hit_tokens", "Prompt tokens that were not tokenized again.", ["model_name"]
)
# The renderer passes neither the salt nor the template's parameters on to its later steps, so we
# note them in the request's context. The salt is in a tuple, to tell "no salt" from "not noted".
_SALT: ContextVar[tuple[str | None] | None] = ContextVar("salt", default=None)
CHAT_PARAMS: ContextVar[Any] = ContextVar("chat_params")


class PromptTokenizer:
    """For vLLM's HfRenderer. It takes the place of that renderer's step of tokenizing."""

    def __init__(self, renderer: Any, model_name: str) -> None:
        self._renderer = renderer
        self._cache = make_token_cache(renderer.tokenizer)
        self._cached_tokens = _CACHED.labels(model_name)
        self._on_thread = renderer.tokenize_prompts_async

    def replacements(self) -> dict[str, Any]:
        """The renderer's methods that we replace, each by its name."""
        render_chat = _noting_salt(self._renderer.render_chat_async)

        def render_noting_params(
            conversations: Any, chat_params: Any, *args: Any, **kw: Any
        ) -> Any:
            CHAT_PARAMS.set(chat_params)
            return render_chat(conversations, chat_params, *args, **kw)

        return {
            "render_chat_async": render_noting_params,
            "render_cmpl_async": _noting_salt(self._renderer.render_cmpl_async),
            "tokenize_prompts_async": self._tokenize_prompts,
        }

    async def tokenize(self, text: str, params: Any, salt: str | None) -> list[int]:
        """`params` are vLLM's TokenizeParams, which check the length before and after."""
        tokenizer, prompt = self._renderer.tokenizer, {"prompt": text}
        if self._cache is None:
            if len(text) <= SHORT_CHARS:
                return self._renderer.tokenize_prompt(prompt, params)["prompt_token_ids"]
            return (await self._on_thread([prompt], params))[0]["prompt_token_ids"]
        params.apply_pre_tokenization(tokenizer, prompt)
        ids, cached = await self._cache.encode(
            text, salt, params.add_special_tokens, self._renderer._executor
        )
        if cached:
            self._cached_tokens.inc(cached)
        # vLLM would stop counting at the limit, but agents trim by the count in its error.
        params.apply_post_tokenization(tokenizer, {"prompt_token_ids": ids})
        return ids

    async def _tokenize_prompts(self, prompts: list[dict[str, Any]], params: Any) -> Any:
        salt = _SALT.get()
        if salt and len(prompts) == 1 and prompts[0].keys() == {"prompt"} and _is_plain(params):
            text = prompts[0]["prompt"]
            try:
                return [
                    {"prompt": text, "prompt_token_ids": await self.tokenize(text, params, *salt)}
                ]
            except TypeError:
                pass  # not text that a tokenizer takes; vLLM words the error
        return await self._on_thread(prompts, params)


def _is_plain(params: Any) -> bool:
    return (
        params.max_input_tokens is not None
        and params.truncate_prompt_tokens is None
        and params.pad_prompt_tokens is None
        and not (params.do_lower_case or params.needs_detokenization or params.return_token_offsets)
    )


def _noting_salt(render: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    async def render_with_salt(*args: Any, **kwargs: Any) -> Any:
        salt = (kwargs.get("prompt_extras") or {}).get("cache_salt")
        noted = _SALT.set((scoped(salt),))
        try:
            return await render(*args, **kwargs)
        finally:
            _SALT.reset(noted)

    return render_with_salt
