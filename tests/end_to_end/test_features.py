"""Changes one thing of vLLM's at a time. Only the feature that leans on it may go off."""

import os
import re
import shutil

import pytest

from models import make_tiny_model
from parity import comparable
from servers import ROOT, Server, tsvllm, wait_for, write_config

FEATURES = ("fast_path", "resume", "fair_share", "hash_cache", "usage")
NEWEST = "0.36.0"
SCHEDULER = "vllm.v1.core.sched.scheduler"
# Three tokens are all but forced, so only the penalties decide among them.
TEXT = {"prompt": list(range(100, 400)), "max_tokens": 24, "temperature": 0, "ignore_eos": True}
TEXT |= {"logit_bias": {"500": 60, "501": 60, "502": 60}, "frequency_penalty": 2}
CHAT = {"messages": [{"role": "user", "content": "안녕"}], "max_tokens": 5, "temperature": 0}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}


def serve(folder, model, path, options=(), **env):
    file = folder / "keys.yaml"
    admin, user = (
        tsvllm("keys", "add", role, "--keys", file, "--role", role).stdout.strip()
        for role in ("admin", "user")
    )
    env |= {"PYTHONPATH": f"{os.environ['PYTHONPATH']}:{path}", "XDG_CACHE_HOME": str(folder)}
    env |= {"TSVLLM_TEST_CHANGE": str(folder / "change"), "TSVLLM_TEST_FAULTS": str(folder)}
    config = write_config(folder / "tiny.yaml", model, **dict(options))
    server = Server(folder, config, "--keys", file, env=env, key=admin)
    server.user = {"authorization": f"Bearer {user}"}
    return server


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("features")
    with serve(folder, tiny_model, ROOT / "tests/support/changed_vllm") as server:
        server.right_replies = replies(server.wait_ready())
        yield server


def replies(server):
    bodies = [("/v1/completions", TEXT), ("/v1/completions", TEXT | STREAM)]
    bodies += [("/v1/chat/completions", CHAT), ("/v1/chat/completions", CHAT | STREAM)]
    found = str([comparable(server.post(path, body)) for path, body in bodies])
    return re.sub(r"'vllm-[^']*'", "", found)  # the fingerprint has the version


def off(server):
    [model] = server.status()["models"]
    return {
        name: model["features"][name] for name in FEATURES if model["features"][name] is not True
    }


def restart_with(server, change, remember=False):
    """Gives a new worker the changed vLLM, and returns what the terminal said meanwhile."""
    (server.folder / "change").write_text(change)
    if not remember:  # an edit of vLLM's files would do this, and these changes edit none
        shutil.rmtree(server.folder / "tsvllm")
    said, old = len(server.output), server.worker
    old.kill()
    wait_for(lambda: server.workers not in ([], [old]))
    server.wait_ready()
    return lambda: server.output[said:]


def assert_a_reply_outlives_a_kill(server):
    undisturbed = comparable(server.post("/v1/completions", TEXT | STREAM))
    (server.folder / "kill-8").touch()
    assert comparable(server.post("/v1/completions", TEXT | STREAM)) == undisturbed
    assert not (server.folder / "kill-8").exists()


@pytest.mark.parametrize("version", ["0.99.0", "0.1.dev1+gabcdef"])
def test_a_version_number_decides_nothing_and_checks_count_nowhere(server, version):
    restart_with(server, f"call_itself {version}")
    assert server.describe("tiny")["vllm_version"] == version
    assert off(server) == {}
    counts = [each for each in server.samples() if each.name.endswith(("_total", "_count"))]
    of_requests = ("vllm:", "tsvllm_fast_path", "tsvllm_token_cache")
    assert {each.value for each in counts if each.name.startswith(of_requests)} == {0}
    assert replies(server) == server.right_replies
    assert server.metric("tsvllm_fast_path_requests_total") == 4


