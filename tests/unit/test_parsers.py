"""Finding the reasoning parser and the tool parser, on the templates that real families ship."""

import json
import random
import re
import shutil
from collections import Counter
from itertools import product
from pathlib import Path

import pytest

from chat_templates import make_model_with_template
from models import SMOLLM
from scripted_engine import Call, FrontEnd, make_weightless_model, tokenizer_folder
from tsvllm.config import Config
from tsvllm.engine import parsers
from tsvllm.engine.exchange import CHAT
from tsvllm.engine.fast_path import deltas
from tsvllm.engine.options import vllm_args
from tsvllm.engine.parsers import reasoning, samples, search, tools
from tsvllm.engine.parsers.app import Paths, WithTools, may_call_tools

pytestmark = pytest.mark.imports_vllm

GEMMA = {"model_type": "gemma", "ends": ["<|tool_response>"]}


def choices(model, **options):
    config = Config({"model": str(model)} | options)
    return "\n".join(parsers.describe_choices(config, vllm_args.parse(config)))


def choice(model, **options):
    return choices(model, reasoning_parser="none", **options)


@pytest.mark.parametrize(
    ("template", "family", "tool_parser", "reasoning_parser"),
    [
        ("qwen2_5", {"model_type": "qwen2"}, "hermes", None),
        ("qwen3_coder", {"model_type": "qwen3_moe"}, "qwen3_xml", None),
        ("llama3_1", {"marks": ["<|python_tag|>"]}, "llama3_json", None),
        ("glm4moe", {"model_type": "glm4_moe"}, "glm45", "glm45"),
        ("gemma4", GEMMA, "gemma4", "gemma4"),
        ("mistral_medium_3_5", {"model_type": "mistral"}, "mistral", None),
        ("olmo3_instruct", {}, "olmo3", None),
        ("nemotron_3_nano", {"model_type": "nemotron"}, "qwen3_xml", "nemotron_v3"),
        ("gptoss", {"model_type": "gpt_oss"}, "openai", "openai_gptoss"),
    ],
)
def test_the_familys_parsers_are_found(tmp_path, template, family, tool_parser, reasoning_parser):
    said = choices(make_model_with_template(tmp_path / "model", template, **family))
    assert f"the tool parser is '{tool_parser}'" in said
    expected = f"the reasoning parser is '{reasoning_parser}'" if reasoning_parser else "no reas"
    assert said.startswith(expected)


@pytest.mark.parametrize(
    ("template", "family", "said"),
    [
        ("deepseekv3", "deepseek_v3", "the reasoning parser is 'deepseek_"),
        ("deepseekv3_v5", "deepseek_v3", "the reasoning parser is 'deepseek_v3'"),
        # This template writes <think> into old turns, and its model never thinks.
        ("qwen3_instruct_2507_v2", "qwen3", "no reasoning parser was chosen"),
    ],
)
def test_templates_with_the_same_tags_are_told_apart(tmp_path, template, family, said):
    model = make_model_with_template(tmp_path / "model", template, family)
    assert choices(model, enable_auto_tool_choice=False).startswith(said)


def test_mistrals_own_tokenizer_gets_its_tool_parser(tmp_path):
    import mistral_common

    model = make_weightless_model(tmp_path / "model", "HuggingFaceTB/SmolLM2-135M-Instruct")
    tekken = Path(mistral_common.__file__).with_name("data") / "tekken_240911.json"
    shutil.copy(tekken, model / "tekken.json")
    assert choice(model, tokenizer_mode="mistral").startswith("the tool parser is 'mistral'")


SCHEMA = samples.TOOLS[0]["function"]["parameters"]
TOOLS = {
    CHAT: samples.TOOLS[:1],
    "/v1/responses": [{"type": "function", "name": samples.NAMES[0], "parameters": SCHEMA}],
    "/v1/messages": [{"name": samples.NAMES[0], "input_schema": SCHEMA}],
}


def gathered(reply):
    """The thoughts, the answer and the tools' names, from any API's reply or stream."""
    found = {"thoughts": "", "answer": "", "tools": ""}

    def visit(value):
        for each in value.values() if isinstance(value, dict) else value:
            if isinstance(each, dict | list):
                visit(each)
        if isinstance(value, dict):
            kind, text = value.get("type"), value.get("text") or value.get("content")
            is_thought = kind == "reasoning_text"
            found["thoughts"] += text if is_thought else value.get("thinking") or ""
            found["thoughts"] += thought if type(thought := value.get("reasoning")) is str else ""
            found["answer"] += text if type(text) is str and not is_thought else ""
            found["tools"] += value.get("name") or ""

    lines = [line.removeprefix(b"data: ") for line in reply.body.splitlines()]
    events = [json.loads(line) for line in lines if line.startswith(b"{")]
    last = events[-1].get("response", events[-1])  # a Response's last event repeats all of it
    visit(last.get("output", events))
    return tuple(text.strip() for text in found.values())


