"""What a request is charged, where its time went, and what a preset adds to it."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from servers import Server, connect, endless, events, wait_for, wait_for_metric, write_config

TEXT = {"prompt": "Once upon", "max_tokens": 9, "temperature": 0, "ignore_eos": True}
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
TEMPLATE = "{{ mood }} {{ name }} {{ messages[0].content }}"
TEMPLATE += "{% if enable_thinking %} Think.{% endif %}"
BRIEF = {"max_completion_tokens": 3, "ignore_eos": True, "chat_template_kwargs": {"mood": "calm"}}
PLACES = 4


@pytest.fixture(scope="module")
def server(tmp_path_factory, long_model):
    folder = tmp_path_factory.mktemp("accounts")
    handler = {"access_log": True, "chat_template": TEMPLATE, "presets": {"brief": BRIEF}}
    handler["presets"] |= {"plain": {"chat_template_kwargs": {"enable_thinking": False}}}
    handler["presets"] |= {"deep": {"reasoning_effort": "high"}}
    handler["presets"] |= {"terse": {"structured_outputs": {"choice": ["Yes. No"]}, "stop": "."}}
    handler["defaults"] = {"max_tokens": 5, "ignore_eos": True}
    config = write_config(folder / "tiny.yaml", long_model, handler=handler, max_num_seqs=PLACES)
    with Server(folder, config, "--api-key", "secret", key="secret") as server:
        yield server.wait_ready()


def charged(server):
    return [server.metric("tsvllm_key_tokens_total", kind=kind) for kind in ("prompt", "output")]


def logged(server, request_id):
    line = wait_for(lambda: re.search(f"access id={request_id} .*", server.log))[0]
    return {name: float(value) for name, value in re.findall(r"(\w+)=(\d+(?:\.\d)?)(?!\S)", line)}


def assert_charged_as_it_says(server, path, body):
    before = charged(server)
    reply = server.post(path, body).raise_for_status()
    usage = (list(events(reply))[-2] if body.get("stream") else reply.json())["usage"]
    said = [usage["prompt_tokens"], usage["completion_tokens"]]
    assert [now - earlier for now, earlier in zip(charged(server), before, strict=True)] == said
    line = logged(server, reply.headers["x-request-id"])
    assert [line["prompt"], line["output"]] == said
    return said


@pytest.mark.parametrize("stream", [{}, STREAM], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", TEXT),
        ("/v1/completions", TEXT | {"ignore_eos": False, "logit_bias": {"2": 100}}),
        ("/v1/completions", TEXT | {"prompt": ["a b", "a b", "a b c"], "n": 3, "temperature": 1}),
        ("/v1/chat/completions", CHAT | {"n": 2}),
    ],
    ids=["plain", "ends by itself", "prompts and n", "chat and n"],
)
def test_a_key_is_charged_what_its_reply_says(server, path, body, stream):
    assert_charged_as_it_says(server, path, body | stream)


def test_tokens_that_the_engine_makes_after_a_stop_string_are_free(server):
    pieces = server.complete(**TEXT, logprobs=0).json()["choices"][0]["logprobs"]["tokens"]
    body = TEXT | {"max_tokens": 500, "stop": ["".join(pieces[:3])]}
    assert assert_charged_as_it_says(server, "/v1/completions", body) == [2, 3]


def test_a_client_that_hangs_up_on_a_whole_reply_pays_for_what_was_made(server):
    before = charged(server)
    with connect(server, endless()):
        wait_for(lambda: charged(server)[1] > before[1])
    line = wait_for(lambda: re.search(r"access id=(\S+) status=499", server.log))
    wait_for_metric(server, "tsvllm_in_flight", 0)
    assert 0 < logged(server, line[1])["output"] <= charged(server)[1] - before[1]
    assert charged(server)[0] == before[0] + 1


def test_the_log_tells_a_wait_in_the_queue_from_a_long_output(server):
    with ThreadPoolExecutor(1) as pool, ExitStack() as full_engine:
        streams = [
            full_engine.enter_context(server.stream("/v1/completions", endless()))
            for _ in range(PLACES)
        ]
        queued = pool.submit(server.complete, max_tokens=1)
        wait_for(lambda: server.get("/load").json() == {"server_load": PLACES + 1})
        made = server.metric("vllm:generation_tokens_total")
        wait_for(lambda: server.metric("vllm:generation_tokens_total") > made + 100 * PLACES)
    for reply, longest in ((queued.result(), "queue_ms"), (streams[0], "output_ms")):
        line = logged(server, reply.headers["x-request-id"])
        parts = {name: value for name, value in line.items() if name.endswith("_ms")}
        assert max(parts, key=parts.get) == longest
        assert sum(parts.values()) == pytest.approx(line["ms"], abs=1)


def test_a_preset_is_listed_as_its_model_is(server):
    model, *presets = server.get("/v1/models").json()["data"]
    [preset] = (each for each in presets if each["id"] == "brief")
    assert (model["id"], preset["id"]) == ("tiny", "brief")
    assert (preset["root"], preset["max_model_len"]) == (model["root"], model["max_model_len"])


@pytest.mark.parametrize(
    ("fields", "name", "length"),
    [
        ({"model": "brief"}, "brief", 3),
        ({"model": "brief", "max_tokens": None}, "brief", 3),
        ({"model": "brief", "max_tokens": 7}, "brief", 7),
        ({"model": "brief", "logprobs": True}, "brief", 3),
        ({"model": "tiny"}, "tiny", 5),
        ({"max_completion_tokens": 2}, "tiny", 2),
    ],
)
def test_a_request_gets_the_fields_that_it_leaves_out(server, fields, name, length):
    reply = server.post("/v1/chat/completions", CHAT | fields).json()
    assert (reply["model"], reply["usage"]["completion_tokens"]) == (name, length)
    *chunks, _ = events(server.post("/v1/chat/completions", CHAT | fields | STREAM))
    assert {chunk["model"] for chunk in chunks} == {name}
    assert chunks[-1]["usage"]["completion_tokens"] == length


def test_a_preset_holds_on_the_other_routes(server):
    response = server.post("/v1/responses", {"model": "brief", "input": "Hi"}).json()
    assert (response["model"], response["usage"]["output_tokens"]) == ("brief", 3)
    message = server.post("/v1/messages", CHAT | {"model": "brief", "max_tokens": 2}).json()
    assert (message["model"], message["usage"]["output_tokens"]) == ("brief", 2)
    body = CHAT | {"model": "brief", "chat_template_kwargs": {"name": "Ann"}}
    tokens = server.post("/tokenize", body).json()["tokens"]
    assert server.post("/detokenize", {"tokens": tokens}).json()["prompt"] == "calm Ann Hi"


ROUTES = {
    "/v1/chat/completions": (CHAT, {"reasoning_effort": "high"}),
    "/v1/responses": ({"input": "Hi"}, {"reasoning": {"effort": "high"}}),
    "/v1/messages": (CHAT | {"max_tokens": 9}, {"output_config": {"effort": "high"}}),
}


@pytest.mark.parametrize("path", ROUTES)
def test_a_preset_means_the_same_on_each_route_and_the_request_wins(server, path):
    def prompt_tokens(model, **fields):
        before = charged(server)[0]
        server.post(path, body | {"model": model, "max_tokens": 1} | fields).raise_for_status()
        return charged(server)[0] - before

    body, effort = ROUTES[path]
    body |= {"max_output_tokens": 9}
    without, thinking = prompt_tokens("plain"), prompt_tokens("deep")
    assert without < thinking == prompt_tokens("plain", **effort)
    assert prompt_tokens("deep", chat_template_kwargs={"enable_thinking": False}) == without
    assert '"Yes"' in server.post(path, body | {"model": "terse"}).text


def test_a_preset_holds_on_tritons_route(server):
    def generate(model, **body):
        body |= {"messages": json.dumps(CHAT["messages"]), "return_num_input_tokens": True}
        return server.post(f"/v2/models/{model}/generate", body).json()

    assert generate("terse")["text_output"] == "Yes"
    assert generate("terse", stop="N")["text_output"] == "Yes. "
    assert generate("deep")["num_input_tokens"] > generate("plain")["num_input_tokens"]


@pytest.mark.parametrize("fields", [{"tools": []}, {"tools": [], "tool_choice": {"type": "auto"}}])
def test_an_empty_list_of_tools_needs_no_parser(server, fields):
    body = CHAT | {"model": "tiny", "max_tokens": 2} | fields
    for path in ("/v1/messages", "/v1/messages/count_tokens"):
        assert server.post(path, body).status_code == 200
