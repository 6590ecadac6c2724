"""The same requests to `vllm serve` and to us, on the newest and the oldest vLLM that run here."""

import json
import os
import random
import re

import pytest

from models import make_tiny_model
from parity import comparable
from servers import ROOT, Peer, Server, write_config

WORDS = ["the", "a", " 한국어", "🙂", '"', "\\", "\n", " and", "\u2028", "e", "</s>", "\x00"]
CHAT = {"messages": [{"role": "user", "content": "안녕"}], "max_tokens": 5, "temperature": 0}
TEXT = {"prompt": "Once upon", "max_tokens": 5, "temperature": 0}
LONG = {"max_tokens": 100, "ignore_eos": True}
OLDEST = "0.30.0"


@pytest.fixture(scope="module", params=["installed", "oldest"])
def pair(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parity")
    # vLLM serves decisions on this family. Few tokens keep `scripts/test-vllm` quick.
    model = make_tiny_model(folder / "model", max_length=512, family="Qwen3", vocabulary=1024)
    config = write_config(folder / "tiny.yaml", model)
    env, version = {}, os.environ.get("TSVLLM_TEST_VLLM", "")
    if request.param == "oldest":
        path = f"{ROOT}/.venv-vllm-{OLDEST}:{os.environ['PYTHONPATH']}"
        env, version = {"PYTHONPATH": path}, OLDEST
    with (
        Server(folder / "ours", config, env=env) as ours,
        Peer(folder / "peer", config, env) as peer,
    ):
        running = ours.wait_ready().get("/version").json()["version"]
        assert running.startswith(version), "run scripts/test"
        yield ours, peer.wait_ready()


GOOD = [
    ("/v1/completions", TEXT),
    ("/v1/completions", TEXT | {"prompt": ["a", "b"], "logprobs": 2, "echo": True}),
    ("/v1/completions", TEXT | {"request_id": "mine", "return_token_ids": True}),
    ("/v1/chat/completions", CHAT),
    ("/v1/chat/completions", CHAT | {"logprobs": True, "top_logprobs": 2, "unheard_of": 1}),
    ("/v1/messages", CHAT | {"model": "tiny"}),
    ("/v1/responses", {"input": "Hi", "max_output_tokens": 5, "temperature": 0}),
]
BAD = [
    ("/v1/completions", TEXT | {"max_tokens": 0}),
    ("/v1/completions", TEXT | {"max_tokens": "many"}),
    ("/v1/completions", TEXT | {"max_tokens": 600}),
    ("/v1/completions", TEXT | {"temperature": -1}),
    ("/v1/completions", TEXT | {"prompt": ""}),
    ("/v1/completions", TEXT | {"prompt": [99999999]}),
    ("/v1/completions", TEXT | {"model": "other"}),
    ("/v1/completions", TEXT | {"logit_bias": {"x": 1}}),
    ("/v1/chat/completions", CHAT | {"messages": "Hi"}),
    ("/v1/chat/completions", CHAT | {"model": "other"}),
    ("/v1/chat/completions", CHAT | {"response_format": {"type": "json_schema"}}),
    ("/v1/chat/completions", {}),
    ("/v1/messages", CHAT | {"model": "other"}),
    ("/v1/chat/completions", CHAT | {"max_tokens": 0}),
]


def both(pair, path, **options):
    return [comparable(server.http.post(path, **options)) for server in pair]


@pytest.mark.parametrize("stream", [False, True])
def test_replies_and_errors_are_the_same(pair, stream):
    for path, body in GOOD + BAD:
        ours, theirs = both(pair, path, json=body | {"stream": stream})
        assert ours == theirs, (path, body)
        # A stream's error may come as an event, after a 200.
        failed = ours.status != 200 or "'error': {" in repr(ours.body)
        assert failed == ((path, body) in BAD), (path, body, ours)
        assert ours.status != 404 or "other" in repr(ours.body), (path, body)


def chat_of(server, tokens):
    """Messages that make a prompt of exactly this many tokens."""

    def messages(words):
        return {"model": "tiny", "messages": [{"role": "user", "content": " the" * words}]}

    return messages(1 + tokens - server.post("/tokenize", messages(1)).json()["count"])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("tokens", [512, 600, 50_000])  # the context holds 512
def test_a_full_context_gets_the_error_that_clients_compact_on(pair, tokens, stream):
    ours = pair[0]
    chat = chat_of(ours, tokens)
    for path, body, is_fast in [
        ("/v1/chat/completions", chat, True),
        ("/v1/chat/completions", chat | {"n": 2}, False),
        ("/v1/completions", {"prompt": [5] * tokens}, True),
        ("/v1/completions", {"prompt": ["a", " the" * tokens]}, False),
        ("/v1/responses", {"input": chat["messages"]}, False),
    ]:
        before = ours.metric("tsvllm_fast_path_requests_total")
        reply, vllms = both(pair, path, json=body | {"stream": stream})
        assert ours.metric("tsvllm_fast_path_requests_total") == before + is_fast
        assert reply.status == vllms.status == 400, (path, reply, vllms)
        assert reply.body["error"]["code"] == "context_length_exceeded", (path, reply)
        assert "maximum context length is 512 tokens" in reply.body["error"]["message"]
    reply = ours.post("/v1/messages", chat | {"max_tokens": 5, "stream": stream})
    assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")
    counts = re.fullmatch(
        r"prompt is too long: (\d+) tokens > (\d+) maximum", reply.json()["error"]["message"]
    )
    counted, maximum = map(int, counts.groups())
    assert 511 <= maximum < counted and (counted == tokens or tokens == 50_000)


def test_a_prompt_that_fits_only_without_max_tokens_is_served_if_vllm_serves_it(pair):
    body = chat_of(pair[0], 500) | {"max_tokens": 100, "temperature": 0}
    for path, words in [
        ("/v1/chat/completions", "context_length_exceeded"),
        ("/v1/messages", "input length and `max_tokens` exceed context limit: 500 + 100 > 512"),
    ]:
        ours, theirs = both(pair, path, json=body)
        assert ours == theirs if theirs.status == 200 else words in repr(ours.body), ours


def test_other_routes_are_the_same(pair):
    for path, body, status in [
        ("/tokenize", CHAT, 200),
        ("/detokenize", {"tokens": [5, 900]}, 200),
        ("/tokenize", {}, 400),
    ]:
        ours, theirs = both(pair, path, json=body)
        assert ours == theirs and ours.status == status, path
    for path in ("/v1/models", "/version", "/health"):
        ours, theirs = (comparable(server.get(path)) for server in pair)
        assert ours == theirs and ours.status == 200, path


def test_decisions_are_the_same_from_the_release_that_has_them(pair):
    release = tuple(map(int, pair[1].get("/version").json()["version"].split(".")[:2]))
    choice = {"type": "choice", "instructions": "Is it?", "criteria": {"yes": None, "no": None}}
    predicate = {"type": "predicate", "instructions": "Is it?"}
    for path, first, body in [
        ("/v1/systemone", (0, 32), {"state": "It is.", "questions": {"q": choice}}),
        ("/v1/decisions", (0, 33), {"model": "tiny", "input": "It is.", "questions": [predicate]}),
    ]:
        ours, theirs = both(pair, path, json=body)
        if release >= first:
            assert ours == theirs and ours.status == 200, path
        else:
            assert ours.status == theirs.status == 404, path
            assert f"cannot serve {path}" in ours.body["error"]["message"]


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"null", b'{"prompt": "a",}', b"\xff\xfe\xfd"])
def test_broken_bodies_get_the_same_error(pair, body):
    headers = {"content-type": "application/json"}
    ours, theirs = both(pair, "/v1/completions", content=body, headers=headers)
    assert ours == theirs
    assert ours.status == 400