@pytest.mark.parametrize(
    ("template", "family", "thoughts"),
    [
        ("qwen3_5_nothink", {"model_type": "qwen3"}, "So\n</think>\n\n"),
        ("gemma4_v10", GEMMA, "<|channel>thought\nSo\n<channel|>"),
    ],
)
def test_thoughts_come_apart_on_each_api(tmp_path, template, family, thoughts):
    """Neither model thinks unless asked to, though Qwen's parser assumes that it does."""
    model = make_model_with_template(tmp_path / "model", template, **family)
    front = FrontEnd(model, edit_args=reasoning.add_parser)
    plain = Paths(front.app, front.fast)
    with_tools = front.run(WithTools(plain, front.engine, ("generate",)).paths())
    written = samples.Template(front.engine.renderer, front.app.state.args)
    endings = {False: written.encode("Yes"), True: written.tool_calls(samples.NAMES[:1])}
    cases = product(TOOLS, (False, True), (None, False, True), (False, True))
    for path, stream, switch, calls in cases:
        body = {"model": "tiny", "stream": stream, "store": False, "max_tokens": 200}
        body["input" if path == "/v1/responses" else "messages"] = [samples.QUESTION]
        body |= {} if switch is None else {"chat_template_kwargs": {"enable_thinking": switch}}
        body |= {"tools": TOOLS[path]} if calls else {}
        thinks = bool(switch)
        ids = written.encode(thoughts * thinks) + endings[calls] + [front.tokenizer.eos_token_id]
        front.core.steps = [[each] for each in ids]
        front.app, front.fast = with_tools if may_call_tools(body) else plain
        reply = front.run(front.by_fast_path(Call(path, body)))
        expected = ("So" * thinks, "Yes" * (not calls), samples.NAMES[0] * calls)
        assert gathered(reply) == expected, (path, body, reply.body)
    front.close()


def test_skipping_a_parser_between_its_delimiters_changes_no_delta():
    """On every parser of vLLM's for which the fast path would do that."""
    from transformers import AutoTokenizer
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.parser import ParserManager

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder(SMOLLM))
    marks = ["<think>", "</think>", "<|channel>", "<channel|>", "<tool_call>", "</tool_call>"]
    marks += ["[THINK]", "[/THINK]", "[TOOL_CALLS]"]
    tokenizer.add_tokens(marks)
    vocabulary = tokenizer.get_vocab()
    tokenizer.get_vocab = lambda: vocabulary
    words = [*marks, *[" one two three", "thought", "\n", " ", ".\n\n", "<", " {", "[", " to"] * 3]
    pairs = [(None, name) for name, _ in search.registered("reasoning")]
    pairs += [(name, None) for name, _ in search.registered("tool")]
    pairs += [("hermes", "qwen3"), ("qwen3_xml", "nemotron_v3"), ("gemma4", "gemma4")]
    rng, rules, skipped = random.Random(0), deltas.CallRules(are_sent=True), Counter()
    for pair in pairs:
        body = {"messages": [], "tools": samples.TOOLS if pair[0] else None}
        request = ChatCompletionRequest.model_validate(body)
        try:
            kind = ParserManager.get_parser(*pair, True)
            found = deltas.delimiters_of(kind(tokenizer))
        except Exception:
            continue  # this tokenizer lacks its tokens
        for _ in range(12 if found and kind.__base__.__name__ == "DelegatingParser" else 0):
            ids = tokenizer.encode("".join(rng.choices(words, k=25)))
            plain = deltas.ParsedDeltas(kind(tokenizer), request, [1], rules)
            ours = deltas.SkippingDeltas(found, int, kind(tokenizer), request, [1], rules)
            for count, token in enumerate(ids, 1):
                piece = (tokenizer.decode(token), [token], count == len(ids))
                sent = [re.sub(rb'"id":"[^"]*"', b"", x.next(*piece) or b"") for x in (ours, plain)]
                assert sent[0] == sent[1], (pair, tokenizer.decode(ids[:count]))
                skipped[pair] += bool(ours._texts)
            assert ours.reasoning_tokens(ids) == plain.reasoning_tokens(ids), pair
    assert all(skipped[None, name] > 50 for name in ("qwen3", "gemma4", "nemotron_v3"))
    assert skipped["hermes", None] > 50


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
    assert tools.is_left_to_us(Config({"model": "m", "reasoning_parser": "qwen3"}))
    for flags in ({"tool_call_parser": "hermes"}, {"enable_auto_tool_choice": False}):
        assert not tools.is_left_to_us(Config({"model": "m"} | flags))
    nested = {"structured_outputs_config": {"reasoning_parser": "qwen3"}}
    for flags in ({"reasoning_parser": "qwen3"}, nested, {"reasoning_parser": "none"}):
        args = vllm_args.parse(config := Config({"model": "m"} | flags))
        assert not reasoning.is_left_to_us(config, args)
    assert not args.reasoning_parser


def test_only_a_request_that_may_call_a_tool_meets_the_parser():
    choices = (
        '["auto", "required", {"type": "any"}, {"type": "function"}, "none", {"type": "none"}]'
    )
    outcomes = [may_call_tools({"tools": [1], "tool_choice": each}) for each in json.loads(choices)]
    assert outcomes == [True] * 4 + [False] * 2
    empty = [{"tools": []}, {"tools": [1], "tool_choice": None}, {"tool_choice": {"type": "auto"}}]
    assert all(map(may_call_tools, [{"tools": [1]}, *empty]))
    assert not any(map(may_call_tools, [None, [], {}, {"tools": None, "tool_choice": None}]))
