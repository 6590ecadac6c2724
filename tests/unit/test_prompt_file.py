import json
import random
from contextlib import suppress

import pytest

from tsvllm.errors import ConfigError
from tsvllm.measure.load.prompt_file import read_prompts
from tsvllm.measure.load.workload import Prompt

MESSAGES = [{"role": "user", "content": "안녕"}]
RECORDS = [{"prompt": "한 줄\u2028둘", "max_tokens": 12}, {"id": 7, "messages": MESSAGES}]
PROMPTS = [Prompt("한 줄\u2028둘", 12), Prompt(MESSAGES)]
CLEAN = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


@pytest.fixture
def read(tmp_path):
    def read(data):
        path = tmp_path / "내 prompts.jsonl"
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return read_prompts(path)

    return read


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.rstrip().replace("12", '"12"').replace("max_tokens", "max-tokens"),
        CLEAN.replace("12", "12.0")
        .replace("max_tokens", "output_tokens")
        .replace("prompt", "Prompt"),
        CLEAN.replace('"id": 7', '"max_tokens": null, "prompt": null')
        .replace("[", "")
        .replace("]", ""),
        json.dumps(RECORDS, indent=2),
        "\n".join(json.dumps({"custom_id": "a", "body": record}, indent=1) for record in RECORDS),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(read, data):
    assert read(data) == PROMPTS


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("What is the time?", "not JSON"),
        ('{"text": "a"}', "this one has 'text'"),
        ('{"prompt": ""}', "not empty"),
        ('{"messages": ["a"]}', "role"),
        ('{"prompt": "a", "max_tokens": "1,024"}', "whole number"),
        ('{"prompt": "a", "max_tokens": true}', "whole number"),
        ('{"prompt": "a", "max_tokens": Infinity}', "whole number"),
        ("[" * 100_000, "nested"),
    ],
    ids=range(8),
)
def test_a_bad_line_is_named(read, line, problem):
    with pytest.raises(ConfigError, match=f"jsonl:4: .*{problem}"):
        read(f"{CLEAN}\n{line}\n")


def test_a_damaged_file_is_read_or_refused(read):
    rng = random.Random(0)
    accepted = 0
    for _ in range(1000):
        data = bytearray(CLEAN.encode())
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.randint(0, 9)] = rng.choice([b"", b"[", b"{}", b'"', b"0", b"\xff"])
        with suppress(ConfigError):
            assert all(prompt.content for prompt in read(bytes(data)))
            accepted += 1
    assert accepted > 10
