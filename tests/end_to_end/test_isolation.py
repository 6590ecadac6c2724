"""A key's caches are its own, or its team's, on each route that takes a prompt or media."""

import base64
import io
import itertools
import json
import wave

import pytest
from PIL import Image

import grpc_client
from models import make_tiny_classifier, make_tiny_model, make_tiny_vision_model
from servers import AUDIO, Endpoint, Server, wait_for, write_config
from teams import add_key

HOOKS = """
from tsvllm import OpenAIHandler


class Handler(OpenAIHandler):
    async def inference(self, request):
        if "hidden" in request:
            request = {"prompt": request["hidden"], "max_tokens": 1}
        return await super().inference(request)
"""
NUMBERS = itertools.count(100)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("isolation")
    (folder / "hooks.py").write_text(HOOKS)
    vision = make_tiny_vision_model(folder / "vision")
    pooler = make_tiny_model(folder / "pooler")
    small = {"kv_offloading_size": 0.25, "num_gpu_blocks_override": 24}
    configs = [
        write_config(folder / "v.yaml", vision, "vision", handler={"entry": "hooks.py"}, **small),
        write_config(folder / "c.yaml", make_tiny_classifier(folder / "labels"), "classifier"),
        write_config(folder / "p.yaml", pooler, "pooler", runner="pooling", convert="embed"),
        write_config(folder / "s.yaml", "openai/whisper-tiny", "speech"),
    ]
    file = folder / "keys.yaml"
    teams = {"first": ["--team", "red"], "mate": ["--team", "red"], "other": []}
    secrets = {name: add_key(file, name, *team) for name, team in teams.items()}
    env = AUDIO | {"VLLM_ENABLE_RESPONSES_API_STORE": "1", "TSVLLM_TEST_FAULTS": str(folder)}
    flags = ["--keys", file, "--api-key", "fixed"]
    with Server(folder, *configs, *flags, key="fixed", env=env) as server:
        server.clients = [Endpoint(server.url, secret) for secret in secrets.values()]
        yield server.wait_ready()


def new_text():
    """It fills two blocks of the KV cache."""
    return f"{next(NUMBERS)}" + " word" * 270


def said(content):
    return [{"role": "user", "content": content}]


def hits(server, send, metric="vllm:prefix_cache_hits_total"):
    """Whether each hits: the first key, a stranger, a fixed key, and then the first's teammate."""
    first, mate, other = server.clients
    outcomes = []
    for client in (first, other, server, mate):
        before = server.metric(metric)
        send(client)
        if client is mate:  # the engine's figures may come just after its reply
            wait_for(lambda before=before: server.metric(metric) > before, 30)
        outcomes.append(server.metric(metric) > before)
    return outcomes


ONLY_THE_TEAM = [False, False, False, True]
ONE = {"model": "vision", "max_tokens": 1}
ROUTES = {
    "/v1/chat/completions": lambda text: ONE | {"messages": said(text)},
    "/v1/chat/completions?off-the-fast-path": lambda text: (
        ONE | {"messages": said(text), "logprobs": True}
    ),
    "/v1/chat/completions/batch": lambda text: ONE | {"messages": [said(text)]},
    "/v1/completions": lambda text: ONE | {"prompt": text},
    "/v1/completions?salted": lambda text: ONE | {"prompt": text, "cache_salt": "s" * 128},
    "/v1/completions?labelled": lambda text: ONE | {"prompt": text, "prompt_cache_key": "k"},
    "/v1/completions?by-a-hook": lambda text: ONE | {"hidden": text},
    "/v1/responses": lambda text: {"model": "vision", "input": text, "max_output_tokens": 1},
    "/v1/messages": lambda text: ONE | {"messages": said(text)},
    "/generative_scoring": lambda text: (
        {"model": "vision", "query": text, "items": ["a"], "label_token_ids": [5, 6]}
    ),
    "/predictions/vision": lambda text: ONE | {"prompt": text},
    "/v2/models/vision/generate": lambda text: {"text_input": text, "max_tokens": 1},
    "/v2/models/vision/generate_stream": lambda text: {"text_input": text, "max_tokens": 1},
    "/v1/embeddings": lambda text: {"model": "pooler", "input": text},
    "/v2/embed": lambda text: {"model": "pooler", "texts": [text]},
    "/pooling": lambda text: {"model": "pooler", "input": text, "task": "embed"},
    "/classify": lambda text: {"model": "classifier", "input": text},
    "/score": lambda text: {"model": "pooler", "text_1": text, "text_2": "a"},
    "/v1/rerank": lambda text: {"model": "pooler", "query": text, "documents": ["a"]},
}


def post(client, path, body):
    reply = client.post(path, body)
    assert reply.status_code == 200, reply.text
    return reply


@pytest.mark.parametrize("path", ROUTES)
def test_only_a_teammate_finds_a_prompt_in_the_kv_cache(server, path):
    body = ROUTES[path](new_text())
    assert hits(server, lambda client: post(client, path, body)) == ONLY_THE_TEAM


def test_grpc_keeps_keys_apart(server):
    def send(client):
        grpc_client.predict(server.grpc_port, "vision", body, client.key)

    body = ONE | {"prompt": new_text()}
    assert hits(server, send) == ONLY_THE_TEAM


