"""Each kind of text model on real weights, behind one URL, each beside its own `vllm serve`."""

import json
import random

import psutil
import pytest

from models import SMOLLM, make_adapter, make_thinking_tokenizer
from parity import beside_peers
from servers import ROOT, wait_for, write_config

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
    models = {
        "chat": (SMOLLM, chat),
        "embedder": ("sentence-transformers/all-MiniLM-L6-v2", {}),
        "reranker": ("cross-encoder/ms-marco-MiniLM-L6-v2", {}),
    }
    return {
        name: write_config(folder / f"{name}.yaml", model, name, **options)
        for name, (model, options) in models.items()
    }


@pytest.fixture(scope="module")
def same(configs, tmp_path_factory):
    with beside_peers(tmp_path_factory.mktemp("servers"), configs, EXAMPLE / "chat.yaml") as same:
        yield same


@pytest.fixture
def ours(same):
    return same.ours


def test_the_root_lists_every_model_alias_and_adapter(ours):
    assert [model.id for model in ours.openai.models.list()] == [
        *("chat", "alias", "odd", "embedder", "reranker", "assistant")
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
    tool = {"type": "function", "function": {"name": "weather", "parameters": CITY, "strict": True}}
    body = ASK | {"tools": [tool], "max_tokens": 60, "stream": stream}
    [brace] = same.ours.post("/tokenize", {"model": "chat", "prompt": "}"}).json()["tokens"]
    body["logit_bias"] = {brace: 100}  # so small a model would pad its JSON with spaces for ever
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


def test_chats_with_parsers_stay_on_the_fast_path(same):
    def counts():
        return [same.ours.metric(f"tsvllm_fast_path_{x}_total") for x in ("requests", "streams")]

    tool = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
    rng, (requests, streams) = random.Random(3), counts()
    optional = [{"tools": [tool]}, {"include_reasoning": False}, {"stop": ["is"]}]
    optional += [{"chat_template_kwargs": {"thinking": True}}, {"parallel_tool_calls": False}]
    for _ in range(10):
        body = ASK | {"max_tokens": rng.randint(1, 6)}
        if rng.random() < 0.8:
            streams += 1
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        for fields in optional:
            body |= fields if rng.random() < 0.4 else {}
        same("chat", "/v1/chat/completions", body)
    assert counts() == [requests + 10, streams]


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


def test_tritons_route_finds_each_model_and_adapter(ours):
    def generate(model, **body):
        body |= {"text_input": "Once", "temperature": 0, "max_tokens": 6}
        return ours.post(f"/v2/models/{model}/generate", body).json()

    tuned = generate("chat", lora_name="odd")["text_output"]
    assert generate("odd")["text_output"] == tuned != generate("chat")["text_output"]
    assert "does not support 'generate'" in generate("embedder")["error"]
    assert "unknown model: 'none'" in generate("none")["error"]


def test_the_document_example_answers_from_its_folder(ours):
    question = [{"role": "user", "content": "What is the guest wifi password?"}]
    body = ASK | {"model": "assistant", "messages": question, "max_tokens": 20}
    reply = ours.post("/v1/chat/completions", body).json()
    assert reply["sources"] == ["office.txt"]
    assert "tangerine" in reply["choices"][0]["message"]["content"]


def test_one_models_crash_leaves_the_others_serving(ours):
    psutil.Process(ours.admin.get("/models/reranker").json()[0]["workers"][0]["pid"]).kill()
    wait_for(lambda: ours.get("/predictions/reranker/1.0/health").status_code == 503)
    assert ours.health() == 200
    assert ours.post("/v1/embeddings", {"model": "embedder", "input": "a"}).status_code == 200
