"""What is kept of open requests, and how the one that kills engines is found."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest

from tsvllm.engine.features import Features
from tsvllm.engine.requests.owner import Owner
from tsvllm.engine.requests.records import MOST_DEATHS, PROGRESS_TOKENS, Records

LENGTH = 120


def new_records(features=None):
    features = features or Features()
    features.turn_on("resume")
    return Records(features)


def add(records, name, **owner):
    records.add(SimpleNamespace(request_id=name), Owner(**owner))


def output(name, last=False, token=7):
    return SimpleNamespace(request_id=name, new_token_ids=[token], finish_reason=last or None)


def run(records, dies, sampled=()):
    """Steps a pretended engine until all have ended. Gives the deaths, the blamed and the whole.

    A sampled request gets other tokens from each engine.
    """
    deaths, blamed, lengths, received = 0, [], {}, Counter()
    while len(records):
        while record := records.take_next():
            lengths[record.request.request_id] = len(record.tokens) if record.is_resumed else 0
        lengths = {name: lengths[name] for name in records.sent}
        assert lengths, "requests are held for ever"
        if dies(lengths):
            deaths += 1
            ended = records.engine_died()
            blamed += [culprit.request.request_id for culprit in ended]
        else:
            lengths = {name: length + 1 for name, length in lengths.items()}
            step = [
                output(x, n == LENGTH, deaths if x in sampled else n) for x, n in lengths.items()
            ]
            new, ended = records.drop_repeats(step)
            records.note(new)
            received.update(each.request_id for each in new)
        for record in ended:
            records.remove(record.request.request_id)
    return deaths, blamed, sorted(name for name, count in received.items() if count == LENGTH)


def crowd(rng, features):
    records, names = new_records(features), sorted(str(n) for n in range(rng.randint(2, 12)))
    for name in names:
        add(records, name)
    return records, names, {name for name in names if rng.random() < 0.5}


@pytest.mark.parametrize("seed", range(40))
def test_the_culprit_alone_is_blamed(seed):
    rng, features = random.Random(seed), Features()
    records, names, sampled = crowd(rng, features)
    poison, fatal_token = rng.choice(names), rng.choice([0, 1, 5, 30])
    outcome = run(records, lambda lengths: lengths.get(poison, -1) >= fatal_token, sampled)
    names.remove(poison)
    # One that has tokens is also tried from its start.
    assert outcome == (4 if fatal_token else 3, [poison], names)
    assert features.is_on("resume")


@pytest.mark.parametrize("seed", range(40))
def test_a_crash_that_resuming_causes_is_blamed_on_no_request(seed):
    rng, features = random.Random(seed), Features()
    records, names, sampled = crowd(rng, features)
    kills, fatal_together = [rng.randint(1, 30)], rng.choice([1, 2])

    def dies(lengths):
        if kills and max(lengths.values()) == kills[0]:
            return kills.pop()
        return sum(record.is_resumed for record in records.sent.values()) >= fatal_together

    assert run(records, dies, sampled) == (3, [], sorted(set(names) - sampled))
    assert "when resumed" in features.off["resume"]


def test_kills_from_outside_blame_no_one_who_gets_further():
    records, fatal = new_records(), set(range(1, 60, PROGRESS_TOKENS + 1))
    add(records, "a")
    kills = len(fatal)

    def dies(lengths):
        return lengths["a"] in fatal and not fatal.remove(lengths["a"])

    assert run(records, dies) == (kills, [], ["a"])


@pytest.mark.parametrize("only_if_resumed", [False, True])
def test_deaths_that_come_a_little_later_each_time_end_too(only_if_resumed):
    records, fatal = new_records(), [1]
    add(records, "a")

    def dies(lengths):
        is_spared = only_if_resumed and len(fatal) > 1 and not records.sent["a"].is_resumed
        if lengths["a"] == fatal[-1] and not is_spared:
            fatal.append(fatal[-1] + PROGRESS_TOKENS + 1)
            return True
        return False

    expected = (MOST_DEATHS, [], ["a"]) if only_if_resumed else (MOST_DEATHS + 2, ["a"], [])
    assert run(records, dies) == expected


def test_a_suspect_is_not_sent_to_a_borrowed_engine():
    records = new_records()
    add(records, "suspect")
    for _ in range(2):
        records.take_next()
        records.engine_died()
    add(records, "other")
    assert records.take_next(with_suspects=False).request.request_id == "other"
    assert records.take_next(with_suspects=False) is None
