"""The ledger, its reports and the budgets, on a clock that the tests move."""

import asyncio
import csv
import json
import random
import shutil
import sqlite3
import time
from collections import Counter
from contextlib import closing
from datetime import datetime, timezone

import pytest

from servers import ROOT
from tsvllm.cli import main
from tsvllm.controller.database import Database, DatabaseError
from tsvllm.controller.keys import table
from tsvllm.controller.keys.table import KeyTable
from tsvllm.controller.usage.ledger import Ledger, NewUsage
from tsvllm.controller.usage.report import answer, read_question
from tsvllm.protocol import Row

HOUR, DAY = 3600, 86400
NOON = datetime(2027, 1, 30, 12, tzinfo=timezone.utc).timestamp()


class Run:
    """One run of a server's bookkeeping, as a context manager."""

    def __init__(self, folder, now=NOON, ann=None):
        self.now, self.published, self.keys_file = now, [], folder / "keys.yaml"
        self.database = Database(folder)
        self.ledger = Ledger(self.database, lambda: self.now)
        self.write_keys({"ann": ann or {}})
        self.keys = KeyTable(
            self.keys_file, self.ledger.spending, self.published.append, lambda: self.now
        )

    def write_keys(self, keys):
        entries = {name: {"sha256": f"{n:064}", **keys[name]} for n, name in enumerate(keys)}
        self.keys_file.write_text(json.dumps({"format_version": 1, "keys": entries}))

    def use(self, tokens):
        self.ledger.add("m", {"ann": [tokens - 1, 0, 1, 1]})

    def report(self, since="7d", by="key"):
        return asyncio.run(self.ledger.read(answer, read_question(since, by, self.now)))

    def ann(self):
        return self.keys.entries()[0]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.ledger.close()
        self.database.close()


async def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.01)


def test_each_report_equals_the_plain_sum_of_what_was_used(tmp_path):
    rng = random.Random(0)
    used = []
    with Run(tmp_path) as run:
        for _ in range(1500):
            run.now += rng.expovariate(1 / (8 * HOUR))
            key, model, counts = rng.choice("abc"), rng.choice("xy"), rng.sample(range(99), 4)
            run.ledger.add(model, {key: counts})
            date = datetime.fromtimestamp(run.now, timezone.utc)
            names = {
                "key": key,
                "model": model,
                "day": f"{date:%F}",
                "hour": f"{date:%FT%H}:00:00Z",
            }
            used.append((names, counts))
        for _ in range(150):
            by = rng.choice(["key", "model", "day", "hour", "key,model", "model,day", "hour,key"])
            report = run.report(f"{rng.randrange(rng.choice([50, 900, 9999]))}h", by)
            expected = {}
            for names, counts in used:
                if names["hour"] >= report["since"]:
                    group = tuple(names[column] for column in report["by"])
                    figures = zip(("prompt", "cached", "output", "requests"), counts, strict=True)
                    expected.setdefault(group, Counter()).update(dict(figures))
            assert report["rows"] == [
                dict(zip(report["by"], group, strict=True)) | expected[group]
                for group in sorted(expected)
            ]


def test_usage_counts_for_the_team_that_a_key_was_in(tmp_path):
    for team, tokens in [("red", 10), ("blue", 20), ("red", 30)]:
        with Run(tmp_path, ann={"team": team}) as run:
            run.use(tokens)
            run.ledger.add("m", dict.fromkeys(["api-key-1", "api-key-2", "bob"], (1, 0, 0, 1)))
            rows = run.report(by="team")["rows"]
    used = {row["team"]: row["prompt"] + row["output"] for row in rows}
    assert used == {"": 3, "api-keys": 6, "blue": 20, "red": 40}


def test_usage_from_before_there_were_teams_opens_whole(tmp_path):
    released = ROOT / "tests" / "support" / "released" / "server"
    shutil.copy(released / "state" / "tsvllm.db", tmp_path)
    with closing(sqlite3.connect(tmp_path / "tsvllm.db")) as old, old:
        for key in ("api-key-12", "api-key-1a"):
            old.execute("INSERT INTO usage VALUES ('day', 0, ?, 'm', 1, 2, 3, 4)", [key])
        before = old.execute("SELECT * FROM usage").fetchall()
    with closing(Database(tmp_path)) as database:
        after = database.run_blocking(lambda db: list(map(list, db.execute("SELECT * FROM usage"))))
    teams = {row[2]: row.pop(4) for row in after}
    assert list(map(tuple, after)) == before
    assert {key: team for key, team in teams.items() if team} == {"api-key-12": "api-keys"}


