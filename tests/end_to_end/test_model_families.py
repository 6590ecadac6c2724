"""Models with a state and experts, a window, and vision, with a host cache and through a kill."""

import base64
import io
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from models import make_tiny_of_family, make_tiny_vision_model
from servers import Server, wait_for, write_config

REPLY_TOKENS, KILLED_AT = 12, 4
# How far a logprob may move with the order of sums. The first model runs only in bfloat16.
ROUNDING = {"hybrid": 0.1, "windowed": 1e-3, "vision": 1e-3}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    hybrid = make_tiny_of_family(folder / "hybrid", "qwen3_5_moe_text")
    chunked = {"max_num_batched_tokens": 512}
    models = {
        "hybrid": (hybrid, {"dtype": "bfloat16", "num_gpu_blocks_override": 40}),
        "windowed": (make_tiny_of_family(folder / "windowed", "gemma3_text"), chunked),
        "vision": (make_tiny_vision_model(folder / "vision"), {"num_gpu_blocks_override": 24}),
    }
    options = {"kv_offloading_size": 0.25, "max_model_len": 2048, "max_num_seqs": 4}
    options |= {"num_gpu_blocks_override": 60, "max_num_batched_tokens": 2048}
    configs = [
        write_config(folder / f"{name}.yaml", model, name, **options | own)
        for name, (model, own) in models.items()
    ]
    with Server(folder, *configs, env={"TSVLLM_TEST_FAULTS": str(folder)}) as server:
        wait_for(lambda: all(x["state"] == "ready" for x in server.wait_ready().status()["models"]))
        yield server


def words(seed, count):
    return " ".join(random.Random(seed).choices(["the", "of", "and", "to", "in", "is"], k=count))


def picture(seed):
    data = io.BytesIO()
    Image.frombytes("RGB", (32, 32), random.Random(seed).randbytes(3072)).save(data, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def ask(server, model, start, end="", max_tokens=REPLY_TOKENS, **fields):
    """Gives each token with its logprob, and how much of the prompt was cached."""
    content = [{"type": "text", "text": f"{words(start, 1100)} {end}"}]
    content = [picture(start), *content] if model == "vision" else content
    body = {"model": model, "messages": [{"role": "user", "content": content}], "logprobs": True}
    body |= {"max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    reply = server.post("/v1/chat/completions", body | fields)
    assert reply.status_code == 200, reply.text
    tokens = reply.json()["choices"][0]["logprobs"]["content"]
    details = reply.json()["usage"]["prompt_tokens_details"] or {}
    return [(each["token"], each["logprob"]) for each in tokens], details.get("cached_tokens", 0)


def count_equal_tokens(model, reply, right):
    """Two replies may part only at a near tie, and have equal logprobs up to there."""
    assert len(reply) == len(right)
    for count, (ours, theirs) in enumerate(zip(reply, right, strict=True)):
        assert ours[1] == pytest.approx(theirs[1], abs=ROUNDING[model])
        if ours[0] != theirs[0]:
            return count
    return len(right)


@pytest.mark.parametrize("model", ROUNDING)
def test_a_conversation_comes_back_from_the_host_as_it_was(server, model):
    assert server.describe(model)["features"]["host_cache"] is True
    anew, cached = ask(server, model, "first")
    assert not cached
    for other in range(8):  # together they are more than twice the device's cache
        ask(server, model, other, max_tokens=1)
    again, cached = ask(server, model, "first")
    assert cached >= 1000 and count_equal_tokens(model, again, anew)


@pytest.mark.parametrize("model", ROUNDING)
def test_replies_to_overlapping_prompts_keep_their_logprobs_across_a_kill(server, model):
    ends = ["", words("a", 20), words("a", 200)]
    right = [ask(server, model, "shared", end, cache_salt=f"own-{len(end)}")[0] for end in ends]
    (server.folder / f"kill-{KILLED_AT}").touch()
    with ThreadPoolExecutor(len(ends)) as pool:
        replies = list(pool.map(lambda end: ask(server, model, "shared", end)[0], ends))
    assert server.metric("tsvllm_engine_rebuilds_total", model_name=model) == 1
    equal = [count_equal_tokens(model, *pair) for pair in zip(replies, right, strict=True)]
    assert max(equal) == REPLY_TOKENS


def test_a_seeded_reply_is_the_same_when_its_prompt_takes_several_steps(server):
    sampling = {"temperature": 1, "seed": 3, "cache_salt": "seeded"}
    in_pieces, cached = ask(server, "windowed", "long", **sampling)
    assert not cached
    at_once, cached = ask(server, "windowed", "long", **sampling)
    assert cached >= 1000 and count_equal_tokens("windowed", in_pieces, at_once) == REPLY_TOKENS


def test_a_client_cannot_send_embeddings_in_place_of_an_image(server):
    content = [{"type": "image_embeds", "image_embeds": "AAAA"}]
    body = {"model": "vision", "messages": [{"role": "user", "content": content}]}
    reply = server.post("/v1/chat/completions", body)
    assert reply.status_code == 400 and "enable-mm-embeds" in reply.text
