"""Finding the tool parser, on the chat templates that real families ship."""

import json

import pytest

from chat_templates import make_model_with_template
from scripted_engine import make_weightless_model
from tsvllm.config import Config
from tsvllm.engine import vllm_args
from tsvllm.engine.tools import finder
from tsvllm.engine.tools.app import may_call_tools

pytestmark = pytest.mark.imports_vllm


def choice(model, **options):
    return finder.describe_choice(vllm_args.parse(Config({"model": str(model)} | options)))


@pytest.mark.parametrize(
    ("template", "family", "parser"),
    [
        ("qwen2_5", {"model_type": "qwen2"}, "hermes"),
        ("qwen3_coder", {"model_type": "qwen3_moe"}, "qwen3_xml"),
        ("llama3_1", {"marks": ["<|python_tag|>"]}, "llama3_json"),
        ("glm4moe", {"model_type": "glm4_moe"}, "glm45"),
        ("gemma4", {"model_type": "gemma", "ends": ["<|tool_response>"]}, "gemma4"),
        ("mistral_medium_3_5", {"model_type": "mistral"}, "mistral"),
        ("olmo3_instruct", {}, "olmo3"),
    ],
)
def test_the_familys_parser_is_found(tmp_path, template, family, parser):
    model = make_model_with_template(tmp_path / "model", template, **family)
    assert choice(model).startswith(f"the tool parser is '{parser}'")


def test_with_a_real_tokenizer_the_others_that_would_do_are_named(tmp_path):
    said = choice(make_weightless_model(tmp_path / "model", "ibm-granite/granite-4.0-350m"))
    assert "is 'hermes'" in said and "granite4" in said


UNKNOWN_FORM = """{% for message in messages %}{{ message.content }}
{% for call in message.tool_calls or [] %}RUN {{ call.function.name }}{% endfor %}{% endfor %}"""


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "does not write tool calls"),
        (UNKNOWN_FORM, "none of vLLM's reads what the chat template writes, 'RUN get_weather'"),
        ("{{ raise_exception('no tools here') }}", "no tools here"),
    ],
)
def test_no_parser_is_guessed(tmp_path, template, cause):
    model = make_weightless_model(tmp_path / "model", "HuggingFaceTB/SmolLM2-135M-Instruct")
    said = choice(model, **({"chat_template": template} if template else {}))
    assert said.startswith("no tool parser was chosen") and cause in said


def test_flags_win():
    assert finder.is_left_to_us(Config({"model": "m", "reasoning_parser": "qwen3"}))
    for flags in ({"tool_call_parser": "hermes"}, {"enable_auto_tool_choice": False}):
        assert not finder.is_left_to_us(Config({"model": "m"} | flags))


def test_only_a_request_that_may_call_a_tool_meets_the_parser():
    choices = (
        '["auto", "required", {"type": "any"}, {"type": "function"}, "none", {"type": "none"}]'
    )
    outcomes = [may_call_tools({"tools": [1], "tool_choice": each}) for each in json.loads(choices)]
    assert outcomes == [True] * 4 + [False] * 2
    assert may_call_tools({"tools": [1]})
    assert not any(map(may_call_tools, [None, [], {}, {"tools": []}]))
