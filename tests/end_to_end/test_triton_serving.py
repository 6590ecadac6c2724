"""Triton's protocol on our server, and both exported forms on a real Triton, with real vLLM."""

import json
import queue
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager

import httpx
import numpy as np
import pytest
import tritonclient.grpc as grpc

import generate_client
from generate_client import ASK_EXTRAS, KOREAN, events, generate, joined, post, sampling
from models import make_adapter
from servers import (
    PATIENCE_S,
    assert_all_end,
    dropping_endless_requests,
    wait_for,
    write_config,
)
from triton_server import Triton
from tsvllm.cli import main

PROMPT = {"text_input": "Once upon a time"}
# Minutes of work, in more sequences than the exported engines run at once.
ENDLESS = PROMPT | sampling(n=32, max_tokens=30000, ignore_eos=True)
MAX_IN_FLIGHT = 8
TIME_LIMIT_S = 20
# Added to the exported postprocessing, so that a test can keep its steps waiting.
PAUSABLE = """
import os, time
def execute(self, requests, execute=TritonPythonModel.execute):
    while os.path.exists("paused"):
        time.sleep(0.05)
    return execute(self, requests)
TritonPythonModel.execute = execute
"""
everywhere = pytest.mark.parametrize("target", ["torchserve", "python", "ensemble"], indirect=True)


@pytest.fixture(scope="module")
def running_triton(long_model, tmp_path_factory):
    """Gives a function that gives the server, and starts it anew if a test has ended it."""
    folder = tmp_path_factory.mktemp("triton")
    make_adapter(folder / "adapter", width=64, layers=1)
    engine = {"max_num_seqs": 16, "enable_log_requests": True}
    handlers = {
        "python": {"adapters": {"odd": "adapter"}, "limits": {"max_in_flight": MAX_IN_FLIGHT}},
        "ensemble": {"limits": {"request_timeout_s": TIME_LIMIT_S}},
    }
    for form, handler in handlers.items():
        config = write_config(folder / f"{form}.yaml", long_model, handler=handler, **engine)
        export = ["triton", "export", str(config), str(folder / "repository")]
        assert main([*export, "--as", form, "--name", form]) == 0
    with (folder / "repository/ensemble_postprocess/1/model.py").open("a") as model:
        model.write(PAUSABLE)
    servers = []
    with ExitStack() as stack:

        def running():
            if not servers or servers[-1].process.poll() is not None:
                servers.append(stack.enter_context(Triton(folder)).wait_ready())
            return servers[-1]

        yield running


@pytest.fixture
def triton(running_triton):
    return running_triton()


@pytest.fixture
def target(request):
    """A server's address, and the model's name there."""
    if request.param == "torchserve":
        return request.getfixturevalue("tiny").url, "tiny"
    return request.getfixturevalue("triton").url, request.param


def openai(tiny, route, **body):
    return tiny.post(f"/v1/{route}", {"temperature": 0, **body}).json()["choices"][0]


def aborts(triton):
    return triton.output.count("Aborted request")


def timeouts(triton):
    return triton.output.count("limits.request_timeout_s")


def runs_of(triton, model):
    (stats,) = httpx.get(f"{triton.url}/v2/models/{model}/stats").json()["model_stats"]
    return stats["inference_count"]


@contextmanager
def open_stream(url, model, body):
    """Reads a stream's first event, and hangs up on leaving."""
    address = f"{url}/v2/models/{model}/generate_stream"
    with httpx.stream("POST", address, json=body | {"stream": True}, timeout=PATIENCE_S) as reply:
        lines = reply.iter_lines()
        assert "text_output" in next(lines)
        yield


@contextmanager
def paused_postprocessing(triton):
    (triton.folder / "paused").touch()
    try:
        yield
    finally:
        (triton.folder / "paused").unlink()


def test_one_client_script_gets_the_same_replies_from_triton_and_from_us(tiny, triton):
    def run(url, model):
        command = [sys.executable, "-X", "utf8", generate_client.__file__, url, model]
        return json.loads(subprocess.check_output(command))

    ours = run(tiny.url, "tiny")
    assert ours["ready"] == [True, True]
    assert ours["versions ready"] == [True, False]
    assert ours["korean, streamed"]["text_output"] == KOREAN
    assert (ours["plain"]["id"], ours["plain"]["model_version"]) == ("42", "1")
    assert run(triton.url, "python") == ours
    assert run(triton.url, "ensemble") == ours


@everywhere
def test_the_text_is_that_of_the_openai_routes(tiny, target):
    for prompt in ("Once upon a time", "한국어로 답하세요 😀"):
        text = openai(tiny, "completions", prompt=prompt, max_tokens=64)["text"]
        body = {"text_input": prompt, "temperature": 0, "max_tokens": 64}
        assert generate(*target, body)["text_output"] == prompt + text
        assert generate(*target, body | {"exclude_input_in_output": True})["text_output"] == text
        parts = events(*target, body | {"stream": True})
        assert len(parts) > 1
        assert joined(parts)["text_output"] == text
        assert {part["model_name"] for part in parts} == {target[1]}


