"""The bodies that the fast path knows. vLLM owns the API, so nothing is refused here."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

# vLLM validates this many well-formed messages, parts, calls and tools in a fraction of a second.
_MAX_ITEMS = 5000
# The other fields cannot hold many wrong values in this much room.
_MAX_OTHER_BYTES = 3000


class _Text(Struct, forbid_unknown_fields=True):
    type: Literal["text"]
    text: str
    cache_control: Any = None


class _Arguments(Struct, forbid_unknown_fields=True):
    name: str
    arguments: str


class _ToolCall(Struct, forbid_unknown_fields=True):
    id: str
    type: Literal["function"]
    function: _Arguments
    index: int | None = None


class _Message(Struct, tag_field="role", forbid_unknown_fields=True, kw_only=True):
    name: str = ""

    def size(self) -> int:
        lists = (getattr(self, field, None) for field in ("content", "tool_calls"))
        return 1 + sum(len(items) for items in lists if isinstance(items, list))


class _User(_Message, tag="user"):
    content: str | list[_Text]


class _System(_User, tag="system"):
    pass


class _Developer(_User, tag="developer"):
    pass


class _ToolResult(_User, tag="tool"):
    tool_call_id: str


class _Assistant(_Message, tag="assistant"):
    content: str | list[_Text] | None = None
    tool_calls: list[_ToolCall] | UnsetType | None = UNSET
    reasoning: str | None = None
    reasoning_content: str | None = None
    # OpenAI's client adds these to a reply, and agents send the reply back as it is.
    refusal: None = None
    annotations: None = None
    audio: None = None
    function_call: None = None

    def __post_init__(self) -> None:
        if self.content is None and self.tool_calls is None:
            raise ValueError("vLLM takes a null in only one of the two")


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
