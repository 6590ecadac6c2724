"""The fast path beside vLLM's own route, in one process, on real tokenizers and templates."""

import asyncio
import json
import random
import re
from collections import Counter
from itertools import zip_longest
from unittest import mock

import msgspec
import pytest
from prometheus_client import REGISTRY

import random_chats
from scripted_engine import Call, FrontEnd, Reply, make_weightless_model
from tsvllm.engine.exchange import CHAT, COMPLETIONS

pytestmark = pytest.mark.imports_vllm

AUTO = "--enable-auto-tool-choice"
SERVERS = {
    "hermes": ("HuggingFaceTB/SmolLM2-135M-Instruct", AUTO, "--tool-call-parser=hermes"),
    "reasoning": (
        *("HuggingFaceTB/SmolLM3-3B", AUTO),
        *("--tool-call-parser=qwen3_coder", "--reasoning-parser=qwen3"),
    ),
    "granite": ("ibm-granite/granite-3.3-2b-instruct", AUTO, "--tool-call-parser=granite"),
    "no parser": ("allenai/OLMo-2-0425-1B-Instruct", "--stream-interval=3"),
}
CALL = '{"name": "weather", "arguments": {"city": "서울"}}'
XML_CALL = "<function=weather>\n<parameter=city>\n서울\n</parameter>\n</function>"
ANSWERS = [
    *(f"<tool_call>\n{call}\n</tool_call>" for call in (CALL, XML_CALL)),
    *(
        f"So.<tool_call>{call}</tool_call>\n<tool_call>{call}</tool_call>"
        for call in (CALL, XML_CALL)
    ),
    *(f"<|tool_call|>[{CALL}]", f"[{CALL.replace('arguments', 'parameters')}]", "a <tool b"),
]
THOUGHTS = "<think>First one, and then \n\n another a < b of them. \n</think>Some words come. "
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
# The counts and sizes among vLLM's metrics. The others are times.
_IS_COUNT = re.compile(r"vllm:(.*_total|.*_count|.*_tokens_(sum|bucket))")


@pytest.fixture(scope="module", params=SERVERS)
def front(request, tmp_path_factory):
    repository, *options = SERVERS[request.param]
    model = make_weightless_model(tmp_path_factory.mktemp("scripted") / "model", repository)
    front = FrontEnd(model, *options)
    front.name = request.param
    yield front
    front.close()


def count(name):
    return REGISTRY.get_sample_value(f"tsvllm_{name}_total", {"model_name": "tiny"})


def vllm_counts():
    samples = (sample for metric in REGISTRY.collect() for sample in metric.samples)
    return Counter(
        {(s.name, str(s.labels)): s.value for s in samples if _IS_COUNT.fullmatch(s.name)}
    )


def observe(front, serve, call):
    """All that a client and the engine get to see of one request."""
    front.core.added.clear()
    reply = front.run(serve(call))
    assert reply.ended and not reply.error and not front.engine.output_processor.request_states
    body = re.sub(rb'"created":\d+|chatcmpl-tool-\w+| at 0x\w+', b"", reply.body).decode()
    # vLLM stops counting a prompt at the limit, and the token cache counts it all.
    body = re.sub(r"(at least )?\d+ input tokens|(?<=input_tokens, value=)\d+", "", body)
    for_engine = [
        msgspec.structs.asdict(request)
        | {"request_id": request.request_id[:-8], "arrival_time": None}
        | {"sampling_params": msgspec.to_builtins(request.sampling_params)}
        for request in front.core.added
    ]
    return reply.status, reply.content_type, body.split("\n\n"), for_engine


def assert_same(ours, theirs, call):
    """Part by part, so that a failure shows where they differ."""
    assert ours[:2] == theirs[:2], (call, ours, theirs)
    for our_event, their_event in zip_longest(ours[2], theirs[2]):
        if our_event != their_event:
            pytest.fail(f"ours: {our_event}\nvLLM: {their_event}\n{call!r}")
    for our_request, their_request in zip(ours[3], theirs[3], strict=True):
        assert our_request == their_request, call


def same(front, call):
    ours = observe(front, front.by_fast_path, call)
    with front.as_vllm_ships():
        assert_same(ours, observe(front, front.by_route, call), call)
    return ours