@everywhere
def test_messages_go_through_the_chat_template(tiny, target):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    wanted = openai(tiny, "chat/completions", messages=chat, max_tokens=16)["message"]["content"]
    reply = generate(*target, {"messages": json.dumps(chat), "temperature": 0})
    assert reply["text_output"] == wanted


@everywhere
def test_korean_and_emoji_come_out_whole_in_concurrent_streams(target):
    def stream(text):
        forced = sampling(max_tokens=200, structured_outputs=json.dumps({"choice": [text]}))
        return joined(events(*target, PROMPT | forced | ASK_EXTRAS | {"stream": True}))

    texts = [f"{KOREAN[i:]}{KOREAN[:i]}" for i in range(4)]
    with ThreadPoolExecutor(len(texts)) as pool:
        replies = list(pool.map(stream, texts))
    assert [reply["text_output"] for reply in replies] == texts
    # More tokens than characters, so some characters were split.
    assert all(reply["num_output_tokens"] > len(KOREAN) + 1 for reply in replies)


@everywhere
@pytest.mark.parametrize("keep", [False, True])
def test_a_stop_string_across_two_tokens_cuts_the_text(tiny, target, keep):
    tokens = openai(tiny, "completions", prompt="Once", logprobs=0)["logprobs"]["tokens"]
    stop = tokens[3][-2:] + tokens[4][:2]
    options = {"stop": [stop], "include_stop_str_in_output": keep}
    wanted = openai(tiny, "completions", prompt="Once", **options)["text"]
    body = {"text_input": "Once", "stream": True} | sampling(temperature=0, **options)
    reply = joined(events(*target, body | ASK_EXTRAS))
    assert (reply["text_output"], reply["finish_reason"]) == (wanted, "stop")


@everywhere
def test_a_stop_token_is_left_out_of_the_text(tiny, target):
    ids = openai(tiny, "completions", prompt="Once", return_token_ids=True)["token_ids"]
    wanted = openai(tiny, "completions", prompt="Once", stop_token_ids=[ids[3]])["text"]
    body = {"text_input": "Once"} | sampling(temperature=0, stop_token_ids=[ids[3]])
    assert generate(*target, body)["text_output"] == "Once" + wanted


@everywhere
def test_logprobs_and_counts_are_deltas_that_add_up(tiny, target):
    wanted = openai(tiny, "completions", prompt="Once upon", max_tokens=30, logprobs=0)["logprobs"]
    body = {"text_input": "Once upon", "temperature": 0, "max_tokens": 30, "stream": True}
    body |= ASK_EXTRAS | {"return_logprobs": True, "return_cumulative_logprob": True}
    parts = events(*target, body | {"logprobs": 0})
    assert [part["finish_reason"] for part in parts] == ["None"] * (len(parts) - 1) + ["length"]
    assert (joined(parts)["num_input_tokens"], joined(parts)["num_output_tokens"]) == (2, 30)
    tokens = [x for part in parts for at in json.loads(part["logprobs"]) for x in at.values()]
    assert [token["decoded_token"] for token in tokens] == wanted["tokens"]
    assert [x["logprob"] for x in tokens] == pytest.approx(wanted["token_logprobs"], abs=1e-3)
    total = pytest.approx(sum(wanted["token_logprobs"]), abs=1e-2)
    assert parts[-1]["cumulative_logprob"] == total
    unasked = generate(*target, body | {"stream": False})
    assert (unasked["logprobs"], unasked["cumulative_logprob"]) == ("null", total)


@everywhere
def test_a_bad_request_gets_an_error_that_names_its_cause(target):
    for body, cause in (
        ({}, "text_input"),
        ({"text_input": ""}, "empty"),
        ({"text_input": "a " * 40000}, "maximum context length"),
        (PROMPT | {"temperature": -1}, "temperature"),
        (PROMPT | {"max_tokens": "many"}, "max_tokens"),
        (PROMPT | {"n": 129}, "limits.max_n"),
        (PROMPT | {"lora_name": "absent"}, "lora_name"),
        (PROMPT | {"image": "AAAA"}, "image"),
        (PROMPT | {"stream": True, "exclude_input_in_output": False}, "exclude_input_in_output"),
        (PROMPT | {"sampling_parameters": "{"}, "sampling_parameters"),
        (PROMPT | sampling(structured_outputs='{"regexp": "a"}'), "regexp"),
        (PROMPT | sampling(stop_token_ids=[10**9]), "stop_token_ids"),
    ):
        for action in ("generate", "generate_stream"):
            reply = post(*target, action, body)
            assert reply.status_code == 400
            assert cause in json.loads(reply.text.removeprefix("data: "))["error"]
    several = post(*target, "generate", PROMPT | {"stream": True, "max_tokens": 200})
    assert "exactly 1 response" in several.json()["error"]
    assert post(*target, "versions/2/generate", PROMPT).status_code == 404
    assert post(*target, "versions/1/generate", PROMPT).json()["model_version"] == "1"


def test_our_server_stops_generating_when_the_client_hangs_up(tiny):
    with dropping_endless_requests(tiny), open_stream(tiny.url, "tiny", ENDLESS):
        wait_for(lambda: tiny.metric("vllm:num_requests_running") > 0)