def test_the_file_stops_growing(tmp_path):
    def size_after(days):
        for _ in range(days):
            run.now += DAY
            run.ledger.add("model", {f"key-{n}": [1000, 0, 10, 1] for n in range(20)})
            asyncio.run(run.ledger.write())
        return run.database.run_blocking(lambda db: db.execute("PRAGMA page_count").fetchone()[0])

    with Run(tmp_path) as run:
        full = size_after(450)
        assert size_after(450) < 1.1 * full


def test_usage_waits_in_memory_while_the_disk_is_full(tmp_path, caplog):
    names = [f"key-{n}" for n in range(500)]
    with Run(tmp_path) as run:
        run.use(5)
        run.database.run_blocking(lambda db: db.execute("PRAGMA max_page_count = 1").fetchall())
        run.ledger.add("m", dict.fromkeys(names, (1, 0, 1, 1)))
        asyncio.run(run.ledger.write())
        assert "database or disk is full" in caplog.text
        run.use(7)
        rows = run.report()["rows"]  # the limit ended with the connection
    assert rows[0] == {"key": "ann", "requests": 2, "prompt": 10, "cached": 0, "output": 2}
    assert [row["requests"] for row in rows[1:]] == [1] * len(names)


def test_a_broken_file_is_named_once_and_counting_goes_on(tmp_path, caplog):
    (tmp_path / "tsvllm.db").write_text("no database" * 100)
    with Run(tmp_path, ann={"tokens_per_day": 100}) as run:
        run.use(30)
        for _ in range(2):
            with pytest.raises(DatabaseError, match=r"tsvllm\.db: file is not a database"):
                run.report()
        assert caplog.text.count("not a database") == 1
        (tmp_path / "tsvllm.db").unlink()
        assert run.report()["rows"][0]["prompt"] == 29
        assert run.ann()["budget"]["stop_at"] == 100


def test_a_file_that_is_moved_away_is_whole_and_can_be_put_back(tmp_path):
    with Run(tmp_path) as run:
        run.use(30)
        assert run.report()["rows"][0]["prompt"] == 29
        (tmp_path / "tsvllm.db").rename(tmp_path / "away.db")
        run.use(5)
        assert run.report()["rows"][0]["prompt"] == 4
        (tmp_path / "away.db").replace(tmp_path / "tsvllm.db")
        assert run.report()["rows"][0]["prompt"] == 29


def test_a_later_format_is_left_alone(tmp_path, capsys):
    with closing(sqlite3.connect(tmp_path / "tsvllm.db")) as later:
        later.execute("PRAGMA user_version = 99")
    before = (tmp_path / "tsvllm.db").read_bytes()
    with Run(tmp_path) as run:
        run.use(5)
    assert (tmp_path / "tsvllm.db").read_bytes() == before
    assert main(["usage", "--state-dir", str(tmp_path)]) == 1
    assert "a later tsvllm wrote it" in capsys.readouterr().err


def test_the_tighter_budget_holds_across_restarts_days_and_months(tmp_path):
    def budget():
        found = run.ann()["budget"]
        return found["stop_at"], found["resets_at"] - NOON

    limits = {"tokens_per_day": 100, "tokens_per_month": 150}
    with Run(tmp_path, ann=limits) as run:
        run.use(80)
        assert budget() == (100, 12 * HOUR)
        assert (run.keys.tokens_left("ann"), run.keys.tokens_left("bob")) == (20, None)
    with Run(tmp_path, ann=limits) as run:
        assert budget() == (20, 12 * HOUR)
        assert "100 tokens a day (tokens_per_day)" in run.ann()["budget"]["problem"]
        run.use(25)
        run.now += DAY
        assert budget() == (25 + 45, 36 * HOUR)
        assert "(tokens_per_month). It can be used again from 2027-02-01" in str(run.ann())
        run.now += DAY
        assert budget() == (25 + 100, 60 * HOUR)


def test_what_a_key_has_overspent_in_a_minute_outlasts_a_restart(tmp_path):
    with Run(tmp_path, ann={"tokens_per_minute": 600}) as run:
        run.ledger.take(NewUsage({"m": {"ann": [2999, 0, 1, 1]}}, {"ann": NOON + 300}))
        asyncio.run(run.ledger.write())
    with Run(tmp_path, NOON + 30, ann={"tokens_per_minute": 600}) as run:
        assert run.ann()["rate_resets_at"] == NOON + 300