def test_batches_keep_keys_apart(server):
    def send(client):
        if client is server.clients[0]:  # a batch's own blocks are the first to be evicted
            post(client, line["url"], line["body"])
            return
        api = client.openai
        file = api.files.create(file=("in.jsonl", json.dumps(line).encode()), purpose="batch")
        batch = api.batches.create(
            input_file_id=file.id, endpoint=line["url"], completion_window="24h"
        )
        wait_for(lambda: api.batches.retrieve(batch.id).request_counts.completed)

    line = {"custom_id": "a", "method": "POST", "url": "/v1/completions"}
    line["body"] = ONE | {"prompt": new_text()}
    assert hits(server, send) == ONLY_THE_TEAM


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/tokenize", "/v1/messages/count_tokens"])
def test_only_a_teammate_finds_a_prompt_in_the_cache_of_tokens(server, path):
    def send(client):
        post(client, path, ONE | {"messages": said(text), "cache_salt": text[:3]})

    text, metric = new_text(), "tsvllm_token_cache_hit_tokens_total"
    first, mate, other = server.clients
    counts = []
    for client in (first, other, server, mate):
        before = server.metric(metric)
        send(client)
        counts.append(server.metric(metric) - before)
    is_cached = path != "/tokenize"  # that route has no limit on length, and so no cache
    assert [count > 200 for count in counts] == [False, False, False, is_cached]


def test_a_salt_works_within_its_key(server):
    def cached(client, salt):
        usage = post(client, "/v1/completions", body | {"cache_salt": salt}).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    first, body = server.clients[0], ONE | {"prompt": new_text()}
    assert [cached(first, salt) for salt in ("a", "b", "a", None)] == [False, False, True, False]


def who_finds(server, body):
    """Whether a stranger, a fixed key and the first key's teammate find this prompt cached."""
    _, mate, other = server.clients
    usages = [post(x, "/v1/completions", body).json()["usage"] for x in (other, server, mate)]
    return [usage["prompt_tokens_details"]["cached_tokens"] > 0 for usage in usages]


def test_only_a_teammate_finds_a_prompt_in_the_host_cache(server):
    bodies = [ONE | {"prompt": new_text() * 4} for _ in range(7)]  # twice the device's cache
    for body in bodies:
        post(server.clients[0], "/v1/completions", body)
    assert who_finds(server, bodies[0]) == [False, False, True]


def test_only_a_teammate_finds_a_prompt_that_a_new_engine_took_over(server):
    body = ONE | {"prompt": new_text()}
    (server.folder / "kill-4").touch()
    post(server.clients[0], "/v1/completions", body | {"max_tokens": 8, "ignore_eos": True})
    assert server.metric("tsvllm_resumed_total") == 1
    assert who_finds(server, body) == [False, False, True]


def picture(colour):
    file = io.BytesIO()
    Image.new("RGB", (64, 64), colour).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def about(colour, **more):
    image = {"url": f"data:image/png;base64,{picture(colour)}"} if colour else None
    content = [{"type": "image_url", "image_url": image, **more}, {"type": "text", "text": "So?"}]
    return ONE | {"messages": said(content), "temperature": 0, "logprobs": True}


def test_a_uuid_names_a_picture_only_within_its_team(server):
    def logprob(client, body):
        [choice] = post(client, "/v1/chat/completions", body).json()["choices"]
        return round(choice["logprobs"]["content"][0]["logprob"], 3)

    first, mate, other = server.clients
    red, blue = (logprob(server, about(colour)) for colour in ("red", "blue"))
    assert logprob(first, about("red", uuid="one")) == red != blue
    assert logprob(mate, about(None, uuid="one")) == red
    for stranger in (other, server):
        assert stranger.post("/v1/chat/completions", about(None, uuid="one")).status_code == 400
        assert logprob(stranger, about("blue", uuid="one")) == blue
    assert logprob(first, about(None, uuid="one")) == red


def test_only_a_teammate_finds_a_picture_in_the_caches_of_media(server):
    triton = {"text_input": "<image>So?", "image": picture("green"), "max_tokens": 1}
    for path, body in [
        ("/v1/chat/completions", about("yellow")),
        ("/v2/models/vision/generate", triton),
    ]:

        def send(client, path=path, body=body):
            post(client, path, body)

        assert hits(server, send, "vllm:mm_cache_hits_total") == ONLY_THE_TEAM


@pytest.mark.parametrize("path", ["/v1/audio/transcriptions", "/v1/audio/translations"])
def test_a_sound_is_not_found_in_another_keys_cache(server, path):
    sound = io.BytesIO()
    with wave.open(sound, "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(path.encode() * 400)
    form = {"model": "speech", "language": "en", "max_completion_tokens": "1"}
    metrics = ("vllm:mm_cache_hits_total", "vllm:prefix_cache_hits_total")
    before = list(map(server.metric, metrics))
    for client in server.clients[::2]:
        client.post(path, data=form, files={"file": sound.getvalue()}).raise_for_status()
    assert list(map(server.metric, metrics)) == before


def test_a_stored_response_is_only_its_teams(server):
    first, mate, other = server.clients
    body = {"model": "vision", "input": "Hi", "max_output_tokens": 1}
    made = post(first, "/v1/responses", body).json()["id"]
    for client, status in ((mate, 200), (other, 404), (server, 404)):
        assert client.get(f"/v1/responses/{made}").status_code == status
        later = client.post("/v1/responses", body | {"previous_response_id": made})
        assert later.status_code == status