def test_the_python_form_serves_an_adapter(triton):
    body = PROMPT | {"temperature": 0}
    base, tuned = (generate(triton.url, "python", body | x) for x in ({}, {"lora_name": "odd"}))
    assert base["text_output"] != tuned["text_output"]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("form", ["python", "ensemble"])
def test_generation_stops_when_a_grpc_call_is_cancelled(triton, form, stream):
    def tensor(name, value):
        kind, dtype = ("BOOL", bool) if isinstance(value, bool) else ("BYTES", object)
        return grpc.InferInput(name, [1], kind).set_data_from_numpy(np.array([value], dtype))

    def added():
        return triton.output.count("Added request")

    timed_out = timeouts(triton)
    before, started, results = aborts(triton), added(), queue.Queue()
    with grpc.InferenceServerClient(triton.grpc) as client:
        client.start_stream(lambda result, error: results.put(result or error))
        inputs = [tensor(*item) for item in (ENDLESS | {"stream": stream}).items()]
        client.async_stream_infer(form, inputs)
        wait_for(lambda: added() > started)
        if stream:
            assert len(results.get(timeout=PATIENCE_S).as_numpy("text_output")) == 32
        client.stop_stream(cancel_requests=True)
    wait_for(lambda: aborts(triton) > before)
    assert generate(triton.url, form, PROMPT | ASK_EXTRAS)["num_output_tokens"] > 0
    assert timeouts(triton) == timed_out, "the time limit ended it"


def test_a_client_sees_nothing_of_an_ensembles_probes_for_cancellation(triton):
    for tokens in (250, 500, 1000, 2000, 4000):  # until a request lasts long enough for a probe
        before = runs_of(triton, "ensemble_postprocess")
        body = PROMPT | ASK_EXTRAS | sampling(max_tokens=tokens, ignore_eos=True)
        assert generate(triton.url, "ensemble", body)["num_output_tokens"] == tokens
        if runs_of(triton, "ensemble_postprocess") > before + 1:
            return
    pytest.fail("no probe was sent")


def test_an_ensemble_stops_generating_when_the_client_hangs_up(triton):
    before, timed_out = aborts(triton), timeouts(triton)
    with open_stream(triton.url, "ensemble", ENDLESS):
        pass
    wait_for(lambda: aborts(triton) > before)
    assert generate(triton.url, "ensemble", PROMPT | ASK_EXTRAS)["num_output_tokens"] > 0
    assert timeouts(triton) == timed_out, "the time limit ended it"


def test_the_python_form_limits_requests_and_frees_those_that_hang_up(triton):
    before = aborts(triton)
    with ExitStack() as streams:
        for _ in range(MAX_IN_FLIGHT):
            long = PROMPT | sampling(max_tokens=30000, ignore_eos=True)
            streams.enter_context(open_stream(triton.url, "python", long))
        assert "max_in_flight" in post(triton.url, "python", "generate", PROMPT).json()["error"]
    wait_for(lambda: aborts(triton) >= before + MAX_IN_FLIGHT)
    wait_for(lambda: post(triton.url, "python", "generate", PROMPT).status_code == 200)


def test_an_ensembles_error_comes_after_the_steps_that_are_under_way(triton):
    """If the error overtook them, Triton would never release the request, and could not stop."""
    before, timed_out = aborts(triton), timeouts(triton)
    with ThreadPoolExecutor(1) as pool, paused_postprocessing(triton):
        stream = pool.submit(events, triton.url, "ensemble", ENDLESS | {"stream": True})
        wait_for(lambda: aborts(triton) > before)
    first, *_, last = stream.result()
    wait_for(lambda: timeouts(triton) > timed_out)
    assert "text_output" in first
    assert "request_timeout_s" in last["error"]
    assert generate(triton.url, "ensemble", PROMPT | ASK_EXTRAS)["num_output_tokens"] > 0


def test_an_engines_first_request_ends_when_the_engine_dies_under_it(triton):
    """That request asks the engine what it can do, and vLLM would wait for ever for the answer."""
    earlier = set(triton.engines)
    triton.load_again("python")
    wait_for(lambda: len(triton.engines) == len(earlier))  # the old one ends in the background
    (engine,) = set(triton.engines) - earlier
    engine.suspend()
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(post, triton.url, "python", "generate", PROMPT)
        wait_for(lambda: runs_of(triton, "python"))
        assert not wait([reply], timeout=1).done
        engine.kill()
    assert "engine has died" in reply.result().json()["error"]


def test_a_dead_engine_gives_errors_and_triton_still_stops_cleanly(triton):
    """Last in this file, as it ends the server and the next test would need a new one."""
    family = triton.family()
    for engine in triton.engines:
        engine.kill()
    for form in ("python", "ensemble"):
        assert "engine has died" in post(triton.url, form, "generate", ENDLESS).json()["error"]
    triton.process.terminate()
    assert triton.process.wait(PATIENCE_S) == 0, triton.output[-3000:]
    assert_all_end(family)
