"""The default limits, which protect a user who sets none."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from servers import PATIENCE_S, connect, endless, events, wait_for, wait_for_metric

OVER = {
    "max_json_depth": b'{"prompt": "a", "x": ' + b"[" * 100 + b"]" * 100 + b"}",
    "max_json_objects": json.dumps({"prompt": "a", "x": [{}] * 60_000}).encode(),
    "max_json_values": json.dumps({"prompt": "a", "x": [0] * 2_100_000}).encode(),
    "max_n": b'{"prompt": "a", "max_tokens": 1, "\\u006e": "129"}',
    "max_prompts": json.dumps({"prompt": ["a"] * 2049, "max_tokens": 1}).encode(),
}


@pytest.mark.parametrize("limit", OVER)
def test_each_limit_is_named_in_its_refusal(tiny, limit):
    before = tiny.metric("tsvllm_refusals_total", reason=limit)
    reply = tiny.http.post("/v1/completions", content=OVER[limit])
    assert reply.status_code == 400
    assert f"limits.{limit}" in reply.json()["error"]["message"]
    assert tiny.metric("tsvllm_refusals_total", reason=limit) == before + 1


@pytest.mark.parametrize(
    ("path", "body", "limit"),
    [
        ("/tokenize", {"prompt": "word " * 600_000}, "max_tokenize_bytes"),
        ("/detokenize", {"tokens": [5] * 1_000_000}, "max_detokenize_ids"),
    ],
    ids=["tokenize", "detokenize"],
)
def test_the_work_of_the_tokenizer_is_bounded(tiny, path, body, limit):
    reply = tiny.post(path, body)
    assert (reply.status_code, f"limits.{limit}" in reply.text) == (413, True)


def test_max_prompts_is_the_one_limit_on_prompts(tiny):
    assert len(tiny.complete(prompt=["a"] * 1500, max_tokens=1).json()["choices"]) == 1500


@pytest.mark.parametrize("count", [5000, 1_000_000])
def test_a_flood_of_wrong_values_is_never_validated_on_the_event_loop(tiny, count):
    before = tiny.metric("tsvllm_refusals_total", reason="validation")
    reply = tiny.complete(prompt=[5, *[None] * count])
    assert reply.status_code == 400
    assert tiny.metric("tsvllm_refusals_total", reason="validation") == before + 1


def test_a_body_with_many_right_values_is_served(tiny):
    messages = [{"role": "user", "content": "a"}] * 2000
    assert tiny.post("/tokenize", {"messages": messages}).json()["count"] > 2000
    assert tiny.complete(prompt=[5] * 4000).json()["usage"]["prompt_tokens"] == 4000


def test_a_huge_request_within_the_limits_is_served_beside_a_stream(tiny):
    like_an_image = "QUJD" * 10_000_000
    with ThreadPoolExecutor(1) as pool, tiny.stream("/v1/completions", endless()) as stream:
        huge = pool.submit(tiny.complete, user=like_an_image, prompt='[{"' * 2000)
        for event in events(stream):
            assert "choices" in event
            if huge.done():
                break
    assert huge.result().status_code == 200


def test_clients_that_stop_reading_or_sending_are_cut_off_and_delay_no_one(tiny):
    def cut(reason):
        return tiny.metric("tsvllm_frontend_refusals_total", reason=reason)

    readers, senders = cut("slow_reader"), cut("slow_sender")
    chatty = endless(stream=True, logprobs=20, n=8, temperature=1)
    with (
        socket.create_connection(("127.0.0.1", tiny.port), PATIENCE_S) as silent,
        connect(tiny, {"prompt": "Hi"}, held_back=1) as half_sent,
        connect(tiny, {"prompt": "Hi", "max_tokens": 1}) as idle,
        connect(tiny, chatty, receive_buffer=4096),
    ):
        assert idle.recv(9000).startswith(b"HTTP/1.1 200")
        time.sleep(1)
        assert tiny.complete().status_code == 200
        assert half_sent.recv(9000).startswith(b"HTTP/1.1 408")
        assert silent.recv(1) == b""
        wait_for(lambda: cut("slow_reader") == readers + 1)
        wait_for_metric(tiny, "tsvllm_in_flight", 0)
        assert cut("slow_sender") == senders + 2
        idle.sendall(b"GET /version HTTP/1.1\r\nHost: x\r\n\r\n")
        assert idle.recv(9000).startswith(b"HTTP/1.1 200")
