"""The queue's policy, on vLLM's real scheduler and KV cache, in simulated time."""

import pytest

from modelless import DENSE, HYBRID, VOCABULARY, WINDOWED, Device, Engine, offloading_connector
from models import make_tiny_model
from simulated_users import Turn, agents, cached_part, of, one_offs, p95, run, words
from tsvllm.engine.inside.notes import Note

pytestmark = pytest.mark.imports_vllm
CACHE_TOKENS, TASK_TOKENS = 32768, 2000  # about 13 conversations fit
# With conversations this short, prefill must be slower to take the part that it has for real ones.
SLOW = {"device": Device(token_s=100e-6), "max_num_batched_tokens": 1024}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_tiny_model(tmp_path_factory.mktemp("models") / "tiny", 16384, vocabulary=VOCABULARY)


def held(wait_s=60, key="agents"):
    return Note(key=key, wait_s=wait_s)


def turns_of(model, clients, seconds=40, **options):
    return run(Engine(model, CACHE_TOKENS, is_async=True, **options), clients, seconds)


@pytest.mark.parametrize(
    ("layers", "count"),
    [(DENSE, 24), (WINDOWED, 17), (HYBRID, 14)],
    ids=["dense", "window", "state"],
)
def test_agents_that_outgrow_the_cache_stay_cached_and_wait_little_longer(model, layers, count):
    ours, plain = (
        turns_of(model, agents(count, TASK_TOKENS, 0.2, held(s), 16), 30, layers=layers, **SLOW)
        for s in (60, 0)
    )
    assert cached_part(plain) < 0.1 and cached_part(ours) > 0.3
    assert len(ours) > 1.3 * len(plain)
    assert p95(turn.ttft for turn in ours) < 2.1 * p95(turn.ttft for turn in plain)


@pytest.mark.parametrize(("count", "pause_s"), [(6, 0.2), (60, 10)], ids=["all fit", "slow tools"])
def test_nothing_is_lost_where_waiting_would_not_pay(model, count, pause_s):
    ours, plain = (turns_of(model, agents(count, TASK_TOKENS, pause_s, held(s))) for s in (60, 0))
    assert len(ours) >= 0.98 * len(plain)
    assert p95(turn.ttft for turn in ours) <= 1.1 * p95(turn.ttft for turn in plain)


@pytest.mark.parametrize("layers", [DENSE, WINDOWED, HYBRID], ids=["dense", "window", "state"])
def test_a_host_cache_no_larger_than_the_devices_doubles_the_conversations_kept(model, layers):
    def count_kept(host_tokens):
        engine = Engine(model, CACHE_TOKENS, host_tokens=host_tokens, layers=layers, is_async=True)
        prompts = [words(TASK_TOKENS) for _ in range(40)]
        turns = [Turn(prompt, 300, held()) for prompt in prompts]
        turns += [Turn(prompt + words(20), 1, held()) for prompt in reversed(prompts)]
        return sum(turn.cached > 0.9 * TASK_TOKENS for turn in run(engine, [iter(turns)], 1000))

    assert count_kept(CACHE_TOKENS) >= 1.7 * count_kept(0) > 0


def test_short_chats_and_batches_cost_no_copy_to_the_host(model):
    engine = Engine(model, CACHE_TOKENS, host_tokens=CACHE_TOKENS, is_async=True)
    clients = one_offs(32, 256, 32, held()) + one_offs(4, TASK_TOKENS, 8, Note(batch="background"))
    assert sum(len(turn.prompt) for turn in run(engine, clients, 5)) > 3 * CACHE_TOKENS
    assert not engine.stores


@pytest.mark.parametrize("tiers", [{}, {"spec_name": "TieringOffloadingSpec"}])
def test_conversations_are_counted_against_the_ram_of_vllms_own_connector(model, tiers):
    engine = Engine(model, CACHE_TOKENS, connector=offloading_connector(5000, **tiers))
    assert engine.scheduler._queue.conversations.capacity == 5000
    engine.scheduler.shutdown()


