"""Reading requests, and making text of an ensemble's tokens, with no engine."""

import json
import random
from types import SimpleNamespace

import pytest

from tsvllm.config import Limits
from tsvllm.errors import RequestError
from tsvllm.triton.protocol.request import read_body, read_request


def read(body, limits=None):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return read_request(*read_body(data), limits or Limits())


def test_inputs_and_parameters_may_sit_in_either_place():
    fields = {"text_input": ["a"], "stream": True, "return_logprobs": True, "top_k": 3}
    request = read(fields)
    assert request == read({"parameters": fields})
    assert (request.text, request.stream, request.echo) == ("a", True, "")
    assert (request.extras, request.parameters) == ({"logprobs"}, {"top_k": 3})


def test_sampling_parameters_replace_the_others():
    request = read({"text_input": "a", "top_k": 3, "sampling_parameters": '{"stop": ["b"]}'})
    assert request.parameters == {"stop": ["b"]}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "not valid JSON"),
        (b'{"text_input": "a", "top_p": NaN}', "not valid JSON"),
        (b'{"text_input": "\\ud800"}', "not valid UTF-8"),
        (b"[" * 100_000, "nested too deeply"),
        ([], "must be a JSON object"),
        ({"text_input": 5}, "'text_input' must be a string"),
        ({"text_input": ["a", "b"]}, "'text_input' takes one value"),
        ({"text_input": "a", "stream": "yes"}, "'stream' must be true or false"),
        ({"text_input": "a", "id": 1}, "'id' must be"),
        ({"text_input": "a", "parameters": []}, "'parameters' must be"),
        ({"text_input": "a", "parameters": {"text_input": "b"}}, "given twice"),
        ({"text_input": "a", "stop": ["b"]}, "'stop' has invalid type"),
        ({"text_input": "a", "sampling_parameters": {}}, "a string that holds JSON"),
        ({"text_input": "a", "sampling_parameters": "[]"}, "must hold a JSON object"),
        ({"text_input": "a", "sampling_parameters": "[" * 65 + "]" * 65}, "max_json_depth"),
        ({"text_input": "a", "sampling_parameters": json.dumps([0] * 200)}, "max_json_values"),
        ({"text_input": "a", "messages": "[]"}, "exactly one of"),
        ({"messages": "[]"}, "at least one message"),
        ({"messages": '[{"role": "user"}]'}, r"'messages\[0\]'"),
        ({"embedding_request": "{}"}, "/v1/embeddings"),
    ],
)
def test_a_malformed_request_is_refused_by_field(body, message):
    with pytest.raises(RequestError, match=message):
        read(body, Limits(max_json_values=100))


@pytest.mark.imports_vllm
def test_any_parameter_is_refused_or_reaches_the_engine_process_readable():
    from vllm import SamplingParams
    from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

    from tsvllm.engine.generation.run import client_errors
    from tsvllm.engine.generation.sampling import sampling_params

    chance = random.Random(0)
    scalars = [None, True, 0, 1, 3, -1, 0.5, 2**64, -(2**70), "", "2", "nan", "x", "{}"]
    values = [*scalars, *([x] for x in scalars), *({"7": x} for x in scalars), {"regex": "a"}]
    accepted = 0
    for _ in range(4000):
        names = chance.sample(SamplingParams.__struct_fields__, chance.randint(1, 2))
        try:
            with client_errors():
                params = sampling_params({name: chance.choice(values) for name in names}, Limits())
        except RequestError:
            continue
        accepted += 1
        decoded = MsgpackDecoder(SamplingParams).decode(MsgpackEncoder().encode(params))
        assert decoded.max_tokens == params.max_tokens
    assert accepted > 200


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    from vllm.tokenizers import get_tokenizer

    return get_tokenizer(str(tiny_model))


def report(name, number, count, last=False):
    progress = {"request": name, "number": number, "last": last, "echo": "", "extras": {}}
    return progress | {"sequences": [(count, last, False)], "prompt": [1], "options": {}}


@pytest.mark.imports_vllm
def test_interleaved_streams_come_out_whole_wherever_they_are_cut(tokenizer):
    from tsvllm.engine.generation.decoding import Decoder

    chance, decoder = random.Random(0), Decoder(tokenizer, 60)
    words = ["안녕하세요", "👨‍👩‍👧", "🇰🇷", " ", "tea", "é", "\n", "뷁"]
    texts = {str(i): "".join(chance.choices(words, k=12)) for i in range(50)}
    streams = {
        name: SimpleNamespace(left=tokenizer.encode(text), pieces=[])
        for name, text in texts.items()
    }
    while running := [name for name, stream in streams.items() if stream.left]:
        stream = streams[name := chance.choice(running)]
        cut = chance.randint(1, 4)
        tokens, stream.left = stream.left[:cut], stream.left[cut:]
        progress = report(name, len(stream.pieces), len(tokens), last=not stream.left)
        stream.pieces += decoder.reply(tokens, progress)["text_output"]
    assert {name: "".join(stream.pieces) for name, stream in streams.items()} == texts


@pytest.mark.imports_vllm
def test_a_stream_with_a_gap_or_past_its_lifetime_fails(tokenizer):
    from tsvllm.engine.generation.decoding import Decoder

    forgetful, decoder = Decoder(tokenizer, lifetime_s=-1), Decoder(tokenizer, lifetime_s=600)
    forgetful.reply([50], report("old", 0, 1))
    decoder.reply([50], report("new", 0, 1))
    for each, progress in ((forgetful, report("old", 1, 1)), (decoder, report("new", 2, 1))):
        with pytest.raises(RequestError, match="missed a part"):
            each.reply([50], progress)
    assert decoder.reply([50], report("new", 1, 1)) == {"text_output": ["B"]}
