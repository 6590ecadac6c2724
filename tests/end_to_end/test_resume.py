"""Kills a real engine in the middle of replies, which must come out as if nothing had happened."""

import base64
import io
import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import psutil
import pytest
from PIL import Image

import grpc_client
from models import make_adapter, make_tiny_vision_model
from parity import comparable
from quick_start.engine_faults import POISON
from servers import (
    ROOT,
    Server,
    alive,
    assert_all_end,
    connect,
    endless,
    wait_for,
    wait_for_metric,
    write_config,
)

STALL_S = 12
KEYS = ["first-key", "second-key"]
TEXT = {"prompt": "Once upon", "max_tokens": 40, "temperature": 0, "ignore_eos": True}
CHAT = {"messages": [{"role": "user", "content": "안녕"}], "max_tokens": 40, "temperature": 0}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
# Three tokens are all but forced, so only the penalties decide among them.
FEW_TOKENS = {"logit_bias": {"500": 60, "501": 60, "502": 60}}
SCHEMA = {"type": "object", "additionalProperties": False, "required": ["words"]}
SCHEMA["properties"] = {"words": {"enum": ["one two three four five six seven eight nine ten"]}}
TOOL = {"type": "function", "function": {"name": "count", "parameters": SCHEMA}}
CALL = {"name": "count", "arguments": {"words": "one two three four five six seven eight"}}


@pytest.fixture(scope="module")
def server(tmp_path_factory, long_model):
    folder = tmp_path_factory.mktemp("resume")
    handler = {"limits": {"engine_stall_s": STALL_S}, "access_log": True}
    handler["entry"] = str(ROOT / "tests" / "support" / "resume_hooks.py")
    handler["adapters"] = {"odd": str(make_adapter(folder / "adapter", width=64, layers=1))}
    options = {"enable_auto_tool_choice": True, "tool_call_parser": "hermes", "dtype": "bfloat16"}
    options["structured_outputs_config"] = {"backend": "xgrammar", "disable_any_whitespace": True}
    config = write_config(folder / "tiny.yaml", long_model, handler=handler, **options)
    env = {"TSVLLM_TEST_FAULTS": str(folder), "VLLM_API_KEY": ",".join(KEYS)}
    with Server(folder, config, env=env, key=KEYS[0]) as server:
        yield server


@pytest.fixture(autouse=True)
def _ready(request):
    if "server" in request.fixturenames:
        request.getfixturevalue("server").wait_ready()


@contextmanager
def killed_at(server, *token_counts):
    before = server.metric("tsvllm_engine_rebuilds_total")
    for count in token_counts:
        (server.folder / f"kill-{count}").touch()
    yield
    assert server.metric("tsvllm_engine_rebuilds_total") == before + len(token_counts)


def assert_a_kill_changes_nothing(server, path, body, at=(8,)):
    undisturbed = comparable(server.post(path, body))
    assert undisturbed.status == 200, undisturbed
    with killed_at(server, *at):
        assert comparable(server.post(path, body)) == undisturbed
    return undisturbed.body


