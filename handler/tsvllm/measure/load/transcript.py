"""Turns an agent's recorded session into prompts: one for each reply of the assistant."""

import json
from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tsvllm.errors import ConfigError
from tsvllm.measure import progress
from tsvllm.measure.load.prompt_file import json_values
from tsvllm.measure.load.workload import Body, Prompt

Message = dict[str, Any]
_FORM = 'each line is a chat message with a "role", or holds one as "message"'
_ROLES = {"toolResult": "tool", "developer": "system"}


def read_transcript(path: Path) -> tuple[list[Prompt], Body]:
    """The prompts, and the fields that show the model which tools the agent had."""
    messages: list[Message] = []
    for line, value in json_values(path, _FORM):
        try:
            for record in value if isinstance(value, list) else value.get("messages", [value]):
                message = record.get("message", record)
                if isinstance(message, dict) and "role" in message:  # agents log other events too
                    messages += _as_openai(message)
        except (AttributeError, KeyError, TypeError):
            raise ConfigError(_FORM, where=f"{path}:{line}") from None
    roles = [message["role"] for message in messages]
    replies = [n for n, role in enumerate(roles) if n and role == "assistant" != roles[n - 1]]
    if not replies:
        raise ConfigError(f"no assistant replies to anything here; {_FORM}", where=str(path))
    names = {call["function"]["name"] for x in messages for call in x.get("tool_calls", ())}
    tools = [{"type": "function", "function": {"name": name}} for name in sorted(names)]
    # With "none", the tools are in the prompt, and a server needs no parser for their calls.
    fields = {"tools": tools, "tool_choice": "none"} if tools else {}
    return [Prompt(messages[:n]) for n in replies], fields


def turns_that_fit(
    prompts: Sequence[Prompt], tokens: float, count_tokens: Callable[[str], int | None]
) -> Sequence[Prompt]:
    """A chat's JSON stands in for its rendered prompt, which has about as many tokens."""

    def length(prompt: Prompt) -> int:
        return count_tokens(json.dumps(prompt.content, ensure_ascii=False)) or 0

    if not (fitting := prompts[: bisect(prompts, tokens, key=length)]):
        raise ConfigError("no turn of the transcript fits the model's context with its reply")
    if len(fitting) < len(prompts):
        progress.say(f"Only the first {len(fitting)} of {len(prompts)} turns fit the context")
    return fitting


def _as_openai(message: Message) -> Iterator[Message]:
    """Agents store calls and results as parts of a message. Images and thoughts are left out."""
    parts = _parts(message.get("content"))
    calls = [_call(x["id"], **x["function"]) for x in message.get("tool_calls") or ()]
    for part in parts:
        if part["type"] in ("tool_use", "toolCall"):
            arguments = json.dumps(part.get("input", part.get("arguments", {})))
            calls.append(_call(part["id"], part["name"], arguments))
        elif part["type"] == "tool_result":
            result = _text(_parts(part.get("content")))
            yield {"role": "tool", "tool_call_id": part["tool_use_id"], "content": result}
    role = _ROLES.get(message["role"], message["role"])
    plain: Message = {"role": role, "content": _text(parts)}
    plain |= {"tool_calls": calls} if calls else {}
    if role == "tool":
        yield plain | {"tool_call_id": message.get("tool_call_id") or message.get("toolCallId", "")}
    elif role in ("system", "user", "assistant") and (plain["content"] or calls):
        yield plain


def _call(id: str, name: str, arguments: str) -> Message:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _parts(content: Any) -> list[Message]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _text(parts: list[Message]) -> str:
    return "\n".join(part["text"] for part in parts if "text" in part)
