"""The default limits, which protect a user who sets none."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from servers import connect, endless, events, wait_for, wait_for_metric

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


def test_a_client_that_stops_reading_is_cut_off_and_delays_no_one(tiny):
    def cut():
        return tiny.metric("tsvllm_frontend_refusals_total", reason="slow_reader")

    before = cut()
    chatty = endless(stream=True, logprobs=20, n=8, temperature=1)
    with connect(tiny, chatty, receive_buffer=4096):
        time.sleep(1)
        assert tiny.complete().status_code == 200
        wait_for(lambda: cut() == before + 1, 90)
        wait_for_metric(tiny, "tsvllm_in_flight", 0)
