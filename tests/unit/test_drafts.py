"""The rule for the number of drafts, on made-up replies and a made-up device."""

import random

import pytest

from tsvllm.engine.inside.queue.drafts import DraftRule
from tsvllm.engine.lifecycle.drafts import schedule

MOST_DRAFTS = [15] * 17 + [7] * 16 + [3] * 32 + [0] * 192


def noise(rng):
    while True:
        yield rng.randrange(50_000), False


def copying(run_length, share):
    """Runs that are copied from the prompt, between new tokens. `share` of all are copied."""

    def text(rng):
        while True:
            start = rng.randrange(1000 - run_length)
            # The first token of a run cannot be guessed, since nothing has matched yet.
            yield from ((token, token > start) for token in range(start, start + run_length))
            for _ in range(round(run_length * (1 - share) / share)):
                yield 1000 + rng.randrange(50_000), False

    return text


def fast_gpu(size, drafts):
    return 0.007 * (1.04 if drafts else 1) + max(0, size * (1 + drafts) - 128) * 25e-6


def slow_gpu(size, drafts):
    """It has no arithmetic to spare."""
    return 0.001 * size * (1 + drafts)


class Engine:
    def __init__(self, size, device=fast_gpu):
        self.rule, self.device, self.rng = DraftRule(MOST_DRAFTS), device, random.Random(0)
        self.contexts = {str(number): list(range(1000)) for number in range(size)}

    def run(self, text, steps, fixed=None):
        """Gives the tokens a second, and the number of drafts in each step."""
        texts, tokens, seconds, counts = {x: text(self.rng) for x in self.contexts}, 0, 0, []
        for _ in range(steps):
            counts.append(self.rule.choose(list(texts)) if fixed is None else fixed)
            for name, context in self.contexts.items():
                before = len(context)
                for token, can_be_guessed in texts[name]:
                    context.append(token)
                    if not can_be_guessed or len(context) - before > counts[-1]:
                        break
                self.rule.note_output(name, context, counts[-1], len(context) - before)
                tokens += len(context) - before
            step_s = self.device(len(texts), counts[-1]) * self.rng.uniform(0.99, 1.01)
            self.rule.note_step(len(texts), counts[-1], step_s)
            seconds += step_s
        return tokens / seconds, counts


@pytest.mark.parametrize("size", [1, 16, 64])
def test_noise_gets_no_drafts(size):
    assert not any(Engine(size).run(noise, 300)[1])


@pytest.mark.parametrize("device", [fast_gpu, slow_gpu])
@pytest.mark.parametrize("text", [copying(60, 0.9), copying(5, 0.3)], ids=["edits", "prose"])
@pytest.mark.parametrize("size", [1, 8, 64])
def test_it_comes_near_the_best_fixed_number(size, text, device):
    allowed = {count for count in MOST_DRAFTS if count <= MOST_DRAFTS[size]}
    best = max(Engine(size, device).run(text, 200, count)[0] for count in allowed)
    assert Engine(size, device).run(text, 1000)[0] > 0.9 * best


def test_every_engine_has_a_batch_size_without_drafts():
    assert (
        schedule(None) == schedule(256) == [(1, 16, 15), (17, 32, 7), (33, 64, 3), (65, 65536, 0)]
    )
    assert schedule(20) == [(1, 16, 15), (17, 19, 7), (20, 65536, 0)]


def test_a_full_batch_gets_none_whatever_it_copies():
    assert not any(Engine(100).run(copying(60, 0.9), 20)[1])


def test_drafts_begin_as_a_reply_begins_to_copy_and_end_after_it():
    engine = Engine(1)
    engine.run(noise, 100)
    _, counts = engine.run(copying(200, 1), 20)
    assert any(counts[:5]) and counts[-1] == 15
    _, counts = engine.run(noise, 100)
    assert not any(counts[-40:])
