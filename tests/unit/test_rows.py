"""The rows of requests: what they may hold, how many are kept, and the command that reads them."""

import asyncio
import json
import random
import shutil
import sqlite3
import time
from contextlib import closing
from itertools import permutations

import pytest

from servers import ROOT
from tsvllm.cli import main
from tsvllm.controller.database import Database
from tsvllm.controller.usage.ledger import Ledger
from tsvllm.controller.usage.rows import KEPT, Search, find
from tsvllm.errors import message_in
from tsvllm.protocol import Row
from tsvllm.worker.pipeline.quotes import without_quotes
from tsvllm.worker.pipeline.reply import Reply


def row(job, key="ann", status=200, **fields):
    named = {"id": str(job), "time": time.time(), "model": "m", "route": "/"} | fields
    return Row(job=str(job), key=key, status=status, **named)


def store(folder, *reports, **search):
    """Runs a server's bookkeeping over these reports, and gives the rows that it then finds."""

    async def run():
        for rows in reports:
            ledger.note(list(rows))
            await ledger.write()
        return (await ledger.read(find, Search(limit=0, **search)))["rows"]

    with closing(Database(folder)) as database, closing(Ledger(database)) as ledger:
        return asyncio.run(run())


def test_a_flood_pushes_out_only_its_own_kind_and_stops_growing_the_file(tmp_path):
    def flood(first):
        for start in range(first, first + 5 * KEPT, KEPT):
            yield (row(n, "", 401, error="x" * 100) for n in range(start, start + KEPT))
            yield (row(f"ok{n}", "bob") for n in range(start, start + KEPT))

    store(tmp_path, [row("a", "ann", 500), row("b", "ann"), row("c", "bob", 500)], *flood(10_000))
    size = (tmp_path / "tsvllm.db").stat().st_size
    rows = store(tmp_path, *flood(20_000))
    assert (tmp_path / "tsvllm.db").stat().st_size < 1.1 * size
    latest = range(20_000 + 4 * KEPT, 20_000 + 5 * KEPT)
    kept = {*"abc", *map(str, latest), *(f"ok{n}" for n in latest)}
    assert {each["id"] for each in rows} == kept


def test_old_rows_are_forgotten(tmp_path):
    now = time.time()
    rows = store(tmp_path, [row(days, time=now - days * 86400) for days in (34, 37)])
    assert [each["id"] for each in rows] == ["34"]


@pytest.mark.parametrize(
    ("reports", "expected"),
    [
        ([(499, False, 7), (499, True, 0)], (499, 7)),
        ([(499, False, 7), (500, True, 0)], (500, 7)),
        ([(200, False, 7), (503, True, 0)], (503, 7)),
        ([(200, False, 7), (499, True, 0)], (200, 7)),
        ([(503, False, 0), (200, False, 7)], (200, 7)),
    ],
    ids=["hang-up", "taken back", "cut", "hang-up at the end", "fallback"],
)
def test_two_reports_on_a_request_make_one_row_in_either_order(reports, expected):
    for order in permutations(reports):
        made = [[row("a", status=s, is_final=final, output=n)] for s, final, n in order]
        assert [(each["status"], each["output"]) for each in store(None, *made)] == [expected]


def test_rows_wait_for_a_database_that_cannot_be_written(tmp_path):
    (tmp_path / "tsvllm.db").mkdir()
    with closing(Database(tmp_path)) as database, closing(Ledger(database)) as ledger:
        ledger.note([row("a")])
        asyncio.run(ledger.write())
        (tmp_path / "tsvllm.db").rmdir()
    assert [each["id"] for each in store(tmp_path)] == ["a"]


def test_the_database_of_the_last_release_keeps_its_usage_and_takes_rows(tmp_path):
    def read(query):
        with closing(sqlite3.connect(state / "tsvllm.db")) as database:
            return database.execute(query).fetchall()

    state = shutil.copytree(ROOT / "tests/support/released/server/state", tmp_path / "state")
    usage = "SELECT span, start, key, model, prompt, cached, output, requests FROM usage"
    assert read("PRAGMA user_version") == [(1,)]
    assert (before := read(usage))
    assert main(["requests", "--state-dir", str(state)]) == 0
    assert [each["id"] for each in store(state, [row("a")])] == ["a"]
    assert (read("PRAGMA user_version"), read(usage)) == ([(2,)], before)


def test_the_command_filters_and_keeps_text_as_text(tmp_path, capsys):
    def printed(*words):
        assert main(["requests", "--state-dir", str(tmp_path), *words]) == 0
        return capsys.readouterr().out

    def ids(*words):
        return "".join(each["id"] for each in json.loads(printed("--json", *words))["rows"])

    now = time.time()
    odd = {"model": "\x1b[2J\u202e" + "z" * 190, "error": "No\nsuch\x07 model"}
    made = [row("a", time=now - 2), row("b", status=404, time=now - 1, **odd), row("c", "", 401)]
    store(tmp_path, made)
    assert [ids(), ids("--failed"), ids("--key", "ann"), ids("--key", "")] == [
        "cba",
        "cb",
        "ba",
        "c",
    ]
    assert [ids("--id", "a"), ids("--id", "a", "--failed"), ids("--id", "%")] == ["a", "", ""]
    document = json.loads(printed("--json"))
    assert document["format_version"] == 1
    assert {"id", "time", "key", "model", "status", "error"} < document["rows"][0].keys()
    _, *lines = printed().splitlines()
    assert [line.split()[2] for line in lines] == ["a", "b", "c"]
    assert all(line.isprintable() and len(line) < 150 for line in lines)
    assert printed("--id", "none") == "No request matches.\n"


