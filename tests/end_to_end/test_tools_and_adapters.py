"""Tools and thoughts with no flags, and adapters that never answer for one another."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from chat_templates import TEMPLATES
from models import make_adapter, make_thinking_model
from parity import comparable
from servers import Server, endless, events, write_config

SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Seoul"]}}, "required": ["city"]}
TOOL = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Seoul"}}\n</tool_call>'
# The grammar makes the tiny model say what a trained one would.
SAYS_CALL = {"structured_outputs": {"choice": [CALL]}, "temperature": 0}
CHAT = {"messages": [{"role": "user", "content": "Weather?"}], "max_tokens": 99} | SAYS_CALL
CHAT |= {"model": "tiny"}


@pytest.fixture(scope="module")
def server(tmp_path_factory, long_model):
    folder = tmp_path_factory.mktemp("tools")
    handler = {"adapters": {"odd": str(make_adapter(folder / "odd", width=64, layers=1))}}
    template = str(TEMPLATES / "qwen2_5.jinja")
    config = write_config(
        folder / "tiny.yaml", long_model, handler=handler, chat_template=template, dtype="bfloat16"
    )
    env = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    thinker = make_thinking_model(folder / "thinker")
    template = str(TEMPLATES / "qwen3.jinja")
    thinker = write_config(folder / "thinker.yaml", thinker, "thinker", chat_template=template)
    with Server(folder, config, thinker, env=env) as server:
        yield server.wait_ready()


def message(server, **fields):
    reply = server.post("/v1/chat/completions", CHAT | fields)
    assert reply.status_code == 200, reply.text
    [choice] = comparable(reply).body.get("choices") or [
        comparable(reply).body["choice 0"]["choices"]
    ]
    return choice.get("message") or choice["delta"]


def test_the_first_requests_with_tools_find_the_parser_and_take_the_fast_path(server):
    before = server.metric("tsvllm_fast_path_requests_total")
    kinds = [{"stream": stream, "model": name} for stream in (0, 1) for name in ("tiny", "odd")]
    with ThreadPoolExecutor(len(kinds)) as pool:
        for reply in pool.map(lambda kind: message(server, tools=[TOOL], **kind), kinds):
            [call] = reply["tool_calls"]
            assert call["function"] == {"name": "weather", "arguments": '{"city": "Seoul"}'}
    assert server.metric("tsvllm_fast_path_requests_total") == before + len(kinds)
    assert server.log.count("the tool parser is 'hermes'") == 1


@pytest.mark.parametrize("fields", [{}, {"tools": [TOOL], "tool_choice": "none"}])
@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_needs_no_parser_meets_none(server, fields, stream):
    reply = message(server, stream=stream, **fields)
    assert reply["content"] == CALL and not reply.get("tool_calls")


def test_anthropics_api_and_stored_responses_have_the_parser_too(server):
    body = {"model": "tiny", "max_tokens": 99, "messages": CHAT["messages"], "temperature": 0}
    body["tools"] = [{"name": "weather", "input_schema": SCHEMA}]
    for fields in ({}, {"tool_choice": None}, {"tools": []}, {"tools": None}):
        for path in ("/v1/messages", "/v1/messages/count_tokens"):
            assert server.post(path, body | fields).status_code == 200, fields
    body = {"input": "Weather?", "tools": [{"type": "function", **TOOL["function"]}]} | SAYS_CALL
    response = server.post("/v1/responses", body | {"model": "tiny"}).json()
    [call] = (each for each in response["output"] if each["type"] == "function_call")
    assert json.loads(call["arguments"]) == {"city": "Seoul"}
    assert server.get(f"/v1/responses/{response['id']}").json()["output"] == response["output"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_chats_thoughts_come_apart_from_its_answer(server, stream):
    def said(**fields):
        reply = message(server, model="thinker", stream=stream, **fields)
        return reply.get("reasoning"), reply["content"]

    before = server.metric("tsvllm_fast_path_requests_total")
    assert said(structured_outputs=None) == ("So", "Yes")
    assert said(structured_outputs=None, reasoning_effort="none") == (None, "Yes")
    assert said(structured_outputs={"choice": ["No"]}) == ("So", "No")
    assert server.metric("tsvllm_fast_path_requests_total") == before + 3
    assert server.log.count("the reasoning parser is") == 1


def test_responses_and_messages_have_the_thoughts_in_their_own_fields(server):
    body = {"model": "thinker", "temperature": 0}
    thought, answer = server.post("/v1/responses", body | {"input": "Well?"}).json()["output"]
    assert thought["type"] == "reasoning"
    assert [each["content"][0]["text"] for each in (thought, answer)] == ["So", "Yes"]
    body |= {"messages": CHAT["messages"], "max_tokens": 9}
    thought, answer = server.post("/v1/messages", body).json()["content"]
    assert (thought["thinking"], answer["text"]) == ("So", "Yes")


def test_a_completions_grammar_waits_for_no_thoughts(server):
    assert text(server, model="thinker", structured_outputs={"choice": ["No"]}) == "No"


def text(server, **fields):
    reply = server.complete(max_tokens=16, **fields)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]["text"]


def test_the_base_model_keeps_its_answer_beside_an_adapter(server):
    alone = text(server, model="tiny")
    assert alone != text(server, model="odd")
    with server.stream("/v1/completions", endless(model="odd")) as stream:
        running = events(stream)
        next(running)
        assert text(server, model="tiny") == alone


@pytest.mark.parametrize("in_place", [False, True])
def test_new_weights_in_an_adapters_folder_meet_no_old_cache(server, tmp_path, in_place):
    def load(name, **more):
        body = {"lora_name": name, "lora_path": str(tmp_path / "adapter"), **more}
        body["model"] = "tiny"
        server.post("/v1/load_lora_adapter", body).raise_for_status()

    def cached_tokens():
        usage = server.complete(model=name, prompt=list(range(300, 900))).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    name = f"changing-{in_place}"
    make_adapter(tmp_path / "adapter", width=64, layers=1, seed=1)
    load(name)
    assert cached_tokens() == 0 < cached_tokens()
    if not in_place:
        server.post(
            "/v1/unload_lora_adapter", {"lora_name": name, "model": "tiny"}
        ).raise_for_status()
    shutil.rmtree(tmp_path / "adapter")
    make_adapter(tmp_path / "adapter", width=64, layers=1, seed=2)
    load(name, load_inplace=in_place)
    assert cached_tokens() == 0 < cached_tokens()
