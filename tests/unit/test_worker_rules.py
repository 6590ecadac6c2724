"""Small rules of the worker that need no engine."""

import pytest

from tsvllm import guards
from tsvllm.config import Limits
from tsvllm.errors import ConfigError
from tsvllm.redaction import HIDDEN, without_secrets
from tsvllm.worker import signatures
from tsvllm.worker.pipeline import routes


class Fitting:
    async def handle(self, data, context): ...

    async def preprocess(self, request, extra=None): ...

    async def inference(self, request):
        yield {}

    @staticmethod
    async def postprocess(reply, request): ...


async def two(self, requests, context): ...


async def one(self, outputs): ...


@pytest.mark.parametrize(
    ("name", "hook", "signature"),
    [
        ("preprocess", two, "async def preprocess(self, request)"),
        ("inference", two, "async def inference(self, request)"),
        ("postprocess", one, "async def postprocess(self, reply, request)"),
        ("preprocess", lambda self, request: None, "async def preprocess(self, request)"),
        ("handle", lambda self, data, context: None, "async def handle(self, request, context)"),
    ],
)
def test_a_hook_of_another_style_is_refused_with_the_signature_to_write(name, hook, signature):
    signatures.check(Fitting)
    with pytest.raises(ConfigError) as refused:
        signatures.check(type("Mine", (Fitting,), {name: hook}))
    assert f"Declare them as: {signature}." in str(refused.value)


def test_secrets_are_hidden_at_any_depth_and_nothing_else_is():
    plain = {"tokenizer": "t", "max_num_batched_tokens": 5, "model": "org/name@1"}
    options = plain | {"hf_token": "a", "watermark_config": {"key": 7}}
    options["extra"] = [{"aws_secret_access_key": "b", "url": "redis://me:c@host/0"}]
    assert without_secrets(options) == plain | {
        "hf_token": HIDDEN,
        "watermark_config": {"key": HIDDEN},
        "extra": [{"aws_secret_access_key": HIDDEN, "url": f"redis://{HIDDEN}@host/0"}],
    }


@pytest.mark.parametrize(
    ("body", "served", "path"),
    [
        ({"messages": []}, [], "/v1/chat/completions"),
        ({"messages": []}, ["/v1/embeddings"], "/v1/embeddings"),
        ({"input": "a"}, ["/classify", "/pooling"], "/classify"),
        ({"query": "a", "documents": []}, ["/rerank"], "/rerank"),
        ({"text_1": "a", "text_2": "b"}, ["/score"], "/score"),
    ],
)
def test_a_body_with_no_path_goes_to_a_route_that_the_model_has(body, served, path):
    assert routes.by_body(body, served).name == path


def test_inline_media_is_not_text_to_tokenize():
    limits = Limits(max_tokenize_bytes=100)
    image = {"type": "image_url", "image_url": {"url": "data:" + "A" * 1000}}
    guards.check_work({"messages": [{"content": [image]}]}, "/tokenize", limits)
    with pytest.raises(guards.Refusal, match="max_tokenize_bytes"):
        guards.check_work({"messages": [{"content": "한" * 40}]}, "/tokenize", limits)


@pytest.mark.parametrize("field", ["url", "data", "image_url", "source"])
def test_text_under_the_name_of_a_media_field_is_still_text(field):
    hidden, limits = {field: "x" * 200}, Limits(max_tokenize_bytes=100)
    call = {"role": "assistant", "content": [{"type": "tool_use", "input": hidden}]}
    for body in ({"tools": [{"input_schema": hidden}]}, {"messages": [call]}):
        with pytest.raises(guards.Refusal, match="max_tokenize_bytes"):
            guards.check_work(body, "/v1/messages/count_tokens", limits)
    picture = {"type": "image", "source": {"type": "base64", "data": "x" * 200}}
    result = {"role": "user", "content": [{"type": "tool_result", "content": [picture]}]}
    guards.check_work({"messages": [result]}, "/v1/messages/count_tokens", limits)