@pytest.mark.parametrize(
    ("change", "feature", "reason"),
    [
        (
            "rename make_request_output vllm.v1.engine.output_processor",
            *("fast_path", "is not vLLM's"),
        ),
        ("give_completions_a_new_default", "fast_path", "min_p"),
        (f"rename _handle_blocked_waiting_request {SCHEDULER}", "resume", "has no method"),
        ("rename _update_states vllm.v1.worker.gpu_model_runner", "resume", "lost the penalties"),
        ("refuse_requests_that_have_output", "resume", "died"),
        (
            "rename make_async_mp_client vllm.v1.engine.core_client vllm.v1.engine.async_llm",
            *("resume", "no longer calls"),
        ),
        (f"rename _free_request {SCHEDULER}", "fair_share", "has no method _free_request"),
        ("schedule_by_arrival_alone", "fair_share", "waited for all"),
        ("rename get_request_block_hasher vllm.v1.engine.core", "hash_cache", "AttributeError"),
        ("hash_the_end_of_the_prompt_too", "hash_cache", "depends on more"),
    ],
)
def test_only_the_feature_that_leans_on_it_goes_off(server, change, feature, reason):
    terminal = restart_with(server, change)
    assert replies(server) == server.right_replies
    wait_for(lambda: feature in off(server))
    assert off(server).keys() == {feature} and reason in off(server)[feature], off(server)
    wait_for(lambda: f"{feature} is off: " in terminal())
    assert terminal().count(" is off: ") == 1
    if "_update_states" in change:  # the reply is run again from its start
        assert_a_reply_outlives_a_kill(server)


def test_an_engine_without_our_plugin_says_so_and_usage_is_still_counted(server):
    restart_with(server, "leave_our_plugin_out")
    before = server.metric("tsvllm_key_tokens_total", key="admin", kind="output")
    assert server.post("/v1/completions", TEXT).json()["usage"]["completion_tokens"] == 24
    wait_for(
        lambda: server.metric("tsvllm_key_tokens_total", key="admin", kind="output") == before + 24
    )
    assert off(server).keys() == {"resume", "fair_share", "hash_cache"}
    assert "has not loaded our vLLM plugin" in off(server)["resume"]
    assert replies(server) == server.right_replies


def test_a_route_that_we_do_not_know_is_for_admins(server):
    restart_with(server, "add_a_route")
    assert server.post("/wipe/all").json() == {"wiped": "all"}
    assert server.post("/wipe/all", headers=server.user).status_code == 403
    assert server.post("/tokenize", {"prompt": "a"}, headers=server.user).status_code == 200


def test_checks_that_have_passed_are_not_run_again(server):
    restart_with(server, "call_itself 0.99.0")
    restart_with(server, "refuse_requests_that_have_output", remember=True)
    assert off(server) == {}


def test_the_newest_release_has_every_feature(tmp_path):
    # These make the CUDA build choose the CPU, and run its Triton kernels in their interpreter.
    env = {"VLLM_TARGET_DEVICE": "cpu", "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    options = {"handler": {"drafts": True}, "kv_offloading_size": 0.1, "max_num_seqs": 4}
    model = make_tiny_model(tmp_path / "model", max_length=1024, vocabulary=1024)
    with serve(tmp_path, model, ROOT / f".venv-vllm-{NEWEST}", options, **env) as server:
        assert server.wait_ready().get("/version").json()["version"] == NEWEST, "run scripts/test"
        assert off(server) == {} and " is off: " not in server.output
        fast = comparable(server.post("/v1/chat/completions", CHAT | STREAM))
        slow = comparable(
            server.post("/v1/chat/completions", CHAT | STREAM | {"bad_words": ["zzz"]})
        )
        assert fast == slow and fast.status == 200
        assert server.metric("tsvllm_fast_path_requests_total") == 1
        assert_a_reply_outlives_a_kill(server)
        assert server.metric("tsvllm_resumed_total") == 1 and off(server) == {}
        [model] = server.status()["models"]
        assert model["features"]["drafts"] is model["features"]["host_cache"] is True
        assert_drafts_change_no_reply(server)


def assert_drafts_change_no_reply(server):
    """With two tokens to choose from, a reply soon repeats itself. A seeded one has no drafts."""

    def reply(**fields):
        accepted = server.metric("vllm:spec_decode_num_accepted_tokens_total")
        body = TEXT | {"allowed_token_ids": [500, 501], "return_token_ids": True, "logprobs": 1}
        answer = server.post("/v1/completions", body | fields).json()
        accepted = server.metric("vllm:spec_decode_num_accepted_tokens_total") - accepted
        [choice] = answer["choices"]
        assert answer["usage"]["completion_tokens"] == len(choice["token_ids"]) == 24
        return choice["token_ids"], choice["logprobs"]["token_logprobs"], accepted

    tokens, logprobs, accepted = reply(seed=1)
    assert not accepted
    (server.folder / "kill-12").touch()
    drafted_tokens, drafted_logprobs, accepted = reply()
    assert drafted_tokens == tokens and drafted_logprobs == pytest.approx(logprobs, abs=1e-3)
    wait_for(lambda: server.metric("tsvllm_tokens_per_step") > 1)
    assert accepted and not (server.folder / "kill-12").exists()
