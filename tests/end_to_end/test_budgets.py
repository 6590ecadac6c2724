"""Usage, budgets and expiry on a real server that is hung up on, killed and restarted."""

import itertools
import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from servers import (
    Endpoint,
    Server,
    assert_sigkill_leaves_no_orphan,
    endless,
    events,
    tsvllm,
    wait_for,
    wait_for_metric,
    write_config,
)
from teams import add_key, keys

PREFIX = "Once upon a time there was a little girl. " * 30  # longer than a block of the cache
LIMITS = {
    "ann": [],
    "quitter": [],
    "daily": ["--tokens-per-day", 100],
    "monthly": ["--tokens-per-month", 100],
    "hasty": ["--tokens-per-minute", 1],
    "gone": ["--expires", "2020-01-01"],
}


@pytest.fixture
def team(tmp_path, long_model):
    """Starts servers one after another, on one keys file and one state folder."""
    file = tmp_path / "keys.yaml"
    secrets = {name: add_key(file, name, *limits) for name, limits in LIMITS.items()}
    boss = add_key(file, "boss", "--role", "admin")
    config = write_config(tmp_path / "tiny.yaml", long_model, enable_prompt_tokens_details=True)
    left_in_the_shell = {"VLLM_API_KEY": secrets["daily"]}  # which must not lift its limit
    return SimpleNamespace(
        file=file,
        start=lambda: Server(tmp_path, config, "--keys", file, key=boss, env=left_in_the_shell),
        member=lambda server, name: Endpoint(server.url, secrets[name]),
    )


def usage(*source):
    printed = tsvllm("usage", "--by", "key", "--json", *source)
    assert printed.returncode == 0, printed.stderr
    return {row.pop("key"): row for row in json.loads(printed.stdout)["rows"]}


def usage_on(server):
    return usage("--port", server.port, "--api-key", server.key)


def total(replies):
    summed = Counter()
    for each in replies:
        cached = (each.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        summed.update(requests=1, prompt=each["prompt_tokens"], cached=cached)
        summed.update(output=each["completion_tokens"])
    return dict(summed)


def streamed(client, body, after_ten_events=lambda: None):
    body = body | {"stream_options": {"include_usage": True}}
    with client.stream("/v1/completions", body) as reply:
        stream = events(reply)
        first = list(itertools.islice(stream, 10))
        after_ten_events()
        return [*first, *stream][-2]["usage"]


def untidy_traffic(ann, quitter):
    """The `usage` of each of ann's replies, and how many tokens the quitter saw."""

    def ask(number):
        body = endless(prompt=PREFIX + "So" * (number % 3), max_tokens=5 + number)
        if number % 2:
            return streamed(ann, body)
        return ann.complete(**body | {"n": 1 + number % 4, "temperature": 1}).json()["usage"]

    def hang_up(_):
        body = endless(stream_options={"include_usage": True, "continuous_usage_stats": True})
        with quitter.stream("/v1/completions", body) as reply:
            return next(itertools.islice(events(reply), 5, None))["usage"]["completion_tokens"]

    with ThreadPoolExecutor(8) as pool:
        seen, replies = pool.map(hang_up, range(3)), pool.map(ask, range(12))
        return list(replies), sum(seen)


def assert_refused(client, status, words):
    reply = client.complete()
    assert (reply.status_code, words in reply.text) == (status, True), reply.text
    return reply


def assert_limits_hold(team, server):
    for name, words in [("daily", "tokens_per_day"), ("monthly", "tokens_per_month")]:
        reply = assert_refused(team.member(server, name), 429, words)
        assert 0 < int(reply.headers["retry-after"]) <= 31 * 86400
    assert_refused(team.member(server, "hasty"), 429, "tokens_per_minute")
    assert_refused(team.member(server, "gone"), 401, "expired")


def test_usage_adds_up_and_limits_hold_across_hang_ups_kills_and_restarts(team):
    if (to_midnight_s := -time.time() % 86400) < 300:  # a day's budget starts again then
        time.sleep(to_midnight_s)

    with team.start() as server:
        ann = team.member(server.wait_ready(), "ann")
        replies, seen = untidy_traffic(ann, team.member(server, "quitter"))
        replies.append(streamed(ann, endless(prompt=PREFIX, max_tokens=600), server.engine.kill))
        assert server.metric("tsvllm_resumed_total") == 1
        for name in ("daily", "monthly", "hasty"):
            assert team.member(server, name).complete(prompt=PREFIX).status_code == 200
        wait_for_metric(server, "tsvllm_in_flight", 0)
        wait_for(lambda: "hasty" in usage_on(server))
        assert_limits_hold(team, server)

        before = usage_on(server)
        assert before["ann"] == total(replies)
        assert before["ann"]["cached"] > 0
        assert (before["quitter"]["requests"], before["quitter"]["prompt"]) == (3, 3)
        assert seen <= before["quitter"]["output"] < endless()["max_tokens"]

        # Nobody asks the server for a report now, so only its own timer can store this reply.
        replies.append(ann.complete().json()["usage"])
        wait_for(lambda: usage("--state-dir", server.state)["ann"] == total(replies))
        assert_sigkill_leaves_no_orphan(server, server.process)
    assert usage("--state-dir", server.state) == before | {"ann": total(replies)}
    assert not any(b"little girl" in file.read_bytes() for file in server.state.glob("*.db*"))

    with team.start() as server:
        assert_limits_hold(team, server.wait_ready())
        keys(team.file, "set", "daily", "--tokens-per-day", 100_000)
        keys(team.file, "set", "gone", "--expires", "1d")
        wait_for(lambda: team.member(server, "gone").complete().status_code == 200)
        assert team.member(server, "daily").complete().status_code == 200
        keys(team.file, "set", "gone", "--expires", "3s")
        wait_for(lambda: team.member(server, "gone").get("/v1/models").status_code == 401)

        replies.append(team.member(server, "ann").complete().json()["usage"])
        server.process.terminate()
        assert server.process.wait() == 0
    assert usage("--state-dir", server.state)["ann"] == total(replies)


def test_a_broken_database_stops_no_request_and_loses_no_usage(team, tmp_path):
    database = tmp_path / "state" / "tsvllm.db"
    database.parent.mkdir()
    database.write_text("not a database" * 100)
    with team.start() as server:
        daily = team.member(server.wait_ready(), "daily")
        reply = daily.complete(prompt=PREFIX).json()["usage"]
        wait_for(lambda: server.metric("tsvllm_key_tokens_total"))
        assert_refused(daily, 429, "tokens_per_day")
        refused = tsvllm("usage", "--port", server.port, "--api-key", server.key)
        assert f"cannot use the database {database}" in refused.stderr
        assert "usage is counted in memory" in server.output

        database.unlink()
        assert usage_on(server) == {"daily": total([reply])}
