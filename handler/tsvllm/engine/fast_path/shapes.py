"""The bodies that the fast path knows. vLLM owns the API, so nothing is refused here."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

# Fields that change which tokens come, or how they are parsed, but not the form of a reply.
_KNOWN_FIELDS = {
    *("model", "prompt", "messages", "stream", "stream_options", "user", "request_id", "seed"),
    *("max_tokens", "max_completion_tokens", "min_tokens", "temperature", "top_p", "top_k"),
    *("min_p", "presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias"),
    *("stop", "stop_token_ids", "include_stop_str_in_output", "ignore_eos", "priority"),
    *("skip_special_tokens", "add_special_tokens", "cache_salt"),
    *("response_format", "structured_outputs", "chat_template_kwargs"),
    *("tools", "tool_choice", "parallel_tool_calls", "reasoning_effort", "include_reasoning"),
    "thinking_token_budget",
}
# vLLM validates this many well-formed messages, parts, calls and tools in a fraction of a second.
_MAX_ITEMS = 5000
# If the other fields fit in this many bytes, they cannot hold enough wrong values to make
# validation slow.
_MAX_OTHER_BYTES = 3000


class _Text(Struct, forbid_unknown_fields=True):
    type: Literal["text"]
    text: str
    cache_control: Any = None


class _Arguments(Struct, forbid_unknown_fields=True):
    name: str
    arguments: str


class _ToolCall(Struct):
    id: str
    type: Literal["function"]
    function: _Arguments


class _Message(Struct, tag_field="role", kw_only=True):
    """Clients add fields of their own, which vLLM ignores. These it reads in any role."""

    name: str = ""
    tools: None = None
    tool_calls: None = None
    tool_call_id: str = ""


class _User(_Message, tag="user"):
    content: str | list[_Text]

    def size(self) -> int:
        return 1 if type(self.content) is str else 1 + len(self.content)


class _System(_User, tag="system"):
    pass


class _Developer(_User, tag="developer"):
    pass


class _ToolResult(_User, tag="tool"):
    tool_call_id: str


class _Assistant(_Message, tag="assistant"):
    content: str | list[_Text] | None = None
    tool_calls: list[_ToolCall] | UnsetType | None = UNSET  # type: ignore[assignment]
    reasoning: str | None = None
    reasoning_content: str | None = None
    # OpenAI's client adds these to a reply, and agents send the reply back as it is.
    refusal: None = None
    audio: None = None
    function_call: None = None

    def __post_init__(self) -> None:
        if self.content is None and self.tool_calls is None:
            raise ValueError("vLLM takes a null in only one of the two")

    def size(self) -> int:
        parts = len(self.content) if type(self.content) is list else 0
        return 1 + parts + len(self.tool_calls or ())


class _Function(Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class _Tool(Struct):
    function: _Function
    type: Literal["function"] = "function"
    defer_loading: bool | None = None


_Messages = list[_User | _System | _Developer | _ToolResult | _Assistant]


class _Chat(Struct):
    messages: _Messages
    tools: list[_Tool] | None = None


class _Completion(Struct):
    prompt: str | list[Annotated[int, Meta(ge=0)]]


class Fields:
    """Sorts a body's fields by what the installed vLLM declares."""

    def __init__(self, is_chat: bool) -> None:
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
        from vllm.entrypoints.openai.completion.protocol import CompletionRequest

        self._is_chat = is_chat
        # The two routes share code, so each may read a field that only the other declares.
        kinds = (CompletionRequest, ChatCompletionRequest)[:: 1 if is_chat else -1]
        self._defaults = {k: v.default for kind in kinds for k, v in kind.model_fields.items()}
        self._unknown = self._defaults.keys() - _KNOWN_FIELDS

    def read_by_vllm(self, payload: dict[str, Any]) -> dict[str, Any]:
        """The body without the fields that vLLM ignores, such as `metadata`.

        The `guided_*` fields stay, so that vLLM meets them and warns that it has dropped them.
        """
        return {k: v for k, v in payload.items() if k in self._defaults or k.startswith("guided_")}

    def are_ordinary(self, payload: object) -> bool:
        """True if it asks for one reply to one prompt, and for nothing that changes its form."""
        if not isinstance(payload, dict):
            return False
        streaming = payload.get("stream_options") or {}
        if not isinstance(streaming, dict) or streaming.get("continuous_usage_stats"):
            return False
        prompt = payload.get("messages" if self._is_chat else "prompt")
        if not prompt or not isinstance(prompt, str | list):
            return False
        is_list_of_prompts = not self._is_chat and type(prompt) is list and len(prompt) > 1
        if is_list_of_prompts and type(prompt[0]) is not int:
            return False
        unknown = self._unknown & payload.keys()
        return all(payload[name] in (None, self._defaults[name]) for name in unknown)


def is_well_formed(payload: object, is_chat: bool) -> bool:
    """True if the long lists are valid and the rest is short. It takes linear time."""
    if not isinstance(payload, dict):
        return False
    checked = (_Chat if is_chat else _Completion).__struct_fields__
    others = {field: value for field, value in payload.items() if field not in checked}
    try:
        if is_chat:
            chat = msgspec.convert(payload, _Chat)
            if len(chat.tools or ()) + sum(m.size() for m in chat.messages) > _MAX_ITEMS:
                return False
        else:
            msgspec.convert(payload, _Completion)
        return len(msgspec.msgpack.encode(others)) <= _MAX_OTHER_BYTES
    except (ValueError, TypeError, OverflowError):
        return False
