"""What is kept of open requests, and how the one that kills engines is found."""

import random
from types import SimpleNamespace

import pytest

from tsvllm.engine.requests.owner import Owner
from tsvllm.engine.requests.records import MOST_DEATHS, PROGRESS_TOKENS, Records

LENGTH = 60


def add(records, name, **owner):
    records.add(SimpleNamespace(request_id=name), Owner(**owner))


def output(name, last=False):
    return SimpleNamespace(request_id=name, new_token_ids=[7], finish_reason=1 if last else None)


def run(records, dies):
    """Steps a pretended engine until all have ended. Gives the deaths, the blamed and the whole."""
    deaths, blamed, whole = 0, [], []
    while len(records):
        while records.take_next():
            pass
        lengths = {name: len(record.tokens) for name, record in records.sent.items()}
        assert lengths, "requests are held for ever"
        if dies(lengths):
            deaths += 1
            for culprit in records.engine_died():
                blamed.append(culprit.request.request_id)
                records.remove(blamed[-1])
        else:
            whole += [name for name, length in lengths.items() if length == LENGTH - 1]
            records.note([output(name, name in whole) for name in lengths])
    return deaths, blamed, whole


@pytest.mark.parametrize("seed", range(40))
def test_the_culprit_alone_is_blamed_at_the_third_death(seed):
    rng, records = random.Random(seed), Records()
    names = [str(n) for n in range(rng.randint(1, 12))]
    poison, fatal_token = rng.choice(names), rng.choice([0, 1, 5, 30])
    for name in names:
        add(records, name)
    deaths, blamed, whole = run(records, lambda lengths: lengths.get(poison, -1) >= fatal_token)
    assert (deaths, blamed) == (3, [poison])
    assert sorted(whole) == sorted(set(names) - {poison})


def test_deaths_on_other_replicas_count():
    records = Records()
    for name in "abc":
        add(records, name, deaths_elsewhere=2)
    assert run(records, lambda lengths: lengths.get("b") == 30) == (1, ["b"], ["a", "c"])


def test_kills_from_outside_blame_no_one_who_gets_further():
    records, fatal = Records(), set(range(1, LENGTH, PROGRESS_TOKENS + 1))
    add(records, "a")
    kills = len(fatal)

    def dies(lengths):
        return lengths["a"] in fatal and not fatal.remove(lengths["a"])

    assert run(records, dies) == (kills, [], ["a"])


def test_a_request_that_kills_each_engine_a_little_later_is_stopped_too():
    records = Records()
    add(records, "a")
    for _ in range(MOST_DEATHS):
        records.take_next()
        records.note([output("a")] * (PROGRESS_TOKENS + 1))
        records.take_next()
        blamed = records.engine_died()
    assert [record.deaths for record in blamed] == [MOST_DEATHS]