def random_script(rng, front, specials):
    answer = rng.choice([*ANSWERS, *(random_chats.text(rng, specials, 30) for _ in range(5))])
    answer = (
        rng.choice(["", "", "<think>\n생각 🙂\n</think>\n\n", "So.</think>", THOUGHTS]) + answer
    )
    ids = front.tokenizer.encode(answer, add_special_tokens=False)
    ids += [front.tokenizer.eos_token_id]
    steps = []
    while ids:
        size = rng.choice([1, 1, 1, 1, 3])  # as with speculative decoding
        steps, ids = [*steps, ids[:size]], ids[size:]
    ends = [(steps, "STOP")] * 12 + [(steps, "ERROR"), (steps, "ABORT"), (steps[:1], "ERROR")]
    return rng.choice([*ends, ([[]], "ABORT"), ([[]], "ERROR"), ([[], *steps], "STOP")])


def random_calls(rng, front, clients):
    """Each call with the script of its answer."""
    specials = sorted(front.tokenizer.get_added_vocab())[-30:] + front.tokenizer.all_special_tokens
    for _ in range(clients):
        is_chat = rng.random() < 0.8
        options = random_chats.options(rng, is_chat)
        names = ["max_tokens", "seed", "priority", "user", "request_id"]
        names = rng.sample(names + ["max_completion_tokens"] * is_chat, rng.randint(0, 3))
        headers = {"x-vllm-priority": "-3", "x-data-parallel-rank": "0", "x-session-id": "s"}
        for messages in random_chats.conversation(rng, specials, turns=4):
            text = random_chats.text(rng, specials, 40)
            prompt = rng.choice([text, text, text, [text], [rng.randrange(999) for _ in range(30)]])
            body = options | random_chats.own_fields(rng, names)
            body |= {"messages": messages} if is_chat else {"prompt": prompt}
            call = Call(
                CHAT if is_chat else COMPLETIONS, body, random_chats.some_of(rng, headers, 0.1)
            )
            yield call, random_script(rng, front, specials)


def test_replies_engine_requests_and_metrics_equal_vllms(front):
    calls = list(random_calls(random.Random(front.name), front, clients=40))

    def run_all(serve):
        before, seen = vllm_counts(), []
        for call, (front.core.steps, front.core.end) in calls:
            seen.append(observe(front, serve, call))
        return seen, vllm_counts() - before

    names = ("fast_path_requests", "fast_path_reused_requests", "token_cache_hit_tokens")
    before = list(map(count, names))
    ours, our_counts = run_all(front.by_fast_path)
    taken, reused, cached = (count(name) - was for name, was in zip(names, before, strict=True))
    with front.as_vllm_ships():
        theirs, their_counts = run_all(front.by_route)
    for call, our, their in zip(calls, ours, theirs, strict=True):
        assert_same(our, their, call)
    assert our_counts == their_counts
    assert any(name == "vllm:generation_tokens_total" for name, _ in our_counts)
    assert taken == len(calls) and reused > len(calls) // 6 and cached > 500
    assert sum(status == 200 for status, *_ in ours) > len(calls) // 3
    events = "".join(event for _, _, body, _ in ours for event in body)
    assert ('"tool_calls":[{"id' in events) == (front.name != "no parser")
    assert ('"delta":{"reasoning":"' in events) == (front.name == "reasoning")


@pytest.mark.parametrize("stream", [False, True])
def test_a_wrong_request_gets_vllms_error_even_after_a_right_one(front, stream):
    front.core.steps, front.core.end = [[50], [51]], "STOP"
    chat, text = HELLO | {"max_tokens": 9, "stream": stream}, {"prompt": "a", "stream": stream}
    wrong_messages = [[1], [{"role": "user"}, {"content": "a"}], [{"role": "user", "content": 1}]]
    wrong_messages += [[{"role": "user", "content": said}] for said in ("a b" * 5000, "\ud800")]
    wrong_messages += [[{"role": "user", "content": [{"type": "text", "text": 1}]}], "Hi", []]
    wrong = [Call(CHAT, chat | {"messages": messages}) for messages in wrong_messages]
    wrong_fields = [{"max_tokens": 0}, {"max_tokens": 9999}, {"seed": 2**63}, {"seed": 2**70}]
    wrong_fields += [{"model": "other"}, {"temperature": -1}, {"logit_bias": {"999999": 1}}]
    wrong_fields += [{"min_tokens": 4999}, {"user": 1}, {"cache_salt": ""}]
    wrong += [Call(CHAT, chat | fields) for fields in wrong_fields]
    wrong += [Call(CHAT, chat, {"x-data-parallel-rank": "1"})]
    prompts = ["", "a b" * 5000, "a" * 10**6, [999999], [-1], [1, "a"], [1] * 4096, "\ud800"]
    wrong += [Call(COMPLETIONS, text | {"prompt": prompt}) for prompt in prompts]
    for call in [Call(CHAT, chat), Call(COMPLETIONS, text)] * 2:
        assert same(front, call)[0] == 200
    for call in wrong:
        _, _, body, for_engine = same(front, call)
        assert '{"error":' in body[0].replace(" ", "") and not for_engine, call