CASES = {
    "equal and overlapping prompts": (
        "/v1/completions",
        TEXT | STREAM | {"prompt": ["word " * 120] * 2 + ["word " * 130], "max_tokens": 200},
    ),
    "max_tokens and usage": ("/v1/completions", TEXT | STREAM),
    "min_tokens": (
        "/v1/completions",
        TEXT | {"ignore_eos": False, "min_tokens": 20, "logit_bias": {"2": 100}},
    ),
    "penalties": (
        "/v1/chat/completions",
        CHAT | STREAM | FEW_TOKENS | {"frequency_penalty": 2, "presence_penalty": 1},
    ),
    "a seed and n": ("/v1/completions", TEXT | STREAM | {"n": 3, "temperature": 1, "seed": 5}),
    "an adapter": ("/v1/completions", TEXT | {"model": "odd"}),
    "a JSON schema": (
        "/v1/chat/completions",
        CHAT | {"max_tokens": 99, "structured_outputs": {"json": SCHEMA}},
    ),
    "Anthropic's route": ("/v1/messages", CHAT | {"model": "tiny", "stream": True}),
    "Responses": ("/v1/responses", {"input": "Hi", "max_output_tokens": 40, "temperature": 0}),
    "Triton's route": (
        "/v2/models/tiny/generate",
        {"text_input": "Hi", "max_tokens": 40, "temperature": 0},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_reply_is_the_same_after_a_kill(server, case):
    late = "overlapping" in case  # so that a whole block of the reply is in the prefix cache
    assert_a_kill_changes_nothing(server, *CASES[case], at=[150 if late else 8])


def test_logprobs_of_the_prompt_and_the_reply_come_once(server):
    def logprobs():
        return server.complete(**TEXT, logprobs=1, echo=True).json()["choices"][0]["logprobs"]

    undisturbed = logprobs()
    with killed_at(server, 8):
        resumed = logprobs()
    assert resumed["tokens"] == undisturbed["tokens"]
    assert resumed["token_logprobs"] == pytest.approx(undisturbed["token_logprobs"], abs=0.1)


def test_a_stop_string_that_spans_the_kill(server):
    pieces = server.complete(**TEXT, logprobs=0).json()["choices"][0]["logprobs"]["tokens"]
    body = TEXT | STREAM | {"stop": ["".join(pieces[4:14])]}
    reply = assert_a_kill_changes_nothing(server, "/v1/completions", body)
    assert reply["choice 0"]["choices"]["text"] == "".join(pieces[:4])


def test_a_half_written_tool_call(server):
    written = f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"
    body = CHAT | STREAM | {"tools": [TOOL], "max_tokens": 200}
    body["structured_outputs"] = {"choice": [written]}
    reply = assert_a_kill_changes_nothing(server, "/v1/chat/completions", body, at=[30])
    [call] = reply["choice 0"]["choices"]["delta"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == CALL["arguments"]


def test_two_kills_in_one_reply_and_grpc(server):
    def ask():
        return json.loads(grpc_client.predict(server.grpc_port, "tiny", TEXT, KEYS[0]))["choices"]

    undisturbed = ask()
    with killed_at(server, 5, 25):
        assert ask() == undisturbed


def test_a_client_cannot_pose_as_resumed(server):
    forged = TEXT | {"vllm_xargs": {"tsvllm_resumed_tokens": [5, 6, 7]}}
    assert server.complete(**forged).json()["choices"] == server.complete(**TEXT).json()["choices"]


def test_a_kill_during_the_rebuild_while_new_requests_wait_and_one_leaves(server):
    undisturbed = comparable(server.complete(**TEXT))
    first, held = server.engine, server.metric("tsvllm_held_total")
    (server.folder / "hold").touch()
    with ThreadPoolExecutor(2) as pool, killed_at(server, 8):
        open_at_the_kill = pool.submit(server.complete, **TEXT)
        [second] = wait_for(lambda: set(server.engines) - {first})
        assert server.health() == 503
        with connect(server, TEXT | STREAM) as waiting, connect(server, endless()):
            new = pool.submit(server.complete, **TEXT)
            wait_for_metric(server, "tsvllm_held_total", held + 3)
            with waiting.makefile("rb") as said:
                assert next(line for line in said if line.startswith(b":"))
        wait_for_metric(server, "tsvllm_in_flight", 2)
        second.kill()
        (server.folder / "hold").unlink()
        assert comparable(open_at_the_kill.result()) == comparable(new.result()) == undisturbed
    assert server.metric("tsvllm_pause_seconds_count") > 0


def test_a_frozen_engine_is_noticed_with_no_request_and_a_slow_hook_is_no_stall(server):
    engine = server.engine
    assert server.complete(user=f"block {STALL_S + 2}").status_code == 200
    assert server.engine == engine
    engine.suspend()
    assert_all_end([engine])
    assert f"no progress for {STALL_S} s" in server.log
    assert server.complete().status_code == 200


def test_a_request_that_kills_engines_alone_is_refused(server):
    before = server.metric("tsvllm_engine_rebuilds_total")
    poison = {"prompt": "a private matter", "max_tokens": POISON}
    with ExitStack() as stack:
        replies = [stack.enter_context(server.stream("/v1/completions", endless())) for _ in "ab"]
        refused = server.complete(**poison)
        assert (refused.status_code, refused.headers["x-should-retry"]) == (500, "false")
        assert "crash" in refused.json()["error"]["message"]
        made = server.wait_ready().metric("vllm:generation_tokens_total")
        wait_for(lambda: server.metric("vllm:generation_tokens_total") > made + 20)
        assert server.metric("tsvllm_in_flight") == len(replies)
    assert server.complete(**poison).status_code == 500
    assert server.complete().status_code == 200
    assert server.metric("tsvllm_engine_rebuilds_total") == before + 3
    assert f"request {refused.headers['x-request-id']} kills the engine" in server.log
    assert "ValueError: poisoned" in server.log
    found = server.get("/ui/api/requests", params={"id": refused.headers["x-request-id"]})
    [row] = found.json()["rows"]
    assert (row["status"], row["error"]) == (500, refused.json()["error"]["message"])


def test_a_rebuild_spares_a_hooks_subprocess_and_needs_no_thread_of_its_pool(server):
    child = psutil.Process(int(server.complete(user="subprocess").json()["error"]["message"]))
    try:
        with killed_at(server, 8):
            assert server.complete(**TEXT, user="fill the pool").status_code == 200
        assert alive(child)
    finally:
        server.worker.kill()  # its pool is full for good
        assert_all_end([child])


def test_a_reply_that_outlives_its_engine_is_charged_once_and_its_pause_is_logged(server):
    with killed_at(server, 8):
        reply = server.post("/v1/completions", TEXT, headers={"authorization": f"Bearer {KEYS[1]}"})
    for kind, count in (("prompt", 2), ("output", 40)):
        assert server.metric("tsvllm_key_tokens_total", key="api-key-2", kind=kind) == count
    fields = r"key=api-key-2 prompt=2 cached=0 output=40 model_wait_ms=(\S+)"
    line = wait_for(lambda: re.search(f"{reply.headers['x-request-id']} .* {fields}", server.log))
    assert float(line[1]) > 0


def test_a_crash_that_resuming_causes_turns_it_off_and_blames_no_request(server):
    """This comes last on its server, whose worker resumes nothing afterwards."""
    body = TEXT | STREAM | {"n": 2, "temperature": 1, "seed": 5}
    undisturbed = comparable(server.post("/v1/completions", body))
    blamed = server.log.count("kills the engine")
    (server.folder / "no-resuming").touch()
    (server.folder / "kill-8").touch()
    assert comparable(server.post("/v1/completions", body)) == undisturbed
    assert "resume is off: a request crashed the engine when resumed" in server.log
    assert server.log.count("kills the engine") == blamed
    assert_a_kill_changes_nothing(server, "/v1/completions", body)
    (server.folder / "kill-8").touch()
    assert server.complete(**TEXT | {"temperature": 1}).status_code == 503


def test_an_image_and_a_standby(tmp_path):
    """The image has been seen before the kill, so vLLM by itself would send only its hash."""
    picture = io.BytesIO()
    Image.new("RGB", (32, 32), "red").save(picture, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    body = CHAT | {"messages": [{"role": "user", "content": content}], "ignore_eos": True}
    model = make_tiny_vision_model(tmp_path / "model")
    config = write_config(tmp_path / "c.yaml", model, handler={"standby": True})
    with Server(tmp_path, config, env={"TSVLLM_TEST_FAULTS": str(tmp_path)}) as server:
        for _ in range(2):
            wait_for(lambda: server.wait_ready().describe("tiny")["standby"] == "ready")
            engines = server.engines
            assert len(engines) == 2
            assert_a_kill_changes_nothing(server, "/v1/chat/completions", body)
            [standby] = filter(alive, engines)
            assert standby == min(server.engines, key=lambda p: p.create_time())
        assert "rebuild" not in server.log


def test_an_embedding_runs_again(tmp_path, tiny_model):
    options = {"runner": "pooling", "convert": "embed"}
    config = write_config(tmp_path / "c.yaml", tiny_model, **options)
    with Server(tmp_path, config, env={"TSVLLM_TEST_FAULTS": str(tmp_path)}) as server:
        body = {"input": ["a cat", "a car"]}
        assert_a_kill_changes_nothing(server.wait_ready(), "/v1/embeddings", body, at=[0])