@pytest.mark.parametrize(
    "body",
    [
        {"error": {"message": "No.", "code": 400}},
        {"type": "error", "error": {"type": "api_error", "message": "No."}},
        {"type": "response.failed", "response": {"error": {"message": "No."}, "output": ["Hi"]}},
        {"error": "No."},
        {"detail": "No."},
        {"code": 404, "type": "ModelNotFoundException", "message": "No."},
    ],
)
def test_the_message_of_each_shape_of_error(body):
    assert message_in(json.dumps(body)) == "No."


@pytest.mark.parametrize(
    ("event", "expected"),
    [
        (b'data: {"error": {"message": "No.", "code": 400}}\n\n', (400, "No.")),
        (b'data: 1\n\ndata: {"error":{"message":"No."}}\n\ndata: [DONE]\n\n', (500, "No.")),
        (b'event: error\ndata: {"type":"error","error":{"message":"No."}}\n\n', (500, "No.")),
        (b'event: response.failed\ndata: {"response":{"error":"No."}}\n\n', (500, "No.")),
        (b'event: response.completed\ndata: {"response":{"error":null}}\n\n', None),
        (b'data: {"text":"error","more":"\\ndata: {\\"error\\": {}}"}\n\n', None),
    ],
)
def test_an_error_event_fails_a_stream_that_began_well(event, expected):
    reply = Reply("job", lambda data: None, lambda error: error, lambda: None)
    reply.start(200, "text/event-stream", {})
    reply.write(b"data: {}\n\n")
    reply.write(event)
    reply.write(b"data: [DONE]\n\n", last=True)
    assert (reply.error and (reply.error.status, reply.error.message)) == expected


@pytest.mark.parametrize(
    ("message", "prompt", "stored"),
    [
        ("Bad word: Hello.", "hello", "Bad word: (hidden)."),
        ("Found 078-05-1120 in it", "My number is 078-05-1120.", "Found (hidden) in it"),
        ("The key Xq7vK2 leaked", "Log in with Xq7vK2 now", "The key (hidden) leaked"),
        ("Refused: 这是秘密...", "你好这是秘密计划", "Refused: (hidden)..."),
        ("{'msg': 'No', 'input': [3, 1]}\nMore", [3, 1], "{'msg': 'No', 'input': (hidden)\nMore"),
        ("No [type=x, input_value=[3, 1]]", [3, 1], "No [type=x, input_value=(hidden)"),
    ],
)
def test_a_quote_is_hidden(message, prompt, stored):
    assert without_quotes(message, {"prompt": prompt}) == stored


@pytest.mark.parametrize(
    "message",
    [
        "The maximum context length is 2048 tokens. However, you requested 4096 tokens.",
        "The model `llama3x-70b` does not exist.",
        "{'loc': 'body.messages', 'msg': 'Field required', 'input': '<dict of 2 items>'}",
        '"auto" tool choice requires a parser, and the role user is not allowed here.',
    ],
)
def test_a_message_that_only_shares_words_with_a_prompt_is_kept(message):
    text = "In this context the model has a maximum of 2048 messages. Is that length allowed?"
    parts = [{"type": "text", "text": text}, {"image_url": "data:image/png;base64," + "A" * 2**21}]
    body = {"model": "llama3x-70b", "tool_choice": "auto"}
    assert (
        without_quotes(message, body | {"messages": [{"role": "user", "content": parts}]})
        == message
    )


def test_no_word_of_a_quote_is_left_however_it_is_escaped_or_cut():
    rng = random.Random(0)
    vocabulary = ["merger", "Zebra", "naïve", "秘密", "plan", "x9", "Friday", "😀s", "nine", "town"]
    for _ in range(500):
        gaps = [" ", "\n", ", ", "\t", '" ', "' ", "_", "\r\n", " / "]
        pieces = [rng.choice(vocabulary) + rng.choice(gaps) for _ in range(rng.randint(3, 30))]
        start = rng.randint(0, len(pieces) - 3)
        quote = "".join(pieces[start : rng.randint(start + 3, len(pieces))])
        spell = rng.choice([str, repr, str.lower, json.dumps, lambda text: repr([repr(text)])])
        stored = without_quotes(f"Refused: {spell(quote)} (rule 7).", {"prompt": "".join(pieces)})
        assert stored.startswith("Refused: ")
        assert stored.endswith("(rule 7).")
        assert not any(word.lower() in stored.lower() for word in vocabulary), (quote, stored)


def test_a_message_is_bounded_and_is_dropped_if_it_cannot_be_checked():
    assert len(without_quotes("No. " * 10_000, {})) == 1000
    assert "secret" not in without_quotes("Refused: my secret plan", "my secret plan " * 100_000)
    full = "prompt is too long: 300000 tokens > 262144 maximum"
    assert without_quotes(full, "my secret plan " * 100_000) == full
