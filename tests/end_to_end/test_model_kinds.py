"""Every kind of model on real weights, behind one URL, each beside its own `vllm serve`."""

import base64
import io
import json
import math
import struct
import wave
from contextlib import ExitStack

import psutil
import pytest
from PIL import Image

from models import SMOLLM, make_adapter, make_thinking_tokenizer
from parity import comparable
from servers import ROOT, Peer, Server, wait_for, write_config

EXAMPLE = ROOT / "examples" / "document_qa"
ASK = {"model": "chat", "max_tokens": 12, "temperature": 0}
ASK |= {"messages": [{"role": "user", "content": "What is the weather in Paris?"}]}
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
CITY |= {"additionalProperties": False}


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    make_adapter(folder / "adapter", width=576, layers=30)
    make_thinking_tokenizer(folder / "tokenizer")
    chat = {
        "tokenizer": "tokenizer",
        "served_model_name": ["chat", "alias"],
        "max_model_len": 1024,
        "enable_auto_tool_choice": True,
        "tool_call_parser": "hermes",
        "reasoning_parser": "deepseek_v3",
        "handler": {"adapters": {"odd": "adapter"}},
        "dtype": "bfloat16",
    }
    vision = {"max_model_len": 1024, "allowed_media_domains": "localhost"}
    vision |= {"mm_processor_kwargs": {"size": {"longest_edge": 512}}, "skip_mm_profiling": True}
    models = {
        "chat": (SMOLLM, chat),
        "embedder": ("sentence-transformers/all-MiniLM-L6-v2", {}),
        "reranker": ("cross-encoder/ms-marco-MiniLM-L6-v2", {}),
        "vision": ("HuggingFaceTB/SmolVLM-256M-Instruct", vision),
        "speech": ("openai/whisper-tiny", {}),
    }
    return {
        name: write_config(folder / f"{name}.yaml", model, name, **options)
        for name, (model, options) in models.items()
    }


@pytest.fixture(scope="module")
def servers(configs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stack")
    with ExitStack() as stack:
        ours = stack.enter_context(
            Server(folder / "ours", *configs.values(), EXAMPLE / "chat.yaml")
        )
        peers = {
            name: stack.enter_context(Peer(folder / name, config)).wait_ready()
            for name, config in configs.items()
        }
        yield ours.wait_ready(), peers


@pytest.fixture
def ours(servers):
    return servers[0]


@pytest.fixture
def same(servers):
    """Sends a request to us and to the model's own `vllm serve`. Returns what both said."""

    def send(model, path, body=None, **options):
        replies = [s.post(path, body, **options) for s in (servers[0], servers[1][model])]
        assert replies[0].status_code == 200, replies[0].text
        assert comparable(replies[0]) == comparable(replies[1])
        return comparable(replies[0]).body

    return send


def test_the_root_lists_every_model_alias_and_adapter(ours):
    assert [model.id for model in ours.openai.models.list()] == [
        *("chat", "alias", "odd", "embedder", "reranker", "vision", "speech", "assistant")
    ]
    assert ours.post("/v1/chat/completions", ASK | {"model": "none"}).status_code == 404
    assert "cannot serve" in ours.post("/v1/chat/completions", ASK | {"model": "embedder"}).text


def test_an_adapter_changes_the_output(same):
    texts = [
        same("chat", "/v1/chat/completions", ASK | {"model": name})["choices"][0]["message"]
        for name in ("alias", "odd")
    ]
    assert texts[0]["content"] != texts[1]["content"]


@pytest.mark.parametrize("stream", [False, True])
def test_tool_calls(same, stream):
    tool = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
    body = ASK | {"tools": [tool], "max_tokens": 60, "stream": stream}
    body["tool_choice"] = {"type": "function", "function": {"name": "weather"}}
    reply = same("chat", "/v1/chat/completions", body)
    message = reply["choice 0"]["choices"]["delta"] if stream else reply["choices"][0]["message"]
    assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"city": "Paris"}


def test_structured_output(same):
    form = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    reply = same("chat", "/v1/chat/completions", ASK | {"response_format": form, "max_tokens": 30})
    assert json.loads(reply["choices"][0]["message"]["content"]) == {"city": "Paris"}


def test_reasoning(same):
    body = ASK | {"chat_template_kwargs": {"thinking": True}, "stream": True}
    assert same("chat", "/v1/chat/completions", body)["choice 0"]["choices"]["delta"]["reasoning"]


def test_embeddings_and_pooling(same):
    body = {"model": "embedder", "input": "a cat"}
    assert len(same("embedder", "/v1/embeddings", body)["data"][0]["embedding"]) == 384
    assert same("embedder", "/pooling", body)["data"]
    assert same("embedder", "/v1/embeddings", {"input": "no model is named"})["model"] == "embedder"


def test_rerank_score_and_classify(same):
    body = {
        "model": "reranker",
        "query": "a pet",
        "documents": ["Cars are fast.", "Cats are pets."],
    }
    assert same("reranker", "/v1/rerank", body)["results"][0]["index"] == 1
    assert same("reranker", "/score", {"model": "reranker", "text_1": "a", "text_2": "b"})["data"]
    assert same("reranker", "/classify", {"model": "reranker", "input": "a"})["data"][0]["probs"]


def about(image_url):
    content = [{"type": "image_url", "image_url": {"url": image_url}}]
    content += [{"type": "text", "text": "What colour is this?"}]
    return ASK | {"model": "vision", "messages": [{"role": "user", "content": content}]}


def test_an_image_in_chat(same):
    picture = io.BytesIO()
    Image.new("RGB", (64, 64), "red").save(picture, "PNG")
    body = about(f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}")
    reply = same("vision", "/v1/chat/completions", body)
    assert "red" in reply["choices"][0]["message"]["content"].lower()


def test_media_is_fetched_only_from_allowed_domains(ours, website):
    url, visits = website
    assert ours.post("/v1/chat/completions", about(f"{url}/a.png")).status_code == 400
    assert not visits
    ours.post("/v1/chat/completions", about(f"{url}/b.png".replace("127.0.0.1", "localhost")))
    assert set(visits) == {"/b.png"}


def test_audio_transcription(same):
    sound = io.BytesIO()
    with wave.open(sound, "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(
            b"".join(struct.pack("<h", int(9000 * math.sin(t / 6))) for t in range(16000))
        )
    form = {"model": "speech", "language": "en", "temperature": "0", "max_completion_tokens": "8"}
    upload = {"file": ("tone.wav", sound.getvalue(), "audio/wav")}
    assert same("speech", "/v1/audio/transcriptions", data=form, files=upload)["text"]


def test_the_document_example_answers_from_its_folder(ours):
    question = [{"role": "user", "content": "What is the guest wifi password?"}]
    body = ASK | {"model": "assistant", "messages": question, "max_tokens": 20}
    reply = ours.post("/v1/chat/completions", body).json()
    assert reply["sources"] == ["office.txt"]
    assert "tangerine" in reply["choices"][0]["message"]["content"]


def test_one_models_crash_leaves_the_others_serving(ours):
    psutil.Process(ours.admin.get("/models/reranker").json()[0]["workers"][0]["pid"]).kill()
    rerank = {"model": "reranker", "query": "a", "documents": ["b"]}
    wait_for(lambda: ours.post("/v1/rerank", rerank).status_code == 503)
    assert ours.health() == 200
    assert ours.post("/v1/embeddings", {"model": "embedder", "input": "a"}).status_code == 200
