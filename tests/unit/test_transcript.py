"""Replaying an agent's recorded session."""

import json
import sys
from pathlib import Path

import pytest

from fake_openai import FakeOpenAI
from tsvllm.cli import main
from tsvllm.errors import ConfigError
from tsvllm.measure.load.transcript import read_transcript

CALL = {"id": "1", "type": "function", "function": {"name": "read", "arguments": '{"path": "a"}'}}
OPENAI = [
    {"role": "user", "content": "Mend a"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "x = 1", "tool_call_id": "1"},
    {"role": "assistant", "content": "Done"},
]
RESULT = [{"type": "text", "text": "x = 1"}]


def in_parts(call, result):
    """As agents write their sessions: each message in an event, among other events."""
    thought = {"type": "thinking", "thinking": "Hm"}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Mend a"}]},
        {"role": "assistant", "content": [thought]},
        {"role": "assistant", "content": [{"id": "1", "name": "read"} | call]},
        result,
        OPENAI[-1],
    ]
    return [{"type": "session"}, *({"type": "message", "message": each} for each in messages)]


def write(records):
    Path("t.jsonl").write_text("\n".join(map(json.dumps, records)))
    return Path("t.jsonl")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib", None)  # charts take seconds


@pytest.mark.parametrize(
    "records",
    [
        OPENAI,
        [OPENAI],
        [{"messages": OPENAI}],
        in_parts(
            {"type": "tool_use", "input": {"path": "a"}},
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "1", "content": RESULT}],
            },
        ),
        in_parts(
            {"type": "toolCall", "arguments": {"path": "a"}},
            {"role": "toolResult", "toolCallId": "1", "content": RESULT},
        ),
    ],
)
def test_each_form_gives_the_chat_before_each_reply(records):
    prompts, fields = read_transcript(write(records))
    assert [prompt.content for prompt in prompts] == [OPENAI[:1], OPENAI[:3]]
    assert [tool["function"]["name"] for tool in fields["tools"]] == ["read"]


@pytest.mark.parametrize(
    ("records", "problem"),
    [
        (OPENAI[:1], "no assistant replies"),
        ([*OPENAI, 5], "t.jsonl:5: each line"),
        ([{"role": "user", "content": [{"type": "tool_use"}]}], "t.jsonl:1: each line"),
        ([OPENAI[0], {"role": "assistant", "tool_calls": [{}]}], "t.jsonl:2: each line"),
    ],
)
def test_a_wrong_file_is_named(records, problem):
    with pytest.raises(ConfigError, match=problem):
        read_transcript(write(records))


def test_the_turns_that_fit_go_in_order_and_drafts_count_as_tokens_of_a_step(capsys):
    class Drafting(FakeOpenAI):
        max_model_len = 300

        def metrics(self):
            made = 6 * len(self.requests)
            return {"generation_tokens": made, "spec_decode_num_accepted_tokens": made * 2 / 3}

    write([*OPENAI, {"role": "user", "content": "word " * 300}, OPENAI[-1]])
    with Drafting() as server:
        command = f"bench --url {server.url} --transcript t.jsonl --output-len 6 --warmup 0"
        assert main(command.split()) == 0
    assert [request["messages"] for request in server.requests] == [OPENAI[:1], OPENAI[:3]]
    assert len({request["cache_salt"] for request in server.requests}) == 1
    assert not any("ignore_eos" in request for request in server.requests)
    assert "tokens/step 3.00" in capsys.readouterr().err
