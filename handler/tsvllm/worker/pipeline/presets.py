"""Fills in the fields that a request leaves out, from a preset or from the model's defaults.

The APIs spell one setting in several ways. A preset is read into the spelling of a chat, loses
whatever the request sets in any spelling, and is then written in the spelling of the route.
"""

import copy
from typing import Any

from tsvllm.config import Config
from tsvllm.engine.exchange import CHAT

# Each entry of these is a setting of its own, which goes by a name with a dot here. Any other
# object, such as a schema, is one value.
_NESTED = ("chat_template_kwargs", "vllm_xargs", "reasoning", "text", "output_config")
# Each group has the names of one setting in the different APIs, with the chat API's name first.
_SYNONYMS = [
    ("max_tokens", "max_completion_tokens", "max_output_tokens"),
    ("stop", "stop_sequences"),
    ("reasoning_effort", "reasoning.effort", "output_config.effort"),
]
_IN_CHAT = {name: names[0] for names in _SYNONYMS for name in names}
_IN_RESPONSES = {"max_tokens": "max_output_tokens", "reasoning_effort": "reasoning.effort"}
_IN_RESPONSES |= {"response_format": "text.format"}
_IN_MESSAGES = {"stop": "stop_sequences", "reasoning_effort": "output_config.effort"}
_IN_NEWER_CHAT = {"max_tokens": "max_completion_tokens"}
_FORMATS = {"response_format", "structured_outputs", "text.format", "output_config.format"}
_EFFORTS = {"reasoning_effort", "chat_template_kwargs.reasoning_effort"}
_SWITCHES = {"chat_template_kwargs.enable_thinking", "chat_template_kwargs.thinking"}
_THINKING = _EFFORTS | _SWITCHES | {"thinking"}


def fields_for(config: Config, model: object) -> dict[str, Any]:
    if model in (None, "", *config.served_names):
        return config.defaults
    return config.presets.get(model, {}) if isinstance(model, str) else {}


def thinking_switch(config: Config, template_defaults: dict[str, Any] | None) -> dict[str, Any]:
    """Fields for every request, if the search for a reasoning parser has set `thinking` to false.

    vLLM turns a request's effort into `enable_thinking`. The parser obeys that, and such a template
    does not, so the answer would be taken for thoughts. As a preset, the switch follows the effort.
    """
    given = config.engine.get("default_chat_template_kwargs") or {}
    is_ours = "thinking" in (template_defaults or {}) and "thinking" not in given
    return {"chat_template_kwargs": {"thinking": False}} if is_ours else {}


def sets_thinking(fields: dict[str, Any]) -> bool | None:
    """Whether a preset turns thinking on, or None if it says nothing of it."""
    given = [value for name, value in _settings(fields).items() if name in _THINKING]
    return all(map(_turns_thinking_on, given)) if given else None


def fill_in(
    payload: dict[str, Any], fields: dict[str, Any], path: str, is_remote: bool = False
) -> dict[str, Any]:
    """Returns what it has added, as a chat spells it.

    Our vLLM takes a chat's names in Messages too, and either name for a chat's limit. A remote
    server may not.
    """
    settings = added = left_to_preset(payload, fields)
    if path.startswith("/v1/responses"):
        settings = {_IN_RESPONSES.get(k, k): _for_responses(k, v) for k, v in settings.items()}
    elif path.startswith("/v1/messages"):
        names = _IN_MESSAGES if is_remote else {}
        settings = {names.get(k, k): _for_messages(k, v) for k, v in settings.items()}
    elif is_remote and path == CHAT and "max_completion_tokens" in fields:
        settings = {_IN_NEWER_CHAT.get(k, k): v for k, v in settings.items()}
    for name, value in settings.items():
        outer, _, inner = name.partition(".")
        if not inner:
            payload[name] = value
        elif isinstance(own := payload.get(outer) or {}, dict):  # or else vLLM will refuse it
            payload[outer] = own | {inner: value}
    return added


def left_to_preset(payload: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    """The preset's settings on which the request is silent, as a chat spells them."""
    own, preset = _settings(payload), _settings(copy.deepcopy(fields))
    taken = set(own).union(*(group for group in (_FORMATS, _EFFORTS) if group & own.keys()))
    if asked := _THINKING & own.keys():
        thinks = all(_turns_thinking_on(own[name]) for name in asked)
        preset |= dict.fromkeys(_SWITCHES & preset.keys(), thinks)
        taken |= {x for x in _THINKING & preset.keys() if _turns_thinking_on(preset[x]) != thinks}
    return {name: value for name, value in preset.items() if name not in taken}


def _settings(body: dict[str, Any]) -> dict[str, Any]:
    """A null counts as left out: that is how several clients send what nobody has set."""
    flat = dict(body)
    for outer in _NESTED:
        if isinstance(body.get(outer), dict):
            flat |= {f"{outer}.{inner}": value for inner, value in flat.pop(outer).items()}
    return {_IN_CHAT.get(name, name): value for name, value in flat.items() if value is not None}


def _turns_thinking_on(value: object) -> bool:
    return value not in (False, "none", {"type": "disabled"})


def _for_responses(name: str, value: Any) -> Any:
    """A Response has {"type": T, ...} where a chat has {"type": T, T: {...}}."""
    if name == "tools" and isinstance(value, list):
        return [_for_responses("tool_choice", tool) for tool in value]
    if name in ("tool_choice", "response_format") and isinstance(value, dict):
        return value | value.pop(value.get("type"), {})
    return value


def _for_messages(name: str, value: Any) -> Any:
    if name == "stop" and isinstance(value, str):
        return [value]
    if name == "tools" and isinstance(value, list):
        functions = (tool.get("function", tool) for tool in value)
        return [{"input_schema": each.get("parameters", {}), **each} for each in functions]
    if name == "tool_choice" and isinstance(value, str):
        return {"type": "any" if value == "required" else value}
    if name == "tool_choice" and "function" in value:
        return {"type": "tool", **value["function"]}
    return value
