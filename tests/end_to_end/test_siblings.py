"""Two replicas. A request whose engine dies carries on at the other one's engine."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import islice

import pytest

from models import make_adapter
from parity import comparable
from servers import Server, alive, endless, events, wait_for, wait_for_metric, write_config

STREAM = {"stream": True, "stream_options": {"include_usage": True}}
TEXT = {"prompt": "Once upon", "max_tokens": 90, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def replicas(tmp_path_factory, long_model):
    folder = tmp_path_factory.mktemp("siblings")
    adapters = {"odd": str(make_adapter(folder / "adapter", width=64, layers=1))}
    settings = {"top": {"minWorkers": 2}, "handler": {"adapters": adapters}, "dtype": "bfloat16"}
    config = write_config(folder / "tiny.yaml", long_model, **settings)
    env = {"TSVLLM_TEST_FAULTS": str(folder), "VLLM_API_KEY": "secret"}
    with Server(folder, config, env=env, key="secret") as server:
        yield server.wait_ready()


@pytest.fixture
def server(replicas):
    wait_for_metric(replicas, "tsvllm_ready_replicas", 2)
    return replicas


@contextmanager
def no_rebuild_after_kills_at(server, *token_counts):
    for name in ("hold", *(f"kill-{count}" for count in token_counts)):
        (server.folder / name).touch()
    try:
        yield
    finally:
        (server.folder / "hold").unlink()
    assert not list(server.folder.glob("kill-*"))


def charged(server):
    return server.metric("tsvllm_key_tokens_total") - server.metric(
        "tsvllm_key_tokens_total", kind="cached"
    )


@pytest.mark.parametrize(
    "body",
    [
        TEXT
        | STREAM
        | {"model": "odd", "n": 2, "temperature": 1, "seed": 5, "presence_penalty": 1},
        TEXT | STREAM | {"structured_outputs": {"regex": "([a-z]{1,3} ){200}"}},
        TEXT,
    ],
    ids=["an adapter, n and a seed", "a grammar", "a whole reply"],
)
def test_a_reply_ends_before_the_rebuild_does_and_is_charged_once(server, body):
    start = charged(server)
    undisturbed = comparable(server.post("/v1/completions", body).raise_for_status())
    cost = charged(server) - start
    with no_rebuild_after_kills_at(server, 40):
        assert comparable(server.post("/v1/completions", body)) == undisturbed
    assert charged(server) - start == 2 * cost > 0


def test_a_stream_outlives_the_borrowed_engine_too(server):
    undisturbed, engines = comparable(server.post("/v1/completions", TEXT | STREAM)), server.engines
    with ThreadPoolExecutor(1) as pool:
        with no_rebuild_after_kills_at(server, 30, 60):
            reply = pool.submit(server.post, "/v1/completions", TEXT | STREAM)
            wait_for(lambda: not any(map(alive, engines)))
        assert comparable(reply.result()) == undisturbed


def running(server):
    """By each replica's last step, which for one with no engine was before the kill."""
    server.complete(max_tokens=1)
    return sorted(x.value for x in server.samples() if x.name == "vllm:num_requests_running")


def test_the_lender_drops_a_request_whose_client_leaves(server):
    with no_rebuild_after_kills_at(server, 30):
        with server.stream("/v1/completions", endless()) as stream:
            flowing = events(stream)
            assert len(list(islice(flowing, 60))) == 60
            wait_for(lambda: next(flowing) and running(server) == [1, 1])
        wait_for(lambda: running(server) == [0, 1])


def test_the_rebuilt_engine_takes_its_request_back(server):
    with ExitStack() as stack:
        with no_rebuild_after_kills_at(server, 30):
            flowing = events(stack.enter_context(server.stream("/v1/completions", endless())))
            assert len(list(islice(flowing, 60))) == 60
        with ThreadPoolExecutor(1) as pool:
            back = pool.submit(wait_for, lambda: running(server) == [0, 1])
            while not back.done():
                assert "choices" in next(flowing)
        assert back.result()
