"""What a preset adds to a request, in each API's spelling."""

import pytest

from tsvllm.config import Config
from tsvllm.worker.pipeline.presets import fill_in, thinking_switch

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
ON, OFF = ({"chat_template_kwargs": {"enable_thinking": state}} for state in (True, False))
HIGH = {"reasoning_effort": "high"}
SCHEMA = {"name": "a", "schema": {}}
JSON = {"response_format": {"type": "json_schema", "json_schema": SCHEMA}}
FUNCTION = {"name": "f", "parameters": {"type": "object"}}
TOOLS = {"tools": [{"type": "function", "function": FUNCTION}], "tool_choice": "required"}


@pytest.mark.parametrize(
    ("path", "preset", "own", "added"),
    [
        (CHAT, OFF, HIGH, ON),
        (CHAT, OFF, {"chat_template_kwargs": {"enable_thinking": None}}, OFF),
        (CHAT, ON | HIGH, {"reasoning_effort": "none"}, OFF),
        (CHAT, HIGH, OFF, {}),
        (CHAT, HIGH, ON, HIGH),
        (CHAT, HIGH, {"chat_template_kwargs": {"reasoning_effort": "low"}}, {}),
        (CHAT, {"reasoning": {"effort": "high"}}, {}, HIGH),
        (CHAT, JSON, {"structured_outputs": {"choice": ["a"]}}, {}),
        (CHAT, {"stop": ["a"]}, {"stop": []}, {}),
        (CHAT, OFF, {"chat_template_kwargs": 5}, {}),
        (MESSAGES, OFF, {"thinking": {"type": "enabled", "budget_tokens": 1024}}, ON),
        (MESSAGES, ON | HIGH, {"thinking": {"type": "disabled"}}, OFF),
        (MESSAGES, {"stop": ["a"]}, {"stop_sequences": ["b"]}, {}),
        (RESPONSES, JSON, {}, {"text": {"format": {"type": "json_schema", **SCHEMA}}}),
        (RESPONSES, JSON, {"text": {"format": {"type": "text"}}}, {}),
        (RESPONSES, TOOLS, {}, TOOLS | {"tools": [{"type": "function", **FUNCTION}]}),
        (
            *(RESPONSES, HIGH, {"reasoning": {"summary": "auto"}}),
            {"reasoning": {"summary": "auto", "effort": "high"}},
        ),
        (
            *(MESSAGES, TOOLS, {}),
            {
                "tools": [FUNCTION | {"input_schema": {"type": "object"}}],
                "tool_choice": {"type": "any"},
            },
        ),
    ],
)
def test_the_request_wins_and_the_rest_is_in_the_routes_spelling(path, preset, own, added):
    body = dict(own)
    fill_in(body, preset, path)
    assert body == own | added


def test_a_switch_that_vllm_does_not_set_follows_the_effort_unless_the_user_has_set_it():
    found = {"thinking": False}
    fill_in(body := dict(HIGH), thinking_switch(Config({"model": "m"}), found), CHAT)
    assert body == HIGH | {"chat_template_kwargs": {"thinking": True}}
    assert not thinking_switch(Config({"model": "m", "default_chat_template_kwargs": found}), found)
    assert not thinking_switch(Config({"model": "m"}), {"enable_thinking": False})