def test_requests_that_never_return_are_not_held(model):
    ours, plain = (turns_of(model, one_offs(40, 2000, 32, held(s)), 10) for s in (60, 0))
    assert [turn.ttft for turn in ours] == [turn.ttft for turn in plain]


def test_a_short_request_is_not_held_behind_agents(model):
    light = held()
    clients = agents(60, TASK_TOKENS, 0.2, held()) + one_offs(1, 300, 8, light, pause_s=0.5)
    turns = turns_of(model, clients)
    assert p95(turn.ttft for turn in of(light, turns) if turn.sent > 12) < 0.5  # two long steps
    assert max(turn.ttft for turn in turns) > 3


def test_no_request_is_held_past_its_limit(model):
    turns = turns_of(model, agents(24, TASK_TOKENS, 0.2, held(3), 16), 20, **SLOW)
    assert 3 < max(turn.ttft for turn in turns if turn.sent > 8) < 4.5


def test_a_key_with_few_agents_does_not_wait_for_one_with_many(model):
    many, few = held(key="many"), held(key="few")
    clients = agents(22, TASK_TOKENS, 0.2, many, 16) + agents(3, TASK_TOKENS, 0.2, few, 16, seed=1)
    turns = [turn for turn in turns_of(model, clients, 25, **SLOW) if turn.sent > 10]
    assert max(turn.ttft for turn in of(few, turns)) < 2
    assert cached_part(of(few, turns)) > 0.6


def test_a_batch_alone_has_the_whole_engine(model):
    lines, plain = (
        turns_of(model, one_offs(300, 64, 64, Note(batch=b)), 5) for b in ("background", "")
    )
    assert len(lines) == len(plain)


@pytest.mark.parametrize("splits_prompts", [True, False])
def test_on_a_slow_device_a_batch_keeps_its_steps_short_and_its_speed(model, splits_prompts):
    slow = {"device": Device(0.05, 0, 0.005), "enable_chunked_prefill": splits_prompts}
    light = held(key="light")

    def latecomer():
        yield 30
        yield Turn(words(16), 2, light)

    lines, plain = (one_offs(64, 300, 4, Note(batch=batch)) for batch in ("background", ""))
    ours, plain = (turns_of(model, [latecomer(), *each], 400, **slow) for each in (lines, plain))
    [ttft], [plain_ttft] = ([turn.ttft for turn in of(light, each)] for each in (ours, plain))
    assert ttft < 6 and plain_ttft > 40
    assert len(ours) > 0.9 * len(plain)


def test_a_batch_yields_to_a_light_user_and_keeps_over_half_its_speed(model):
    light, line = held(key="light"), Note(key="night", batch="background")
    [user], [same_user] = (one_offs(1, 128, 32, light, pause_s=0.3) for _ in range(2))
    alone = turns_of(model, [user], 20)
    own = turns_of(model, one_offs(128, 128, 128, line), 20, max_num_seqs=64)
    both = turns_of(model, [same_user, *one_offs(128, 128, 128, line)], 20, max_num_seqs=64)
    beside = of(light, both)[2:]
    assert p95(turn.tpot for turn in beside) < 1.5 * p95(turn.tpot for turn in alone)
    assert p95(turn.ttft for turn in beside) < 3 * p95(turn.ttft for turn in alone)
    assert len(of(line, both)) > 0.5 * len(own)


def test_a_batch_leaves_peoples_conversations_in_the_cache(model):
    people, line = held(), Note(key="night", batch="background")
    clients = agents(4, TASK_TOKENS, 2, people) + one_offs(64, 1000, 16, line)
    turns = turns_of(model, clients)
    undisturbed = turns_of(model, agents(4, TASK_TOKENS, 2, people))
    assert cached_part(of(people, turns)) > 0.95 * cached_part(undisturbed)
    assert of(line, turns)


def test_two_keys_batches_share_by_weight(model):
    small, large = (Note(key=str(weight), weight=weight, batch="background") for weight in (1, 3))
    clients = one_offs(64, 64, 32, small) + one_offs(64, 64, 32, large)
    turns = turns_of(model, clients, 10, max_num_seqs=16)
    assert len(of(large, turns)) / len(of(small, turns)) == pytest.approx(3, rel=0.1)