def random_request(rng):
    text = "".join(rng.choices(WORDS, k=rng.randint(1, 8)))
    body = {"max_tokens": rng.choice([1, 2, 3, 20, 60]), "stream": rng.random() < 0.85}
    body |= rng.choice([{"temperature": 0}, {"temperature": 1.5, "seed": rng.randrange(99)}])
    # Ids from 3 to 300 are special tokens and bare bytes: pieces of characters, quotes, controls.
    odd_tokens = {str(rng.randrange(3, 300)): 100 for _ in range(12)}
    optional = {
        "stop": [rng.choice(["e", "in", "ing ", "tion"])],
        "include_stop_str_in_output": True,
        "skip_special_tokens": False,
        "min_tokens": 1,
        "top_k": 40,
        "repetition_penalty": 1.2,
        "logit_bias": rng.choice([odd_tokens, odd_tokens, {"2": 12}]),
        "request_id": 'a"text":"b',
    }
    if os.environ.get("TRITON_INTERPRET"):
        del optional["top_k"]  # vLLM's kernel for it fails in the interpreter
    if body["stream"]:
        optional["stream_options"] = {"include_usage": True}
    body |= {key: value for key, value in optional.items() if rng.random() < 0.35}
    if rng.random() < 0.5:
        return "/v1/completions", body | {"prompt": text}
    return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": text}]}


def test_the_fast_path_equals_vllm_on_random_requests(pair):
    rng = random.Random(7)
    before = pair[0].metric("tsvllm_fast_path_requests_total")
    for _ in range(120):
        path, body = random_request(rng)
        ours, theirs = both(pair, path, json=body)
        assert ours == theirs, body
        assert ours.status == 200
    assert pair[0].metric("tsvllm_fast_path_requests_total") == before + 120


def test_a_fast_event_is_byte_for_byte_vllms(pair):
    def shapes(server, path, body):
        reply = server.post(path, body | {"stream": True, "request_id": "x"} | LONG)
        text = re.sub(r'"created":\d+', "", reply.text)
        return set(re.sub(r'"(text|content)":"(?:[^"\\]|\\.)*"', r"\1", text).split("\n\n"))

    before = pair[0].metric("tsvllm_fast_path_streams_total")
    for path, body in (("/v1/completions", TEXT), ("/v1/chat/completions", CHAT)):
        assert shapes(pair[0], path, body) == shapes(pair[1], path, body)
    assert pair[0].metric("tsvllm_fast_path_streams_total") == before + 2


@pytest.mark.parametrize("extra", [{"logprobs": 0}, {"n": 2, "temperature": 1}, {"echo": True}])
def test_an_unusual_option_takes_vllms_path(pair, extra):
    before = pair[0].metric("tsvllm_fast_path_requests_total")
    reply = pair[0].post("/v1/completions", TEXT | {"stream": True} | extra)
    assert json.loads(reply.text.split("\n")[0][6:])["choices"]
    assert pair[0].metric("tsvllm_fast_path_requests_total") == before
