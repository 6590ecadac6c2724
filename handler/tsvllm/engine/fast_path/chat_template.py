"""Renders a conversation with the template and variables that vLLM chose for an earlier one."""

from functools import lru_cache
from operator import itemgetter
from typing import Any

import msgspec
from cachetools import LRUCache
from jinja2 import Template

from tsvllm.engine.fast_path import shapes
from tsvllm.engine.fast_path.token_cache import overrides

MAX_MESSAGE_BYTES = 32 * 1024**2
# A template cannot be interrupted on the event loop, so longer conversations go to vLLM's thread.
_MAX_MESSAGES = 1000
# Parsed JSON takes up to this many times its packed size; text takes far less.
_GROWTH = 6
_ENTRY_BYTES = 550
_DICT_ATTRIBUTES = frozenset(dir(dict))
_MAX_VERDICTS = 1000

Message = dict[str, Any]


class Messages:
    """Converts a body's messages for the template. vLLM converts each once, and we keep that."""

    def __init__(self, model_config: Any) -> None:
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
        from vllm.renderers.hf import parse_chat_messages

        self._validate, self._parse = ChatCompletionRequest.model_validate, parse_chat_messages
        self._model_config = model_config
        # Each message, and the bytes that the entry takes.
        self._kept: LRUCache[Any, tuple[Message, int]] = LRUCache(MAX_MESSAGE_BYTES, itemgetter(1))

    def convert(self, messages: list[Message], form: str, salt: str | None) -> list[Message]:
        """`form` is vLLM's content format. Raises for what is not well-formed text."""
        converted = []
        for message in messages:
            role, content = message["role"], message.get("content")
            if (
                len(message) == 2
                and role in ("user", "assistant")
                and content
                and type(content) is str
            ):
                parts = content if form == "string" else [{"type": "text", "text": content}]
                converted.append({"role": role, "content": parts})
            else:
                key = (salt, form, msgspec.msgpack.encode(message))
                kept = self._kept.get(key)
                converted.append(kept[0] if kept else self._ask_vllm(key))
        return converted

    def _ask_vllm(self, key: tuple[str | None, str, bytes]) -> Message:
        salt, form, packed = key
        message = msgspec.msgpack.decode(packed)  # a copy, because vLLM edits it
        body = {"messages": [message]}
        if not shapes.is_well_formed(body, is_chat=True):
            raise ValueError("a message that only vLLM's renderer knows")
        [converted], _, _ = self._parse(self._validate(body).messages, self._model_config, form)
        size = _ENTRY_BYTES + len(salt or "") + _GROWTH * len(packed)
        if size <= MAX_MESSAGE_BYTES // 4:  # or else it would evict most of the others
            self._kept[key] = converted, size
        return converted


class ChatTemplate:
    def __init__(self, renderer: Any, chat_params: Any, messages: Messages) -> None:
        """Raises if only vLLM's renderer can be trusted with these parameters."""
        from vllm.renderers import hf

        tokenizer, config = renderer.tokenizer, renderer.model_config
        given = chat_params.get_apply_chat_template_kwargs()
        if overrides(tokenizer, "apply_chat_template"):
            raise ValueError("a tokenizer with its own way to render")
        if given.pop("tokenize", None) or given.get("continue_final_message"):
            raise ValueError("more to do than to render")
        tools, named = given.pop("tools", None), given.pop("chat_template", None)
        source = hf.resolve_chat_template(tokenizer, named, tools, model_config=config)
        self._form = hf.resolve_chat_template_content_format(
            named, tools, chat_params.chat_template_content_format, tokenizer, model_config=config
        )
        self._variables = {
            **tokenizer.special_tokens_map,
            **{"tools": tools, "documents": None, "add_generation_prompt": False},
            **hf.resolve_chat_template_kwargs(tokenizer, source, given),
        }
        self._template = _compile(tokenizer.get_chat_template(source, tools))
        self._messages = messages
        self._knows_developers = hf._detect_developer_role_support(source)

    def render(self, messages: list[Message], salt: str | None) -> str:
        if type(messages) is not list or not 0 < len(messages) <= _MAX_MESSAGES:
            raise ValueError("no messages, or too many")
        conversation = self._messages.convert(messages, self._form, salt)
        if not self._knows_developers and any(each["role"] == "developer" for each in conversation):
            from vllm.renderers import hf

            conversation = hf._convert_developer_to_system(conversation)
            conversation = hf._consolidate_system_messages(conversation)
        return self._template.render(self._variables, messages=conversation)


@lru_cache(maxsize=8)
def _compile(source: str) -> Template:
    """As Transformers does, but with a sandbox that remembers which attributes are safe.

    Jinja's own sandbox checks every `message.role` and `loop.first` anew, which is most of a
    render's cost.
    """
    from transformers.utils.chat_template_utils import _compile_jinja_template

    environment = _compile_jinja_template(source).environment.overlay()
    checked_getattr, is_safe = environment.getattr, environment.is_safe_attribute
    verdicts: dict[tuple[type, str], bool] = {}

    def quick_getattr(value: Any, name: str) -> Any:
        if type(value) is dict and name in value and name not in _DICT_ATTRIBUTES:
            return value[name]
        return checked_getattr(value, name)

    def remembered_is_safe(value: Any, name: str, found: Any) -> bool:
        key = (type(value), name)  # the sandbox's answer depends on nothing else
        if key not in verdicts:
            if len(verdicts) >= _MAX_VERDICTS:
                verdicts.clear()
            verdicts[key] = is_safe(value, name, found)
        return verdicts[key]

    environment.getattr, environment.is_safe_attribute = quick_getattr, remembered_is_safe
    template = environment.from_string(source)
    template.globals = dict(template.globals)  # a ChainMap, which each render would flatten
    return template
