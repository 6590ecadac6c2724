"""Whatever the traffic and however often the engine dies, each reply is the undisturbed one."""

import random
from dataclasses import dataclass, field

import pytest

from modelless import DENSE, VOCABULARY, WINDOWED, Engine
from models import make_tiny_model
from tsvllm.engine.inside import scheduler
from tsvllm.engine.inside.notes import Note

pytestmark = pytest.mark.imports_vllm
GRAMMARS = [r"(ab|cd|[0-9]{3}x){60}", r"[a-f]{7}-([0-9]{4},){40}"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_tiny_model(tmp_path_factory.mktemp("models") / "tiny", 512, vocabulary=VOCABULARY)


@dataclass
class Call:
    prompt: list
    note: dict
    options: dict
    reply: list = field(default_factory=list)


def undisturbed(model, calls, layers):
    """From vLLM's scheduler with nothing of ours, room to spare, and one request at a time."""
    engine, replies = Engine(model, 65536, layers=layers, computes=True, additions=None), {}
    for name, call in calls.items():
        engine.add(name, call.prompt, **call.options)
        replies[name] = []
        while engine.has_work:
            replies[name] += [token for output in engine.step() for token in output.new_token_ids]
    return replies


def random_calls(rng):
    prompts, calls = [[]], {}
    for number in range(24):
        earlier = rng.choice(prompts)
        more = rng.choices(range(VOCABULARY), k=rng.choice([1, 20, 150, 280]))
        # The same prompt again, a next turn, or one that only starts alike.
        prompt = rng.choice([earlier or more, earlier + more, earlier[:40] + more])[:400]
        prompts.append(prompt)
        note = {"key": rng.choice("aabc"), "weight": rng.choice([1, 3]), "wait_s": 60}
        note["batch"] = rng.choice(["", "", "", "background", "background", "urgent"])
        note["conversation"] = rng.choice(["", "", "x", "y"])
        options = {"max_tokens": rng.choice([1, 10, 50, 70]), "priority": rng.randrange(3)}
        options["adapter"] = rng.choice([0, 0, 0, 1, 2, 3])
        options["regex"] = rng.choice([None, None, None, *GRAMMARS])
        for choice in range(rng.choice([1, 1, 2, 3])):  # as the front end splits `n`
            calls[f"{number}-{choice}"] = Call(prompt, note, options | {"seed": choice})
    return calls


@pytest.mark.parametrize("policy", ["fcfs", "priority"])
@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_replies_outlast_kills_and_preemption(model, monkeypatch, seed, is_async, policy):
    monkeypatch.setattr(scheduler, "FEWEST_TOKENS_ON_HOST", 0)
    rng = random.Random(f"{seed} {is_async} {policy}")
    calls = random_calls(rng)
    options = {"is_async": is_async, "policy": policy, "logs_iterations": seed % 2}
    options |= {
        "max_num_seqs": rng.choice([4, 16]),
        "max_num_batched_tokens": rng.choice([64, 512]),
    }
    options["host_tokens"] = [0, 0, 640, 4096][seed]
    options["layers"] = layers = rng.choice([DENSE, WINDOWED])
    cache_tokens = rng.choice([640, 1280]) * (1 + layers.windows)
    engine = Engine(model, cache_tokens, computes=True, **options)
    unsent, open_calls, left, kills = list(calls), {}, set(), 0

    def send(name):
        call = open_calls[name] = calls[name]
        note = Note(tokens=list(call.reply), **call.note)
        engine.add(name, call.prompt, note, **call.options)

    for _ in range(50_000):
        if unsent and rng.random() < 0.15:
            for _ in range(min(len(unsent), rng.randint(1, 6))):
                send(unsent.pop(0))
        if open_calls and rng.random() < 0.002:  # a client hangs up
            left.add(name := rng.choice(list(open_calls)))
            engine.abort(name)
            del open_calls[name]
        if kills < 12 and rng.random() < 0.02:
            engine, kills = Engine(model, cache_tokens, computes=True, **options), kills + 1
            for name in list(open_calls):
                send(name)
        for output in engine.step():
            calls[output.request_id].reply += output.new_token_ids
            if output.finished:
                del open_calls[output.request_id]
        if not (unsent or engine.has_work):
            break
    assert kills and not open_calls
    stayed = {name: call for name, call in calls.items() if name not in left}
    assert {name: call.reply for name, call in stayed.items()} == undisturbed(model, stayed, layers)
    assert engine.scheduler.kv_cache_manager.usage == 0


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("host_tokens", [1280, 8192])
@pytest.mark.parametrize("layers", [DENSE, WINDOWED])
def test_replies_from_the_host_cache_are_right(model, monkeypatch, layers, host_tokens, is_async):
    monkeypatch.setattr(scheduler, "FEWEST_TOKENS_ON_HOST", 0)
    options = {"host_tokens": host_tokens * (1 + layers.windows), "layers": layers}
    engine = Engine(model, 1280 * (1 + layers.windows), computes=True, is_async=is_async, **options)
    rng, calls = random.Random(0), {}

    def send(name, prompt):
        calls[name] = Call(prompt, {}, {"max_tokens": rng.randint(5, 30)})
        engine.add(name, prompt, Note(wait_s=60), **calls[name].options)

    for number in range(7):
        send(str(number), rng.choices(range(VOCABULARY), k=300))
    while engine.has_work:
        for output in engine.step():
            call = calls[output.request_id]
            call.reply += output.new_token_ids
            if output.finished and len(output.request_id) < 5:
                send(output.request_id + "+", call.prompt + call.reply)
    assert engine.loads > 4
    assert {name: call.reply for name, call in calls.items()} == undisturbed(model, calls, layers)
    assert engine.scheduler.kv_cache_manager.usage == 0


@pytest.mark.parametrize("note", [Note(tokens=[5]), Note(is_repeat=True), Note()])
def test_only_a_first_engine_reads_the_blocks_of_a_prefiller(model, note):
    extra = {"kv_transfer_params": {"do_remote_prefill": True}}
    request = Engine(model, 640).add("a", [1, 2], note, extra_args=extra)
    assert request.kv_transfer_params["do_remote_prefill"] == (note == Note())