def test_a_batch_leaves_the_plugin_less_of_a_budget_and_no_debt(tmp_path):
    with Run(tmp_path, ann={"tokens_per_day": 100, "tokens_per_minute": 10}) as run:
        run.use(5)
        revision = run.ledger.spending.revision
        run.ledger.charge_batch("ann", "m", [20, 0, 10, 1])
        assert run.ledger.spending.revision > revision
        assert (run.ann()["budget"]["stop_at"], run.ann()["rate_resets_at"]) == (70, 0)
        assert run.ledger.since_start == {("ann", "m"): [24, 0, 11]}
        assert run.report()["rows"][0]["requests"] == 2


def test_keys_are_published_at_each_good_edit_and_at_midnight(tmp_path, caplog):
    async def follow():
        task = asyncio.create_task(run.keys.run())
        await until(lambda: run.published)
        run.use(60)
        run.now += DAY
        await until(lambda: run.published[-1][0]["budget"]["stop_at"] == 160)
        run.write_keys({"bob": {"weight": "heavy"}})
        await until(lambda: "the last good keys stay in force" in caplog.text)
        assert run.keys.get("ann")
        run.write_keys({"bob": {"expires": "2027-01-31"}})
        await until(lambda: len(run.published) == 3)
        task.cancel()

    with Run(tmp_path, ann={"tokens_per_day": 100}) as run:
        asyncio.run(follow())
    [bob] = run.published[-1]
    assert (bob["name"], bob["expires_at"], run.keys.get("ann")) == ("bob", NOON + 12 * HOUR, None)


def test_a_parse_takes_effect_though_the_file_changes_during_each(tmp_path, monkeypatch):
    def parse_during_an_edit(document, parse=table.parse_keys):
        run.write_keys({f"key-{len(run.published)}": {}})
        return parse(document)

    async def follow():
        task = asyncio.create_task(run.keys.run())
        await until(lambda: len(run.published) >= 3)
        task.cancel()

    with Run(tmp_path) as run:
        monkeypatch.setattr(table, "parse_keys", parse_during_an_edit)
        run.write_keys({"bob": {}})
        asyncio.run(follow())
    assert [entries[0]["name"] for entries in run.published[:3]] == ["ann", "bob", "key-1"]


def test_the_speeds_are_kept_by_key(tmp_path):
    with Run(tmp_path) as run:
        run.ledger.add("m", {"ann": [50, 0, 100, 1], "bob": [0, 0, 25, 1]})
        times = {"output": 1, "prompt_ms": 10, "output_ms": 800}
        rows = [
            Row(key, key, NOON, key, "m", "/", 200, queue_ms=queue_ms, **times)
            for key, queue_ms in [("ann", 10), ("bob", 90)]
        ]
        run.ledger.note(rows)
    recent = run.ledger.recent
    everyone, ann = (list(recent.speeds(key, NOON + 5)[-1].values()) for key in (None, "ann"))
    assert (everyone, ann) == ([NOON + 5, 10, 25, 60, 100], [NOON + 5, 10, 20, 20, 20])


def test_the_command_prints_a_table_json_and_csv_that_keeps_text_as_text(tmp_path, capsys):
    def printed(*words):
        assert main(["usage", "--state-dir", str(tmp_path), *words]) == 0
        return capsys.readouterr().out

    with Run(tmp_path, time.time()) as run:
        run.ledger.add('=1+1,"x"\x1b', {"ann": [1200, 30, 4, 2], "": [1, 0, 1, 1]})
    assert [line.split() for line in printed().splitlines()[2:]] == [
        ["-", '=1+1,"x"', "1", "1", "0", "1"],
        ["ann", '=1+1,"x"', "2", "1,200", "30", "4"],
        ["Total", "3", "1,201", "30", "5"],
    ]
    document = json.loads(printed("--by", "key", "--json"))
    assert document["format_version"] == 1
    assert document["rows"][1] == {
        "key": "ann",
        "requests": 2,
        "prompt": 1200,
        "cached": 30,
        "output": 4,
    }
    assert list(csv.reader(printed("--by", "model", "--csv").splitlines())) == [
        ["model", "requests", "prompt", "cached", "output"],
        ['\'=1+1,"x"\x1b', "3", "1201", "30", "5"],
    ]
    assert printed("--since", "2999-01-01").startswith("No usage since 2999-01-01")


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (["--since", "last week"], "--since takes a duration"),
        (["--since", "9999-12-31"], "--since takes a duration"),
        (["--by", "key; DROP TABLE usage"], "--by takes key, model"),
        (["--by", "day,hour"], "--by takes key, model"),
        ([], "has no tsvllm.db"),
    ],
)
def test_a_bad_question_is_named(tmp_path, capsys, words, problem):
    assert main(["usage", "--state-dir", str(tmp_path), *words]) == 2
    assert problem in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