def test_what_vllm_ignores_costs_nothing(front):
    front.core.steps, front.core.end = [[50]], "STOP"
    body = {"stream": True, "stream_options": {"include_obfuscation": False}, "top_logprobs": 0}
    body["messages"] = [{"role": "developer", "content": "Be brief."}, *HELLO["messages"]]
    same(front, Call(CHAT, body))
    before = count("fast_path_reused_requests")
    for extra in ({"metadata": {"run": 1}}, {"metadata": {"run": 2}, "service_tier": "auto"}):
        assert same(front, Call(CHAT, body | extra))[0] == 200
    assert count("fast_path_reused_requests") == before + 2


def test_a_traced_request_takes_the_fast_path_with_its_context(front):
    front.core.steps, front.core.end = [[50]], "STOP"
    context, before = {"traceparent": "00-1", "tracestate": "a=b"}, count("fast_path_requests")
    tracing = front.engine.vllm_config.observability_config
    with (
        mock.patch.object(tracing, "otlp_traces_endpoint", "http://127.0.0.1:9"),
        mock.patch.object(front, "fast", front.fast.for_app(front.app)),
    ):
        [for_engine] = same(front, Call(CHAT, HELLO, context))[3]
    assert for_engine["trace_headers"] == context and count("fast_path_requests") == before + 1


def test_other_routes_use_the_token_cache_but_never_across_salts(front):
    def cached_tokens(salt):
        body = {"input": "A text that only this test sends", "cache_salt": salt, "store": False}
        before = count("token_cache_hit_tokens")
        assert front.run(front.by_route(Call("/v1/responses", body))).status == 200
        return count("token_cache_hit_tokens") - before

    front.core.steps, front.core.end = [[50]], "STOP"
    assert [cached_tokens("one"), cached_tokens("two")] == [0, 0]
    assert cached_tokens("one") == len(front.core.added[-1].prompt_token_ids)


def test_a_fault_ends_one_stream_and_frees_its_place(front):
    class Faulty(Reply):
        def event_writer(self):
            return lambda event: 1 / 0

    async def both():
        call = Call(CHAT, HELLO | {"stream": True})
        return await asyncio.gather(front.by_fast_path(call, Faulty()), front.by_fast_path(call))

    front.core.steps, front.core.end = [[id_] for id_ in range(1000, 1040)], "STOP"
    front.core.aborted.clear()
    faulty, other = front.run(both())
    assert isinstance(faulty.error, ZeroDivisionError) and len(front.core.aborted) == 1
    assert other.body.endswith(b"data: [DONE]\n\n") and b'"finish_reason":"stop"' in other.body


@pytest.mark.parametrize("stream", [False, True])
def test_a_cancelled_request_is_taken_out_of_the_engine(front, stream):
    async def leave_early():
        task = asyncio.create_task(front.by_fast_path(Call(CHAT, HELLO | {"stream": stream})))
        while not front.core.added:
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])

    front.core.steps = [[50]] * 1000
    front.core.added.clear()
    front.run(leave_early())
    assert front.core.aborted[-1] == front.core.added[0].request_id
    assert not front.engine.output_processor.request_states


def test_a_known_body_is_valid(front):
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

    rng, known = random.Random(front.name), 0
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    values = [None, None, "a", "a", 1, [], [1], {}, [call], [{"type": "text", "text": "a"}]]
    fields = ["name", "tool_calls", "tool_call_id", "reasoning", "reasoning_content", "refusal"]
    for _ in range(3000):
        message = {"role": rng.choice(["user", "system", "developer", "assistant", "tool"])}
        chosen = ["content"] * (rng.random() < 0.8) + rng.sample(fields, rng.randint(0, 3))
        body = {"messages": [message | {name: rng.choice(values) for name in chosen}]}
        if front.fast.knows(Call(CHAT, body)):
            known += 1
            ChatCompletionRequest.model_validate(json.loads(json.dumps(body)))
    assert known > 200
    tools = [random_chats.tool(f"tool{number}") for number in range(90)]
    assert front.fast.knows(Call(CHAT, HELLO | {"tools": tools}))
    for flood in (
        {"tools": [1] * 9000},
        {"stop": [1] * 9000},
        {"messages": HELLO["messages"] * 9000},
    ):
        assert not front.fast.knows(Call(CHAT, HELLO | flood))
