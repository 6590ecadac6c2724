import json
import random

import pytest

from tsvllm import guards
from tsvllm.config import Limits
from tsvllm.worker.process import monitor

TRICKY = ['"', "\\", '\\"', "[[[[", "{,,,", "]}", "\\\\", "한", "\u2200\u5b5b"]


def random_value(rng, depth):
    """A value, how deep it is, and how many lists and objects it has."""
    if not depth or rng.random() < 0.2:
        return rng.choice([1, None, "".join(rng.choices(TRICKY, k=4))]), 0, 0
    items = [random_value(rng, depth - 1) for _ in range(rng.randint(1, 3))]
    values = [item[0] for item in items]
    if rng.random() < 0.5:
        values = {f"{rng.choice(TRICKY)}{i}": value for i, value in enumerate(values)}
    return values, 1 + max(item[1] for item in items), 1 + sum(item[2] for item in items)


@pytest.mark.parametrize("seed", range(60))
def test_depth_and_size_are_counted_exactly_whatever_the_strings_hold(seed):
    rng = random.Random(seed)
    inner, depth, objects = random_value(rng, 5)
    value, depth, objects = [[inner]], depth + 2, objects + 2
    body = json.dumps(value, ensure_ascii=False).encode(
        rng.choice(["utf-8", "utf-16", "utf-8-sig"])
    )
    assert guards.parse_json(body, Limits(max_json_depth=depth, max_json_objects=objects)) == value
    for key, limit in (("max_json_depth", depth - 1), ("max_json_objects", objects - 1)):
        with pytest.raises(guards.Refusal, match=key):
            guards.parse_json(body, Limits(**{key: limit}))


@pytest.mark.parametrize(
    ("payload", "refused"),
    [
        ({"n": 128}, False),
        ({"n": 129.0}, True),
        ({"n": 10**400}, True),
        ({"n": [1]}, False),
        ({"prompt": [1] * 5000}, False),
        ({"prompt": [[1]] * 2049}, True),
        ({"prompt": ["a"] * 100, "n": 100}, True),
        ({"documents": ["a"] * 2049}, True),
    ],
)
def test_the_work_of_one_request(payload, refused):
    try:
        guards.check_work(payload, "/v1/completions", Limits())
    except guards.Refusal:
        assert refused
    else:
        assert not refused


def test_nothing_that_breaks_a_line_survives():
    text = "".join(map(chr, range(0x3000)))
    assert len(monitor.one_line(text).splitlines()) == 1
    assert "\x1b" not in monitor.one_line(text)
