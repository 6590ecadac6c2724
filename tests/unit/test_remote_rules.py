"""A remote model's config, its events and its estimates."""

import asyncio
import itertools
import json
import random

import pytest

from tsvllm.config import dump_config, load_config
from tsvllm.config.loader import with_options
from tsvllm.controller.models.planner import Claim, MemoryPlanner, Use
from tsvllm.errors import ConfigError
from tsvllm.worker.pipeline import presets, sse
from tsvllm.worker.remote.usage import Count

CLEAN = """\
handler:
  fallbacks: [other]
  remote:
    name: org/big
    url: https://api.example.com/v1
    api_key_env: PROVIDER_KEY
    max_model_len: 9000
"""


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "c.yaml").write_text(text)
        return load_config(tmp_path / "c.yaml")

    return load


def test_it_is_written_as_it_was_read_and_takes_no_engines_options(load, monkeypatch):
    monkeypatch.setenv("PROVIDER_KEY", " sk-1\n")
    config = load(CLEAN)
    assert (config.name, config.names, config.remote_key()) == ("org-big", ["org/big"], "sk-1")
    assert load(dump_config(config)) == config == with_options(config, {"max_model_len": 8})
    assert "sk-1" not in dump_config(config)


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("https://", "", r"c.yaml:5: 'url' must be like"),
        ("https://", "https://me:sk-1@", "no login"),
        ("PROVIDER_KEY", "sk-1", "the name of the variable"),
        ("api_key_env: PROVIDER_KEY", "api_key: sk-1", "api_key_env"),
        ("    name: org/big\n", "", "needs a 'name' and a 'url'"),
        ("[other]", "[org/big]", "is this model itself"),
        ("fallbacks: [other]", "vllm_engine_config: {model: x}", "cannot have 'model'"),
        ("fallbacks: [other]", "standby: true", "cannot have 'standby'"),
    ],
)
def test_a_mistake_is_named_and_no_secret_is_repeated(load, old, new, problem):
    with pytest.raises(ConfigError, match=problem) as raised:
        load(CLEAN.replace(old, new))
    assert "sk-1" not in str(raised.value)


@pytest.mark.parametrize(
    ("path", "sent"),
    [
        ("/v1/chat/completions", {"max_completion_tokens": 2, "stop": "."}),
        ("/v1/messages", {"max_tokens": 2, "stop_sequences": ["."]}),
    ],
)
def test_a_preset_goes_in_the_names_of_its_api(path, sent):
    presets.fill_in(body := {}, {"max_completion_tokens": 2, "stop": "."}, path, is_remote=True)
    assert body == sent


def test_it_evicts_nobody_and_is_never_evicted():
    local = Claim("local", {"gpu0": 1}, Use.SERVING, idle_s=9)
    moves = MemoryPlanner([local, far := Claim("far", {}, Use.WAITING, is_remote=True)], 1).plan()
    assert (moves.load, moves.evict) == ([far], [])
    far.use, far.idle_s = Use.SERVING, 99
    assert MemoryPlanner([local, far, Claim("new", {}, Use.WAITING)], 1).plan().evict == [local]


@pytest.mark.parametrize("seed", range(20))
def test_events_are_the_same_however_they_are_spelt_and_cut(seed):
    chance = random.Random(seed)
    sent = [{"text": "".join(chance.choices("a:é \n\r\u2028\x85", k=9))} for _ in range(9)]
    end, space = chance.choice(["\n", "\r\n"]), chance.choice(["", " "])
    lines = []
    for event in sent:
        text = json.dumps(event, ensure_ascii=False, indent=chance.choice([None, 1]))
        lines += ["event: x", *(f"data:{space}{line}" for line in text.split("\n")), ": hi", ""]
    stream = (end.join(lines) + end).encode()
    cuts = [0, *sorted(chance.sample(range(len(stream)), 40)), len(stream)]

    async def read():
        async def pieces():
            for start, stop in itertools.pairwise(cuts):
                yield stream[start:stop]

        return [json.loads(data) async for data in sse.read(pieces()) if data]

    assert asyncio.run(read()) == sent


def test_an_estimate_leaves_out_media_and_yields_to_the_servers_own_usage():
    count = Count(b'{"url":"data:image/png;base64,%b","data":"%b"}' % (b"A" * 9999, b"B" * 9999))
    count.note({"choices": [{"text": "12345678"}], "usage": {"prompt_tokens": "many"}})
    assert count.tokens == [7, 0, 2]
    count.note({"usage": {"input_tokens": 5, "cache_read_input_tokens": 4, "output_tokens": 1}})
    count.note({"delta": {"text": "1234"}, "usage": {"input_tokens": None, "output_tokens": 7}})
    assert count.tokens == [9, 4, 7]
