"""The batch routes under uvicorn, with the real clients and a stand-in for the plugin."""

import asyncio
import base64
import codecs
import errno
import json
import random
import resource
import shutil
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import anthropic
import httpx
import openai
import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse

from servers import wait_for
from tsvllm.controller.batches import http, sending, service
from tsvllm.controller.batches.anthropic_routes import AnthropicRoutes
from tsvllm.controller.batches.input_file import InputFile
from tsvllm.controller.batches.openai_routes import OpenAIRoutes
from tsvllm.controller.batches.records import ENDED, Batch
from tsvllm.controller.batches.results import Results
from tsvllm.controller.batches.service import Batches
from tsvllm.controller.batches.store import Store
from tsvllm.controller.database import Database
from tsvllm.controller.http.web import CALLER_HEADER
from tsvllm.errors import RequestError, openai_body
from tsvllm.protocol import Header, State

CHAT = "/v1/chat/completions"


class Rig:
    """Its model echoes each prompt. A prompt such as "status 503" is answered so."""

    def __init__(self, folder):
        self.folder = folder
        self.asked, self.open, self.sent, self.charged = [], Counter(), [], []
        self.holds = lambda key, headers, prompt: False
        self.refusal = self.tokens_left = None
        self.weights = {"ann": 1, "bob": 1}
        self.replica = SimpleNamespace(state=State.READY, max_in_flight=33, queued=0, cause="")
        self.model = SimpleNamespace(served_name="m", state=State.READY, workers=[self.replica])

    async def ask(self, model, key, headers, body):
        self.sent.append((headers, body))
        if b'"messages"' not in body:
            return SimpleNamespace(status=200, body=b'{"usage": {"total_tokens": 5}}')
        prompt = json.loads(body)["messages"][0]["content"]
        self.asked.append(prompt)
        self.open[key] += 1
        try:
            await asyncio.sleep(0.001)
            while self.holds(key, headers, prompt):
                await asyncio.sleep(0.01)
        finally:
            self.open[key] -= 1
        status = int(prompt[7:]) if prompt.startswith("status ") else self.refusal
        status = status if key in self.weights else 401
        if status:
            return SimpleNamespace(status=status, body=b'{"error": {"message": "Not now."}}')
        usage = {"prompt_tokens": 7, "completion_tokens": 3}
        reply = {"echo": json.loads(body), "usage": usage}
        return SimpleNamespace(status=200, body=json.dumps(reply, indent=1).encode())

    def charge(self, key, model, counts):
        self.charged.append(counts)
        if self.tokens_left:
            self.tokens_left = max(0, self.tokens_left - counts[0] - counts[2])

    def stored(self):
        return sorted(path.name for path in (self.folder / "files").iterdir())

    def start(self):
        status = SimpleNamespace(models=[self.model], versions=lambda name: [self.model])
        keys = SimpleNamespace(
            tokens_left=lambda name: self.tokens_left,
            why_spent=lambda name: "Spent." if self.tokens_left == 0 else None,
            get=lambda name: (
                name in self.weights and SimpleNamespace(weight=self.weights[name], expires_at=0)
            ),
        )
        self.database = Database(self.folder)
        self.store = Store(self.folder / "files", self.database, 1)
        self.batches = Batches(self.store, self.ask, self.charge, lambda: status, keys)
        app = Starlette(
            routes=OpenAIRoutes(self.batches).routes + AnthropicRoutes(self.batches).routes,
            exception_handlers={RequestError: lambda _, e: JSONResponse(openai_body(e), e.status)},
        )
        self.server = uvicorn.Server(uvicorn.Config(app, log_level="error", log_config=None))
        listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"

        async def serve():
            running = asyncio.create_task(self.batches.run())
            await self.server.serve([listener])
            running.cancel()
            await asyncio.gather(running, return_exceptions=True)

        self.thread = threading.Thread(target=asyncio.run, args=[serve()])
        self.thread.start()

    def stop(self):
        self.server.should_exit = self.server.force_exit = True
        self.thread.join()
        self.database.close()

    def restart(self, id=None, **changes):
        self.stop()
        if id:
            record = self.folder / "files" / f"{id}.json"
            record.write_text(json.dumps(json.loads(record.read_text()) | changes))
        self.start()

    def headers(self, key="ann"):
        role = "admin" if key == "root" else "user"
        return {CALLER_HEADER: json.dumps({"name": key, "role": role, "models": []})}

    def openai(self, key="ann"):
        options = {"api_key": "x", "default_headers": self.headers(key), "max_retries": 0}
        return openai.OpenAI(base_url=f"{self.url}/v1", **options)

    def submit(self, data, key="ann", endpoint=CHAT, completion_window="24h", **options):
        data = data if isinstance(data, bytes) else jsonl(data).encode()
        file = self.openai(key).files.create(file=("in.jsonl", data), purpose="batch")
        return self.openai(key).batches.create(
            input_file_id=file.id, endpoint=endpoint, completion_window=completion_window, **options
        )

    def wait(self, batch, until=lambda batch: batch.status in ENDED, key="ann"):
        client = self.openai(key)
        return wait_for(lambda: until(now := client.batches.retrieve(batch.id)) and now, 60)

    def results(self, batch):
        """The lines of both files by custom_id, each of which must be there once."""
        batch, client = self.wait(batch), self.openai()
        ids = (batch.output_file_id, batch.error_file_id)
        texts = [client.files.content(id).content if id else b"" for id in ids]
        lists = [[json.loads(line) for line in text.splitlines()] for text in texts]
        output, errors = ({line["custom_id"]: line for line in lines} for lines in lists)
        counts = batch.request_counts
        assert [len(lines) for lines in lists] == [counts.completed, counts.failed]
        assert sorted([*output, *errors], key=int) == [str(n) for n in range(counts.total)]
        return output, errors


@pytest.fixture
def rig(tmp_path, monkeypatch):
    monkeypatch.setattr(sending, "PAUSE_S", 0.02)
    rig = Rig(tmp_path)
    rig.start()
    yield rig
    rig.stop()


def request(number, prompt, **more):
    body = {"model": "m", "messages": [{"role": "user", "content": prompt}], **more}
    return {"custom_id": str(number), "method": "POST", "url": CHAT, "body": body}


def jsonl(prompts):
    lines = (json.dumps(request(*each), ensure_ascii=False) for each in enumerate(prompts))
    return "\n".join(lines) + "\n"


def numbered(count):
    return [f"line {number}" for number in range(count)]


def test_a_batch_from_upload_to_download(rig):
    streamed = json.dumps(request(4, "d", stream=True, seed=2**70))
    data = jsonl(["é", "status 400", "status 401", "status 503"]) + streamed
    expiry = {"anchor": "created_at", "seconds": 3600}
    made = rig.submit(data.encode(), metadata={"job": "night"}, output_expires_after=expiry)
    assert (made.status, made.expires_at - made.created_at) == ("validating", 86400)
    output, errors = rig.results(made)
    assert output["4"]["response"]["body"]["echo"] == request(4, "d", seed=2**70)["body"]
    assert [errors[id]["response"]["status_code"] for id in "123"] == [400, 401, 503]
    batch = openai.types.Batch.model_validate(rig.wait(made).to_dict())
    assert (batch.status, batch.model, batch.errors) == ("completed", "m", None)
    assert (batch.metadata, batch.usage.total_tokens) == ({"job": "night"}, 20)
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    file = rig.openai().files.retrieve(batch.output_file_id)
    assert (file.purpose, file.expires_at - file.created_at) == ("batch_output", 3600)
    with pytest.raises(openai.BadRequestError, match="is completed, so it cannot be cancelled"):
        rig.openai().batches.cancel(batch.id)


def test_files_are_paged_deleted_and_expire(rig):
    files = rig.openai().files
    made = [files.create(file=(f"名{n}.txt", b"\r\n--x"), purpose="batch") for n in range(5)]
    kept = files.create(file=("notes", b"kept"), purpose="user_data")
    assert (made[0].filename, made[0].bytes, kept.expires_at) == ("名0.txt", 5, None)
    assert files.content(made[0].id).content == b"\r\n--x"
    assert list(files.list(limit=2, order="asc")) == [*made, kept]
    deleted = [files.delete(file.id).id for file in files.list(limit=2, purpose="batch")]
    assert deleted == [file.id for file in reversed(made)]
    assert rig.stored() == [kept.id, f"{kept.id}.json"]
    rig.restart(kept.id, expires_at=int(time.time()))
    assert list(rig.openai().files.list()) == []
    wait_for(lambda: not any((rig.folder / "files").iterdir()))


def test_a_key_sees_only_its_own(rig):
    rig.holds = lambda *_: True
    batch, bob, root = rig.submit(["a"]), rig.openai("bob"), rig.openai("root")
    for call in (bob.files.retrieve, bob.files.content, bob.files.delete, root.files.content):
        with pytest.raises(openai.NotFoundError):
            call(batch.input_file_id)
    for call in (bob.batches.retrieve, bob.batches.cancel):
        with pytest.raises(openai.NotFoundError):
            call(batch.id)
    with pytest.raises(openai.NotFoundError):
        bob.batches.create(
            input_file_id=batch.input_file_id, endpoint=CHAT, completion_window="24h"
        )
    everyones = {"extra_query": {"all_keys": "true"}}
    assert [*bob.files.list(), *bob.batches.list(**everyones), *root.batches.list()] == []
    assert [each.key for each in root.batches.list(**everyones)] == ["ann"]
    assert root.batches.cancel(batch.id).status == "cancelling"


@pytest.mark.parametrize("seed", range(12))
def test_a_file_as_people_save_it_reads_as_a_clean_one(tmp_path, seed):
    draw, prompts = random.Random(seed), ["é\u2028x", "😀 \u0a0d", "a\r\nb", "翻译"]
    end = draw.choice(["\n", "\r\n", "\r", " \n\n\t\r\n", "\n\ufeff"])
    text = draw.choice(["", "\ufeff", "\r\n"]) + end.join(jsonl(prompts).split("\n")[:-1])
    text += draw.choice(["", end, "\r\n\x1a"])
    encoding = ["utf-8", "utf-16-le", "utf-16-be"][seed % 3]
    (tmp_path / "f").write_bytes(text.encode(encoding))
    source = InputFile(tmp_path / "f")
    backlog = source.backlog()
    read = sorted(map(source.read, backlog.by_model["m"]))
    assert backlog.problems == []
    assert [each.body["messages"][0]["content"] for each in read] == prompts


def test_each_bad_line_is_named_by_its_number(rig):
    good = request(0, "a")
    changes = [{}, {}, {"custom_id": 5}, {"url": "/v1/embeddings"}, {"custom_id": "x", "body": 1}]
    lines = [json.dumps(good | change).encode() for change in changes]
    lines += [b"", b'{"custom_id": "cut', b"[]", b'{"a": "\xe9"}', b"[" * 100_000]
    batch = rig.wait(rig.submit(codecs.BOM_UTF8 + b"\r\n".join(lines)))
    assert (batch.status, batch.output_file_id, rig.asked) == ("failed", None, [])
    assert [error.line for error in batch.errors.data] == [2, 3, 4, 5, 7, 8, 9, 10]
    assert batch.errors.data[0].message == "Line 2: its custom_id is that of line 1."
    assert rig.wait(rig.submit(b"\n")).errors.data[0].code == "empty_file"


def test_lines_that_share_a_prefix_run_together(rig):
    prompts = [f"{'all ' * 200}{f'doc{d} ' * 90}question {q}" for d in range(8) for q in range(9)]
    rig.wait(rig.submit(random.Random(1).sample(prompts, len(prompts))))
    documents = [prompt.split()[200] for prompt in rig.asked]
    assert documents == sorted(documents, key=documents.index)
    assert sorted(rig.asked) == sorted(prompts)


def test_each_line_is_there_once_whatever_a_crash_left(rig):
    def hold_after(count):
        rig.holds = lambda *_: len(rig.asked) > count

    hold_after(60)
    batch = rig.submit(numbered(300))
    for left_over in (b'{"id": "ba', b"\0" * 99 + b"\n"):
        wait_for(lambda: rig.holds() and rig.open["ann"] == 32)
        rig.stop()
        [output] = (rig.folder / "files").glob("*-output")
        output.write_bytes(output.read_bytes() + left_over)
        hold_after(len(rig.asked) + 60)
        rig.start()
    rig.openai().files.delete(batch.input_file_id)
    hold_after(1000)
    assert len(rig.results(batch)[0]) == 300
    assert rig.wait(batch).usage.total_tokens == 3000
    wait_for(lambda: not (rig.folder / "files" / batch.input_file_id).exists())


@pytest.mark.parametrize("end", ["cancelled", "expired", "revoked"])
def test_a_batch_that_is_stopped_accounts_for_every_line(rig, end):
    rig.holds = lambda key, headers, prompt: prompt != "line 0" and "ann" in rig.weights
    batch = rig.submit(numbered(20))
    rig.wait(batch, lambda batch: batch.request_counts.completed)
    if end == "cancelled":
        rig.openai().batches.cancel(batch.id)
    elif end == "expired":
        rig.restart(batch.id, expires_at=batch.created_at, created_at=1)
    else:
        del rig.weights["ann"]
    output, errors = rig.results(batch)
    status = end.replace("revoked", "cancelled")
    assert (list(output), rig.wait(batch).status, rig.open["ann"]) == (["0"], status, 0)
    assert {line["error"]["code"] for line in errors.values()} == {f"batch_{status}"}
    assert rig.charged == [[7, 0, 3, 1]]
    assert end != "revoked" or rig.wait(batch).errors.data[0].code == "key_revoked"


def test_a_batch_that_gets_no_time_in_the_background_becomes_urgent(rig):
    rig.holds = lambda key, headers, prompt: headers[Header.BATCH] == "background"
    rig.submit(numbered(50), key="bob")
    wait_for(lambda: rig.open["bob"] == 32)
    batch = rig.submit(numbered(50))
    rig.wait(batch, lambda batch: batch.status == "in_progress")
    rig.store.get(Batch, batch.id, None).created_at -= 9 * 3600
    assert len(rig.results(batch)[0]) == 50


def test_keys_share_a_model_by_weight_however_many_batches_they_have(rig):
    rig.weights["bob"], rig.holds = 3, lambda *_: True
    for key in ("ann", "ann", "ann", "bob"):
        rig.wait(rig.submit(numbered(200), key), lambda batch: batch.status == "in_progress", key)
    rig.holds = lambda key, headers, prompt: len(rig.asked) > 100
    wait_for(lambda: rig.open == {"ann": 8, "bob": 24}, 30, lambda: rig.open)


def test_a_budget_limits_the_lines_in_flight_and_a_spent_one_is_waited_for(rig):
    rig.tokens_left, rig.refusal = 100, 429
    batch = rig.submit(numbered(40))
    waiting = rig.wait(batch, lambda batch: batch.errors and len(rig.asked) > 8)
    assert (waiting.status, waiting.errors.data[0].message) == ("in_progress", "Not now.")
    most = Counter()
    rig.holds, rig.refusal = lambda *_: most.update([rig.open["ann"]]), None
    rig.wait(batch, lambda batch: batch.errors and batch.errors.data[0].message == "Spent.")
    assert (len(rig.charged), 1 < max(most) <= 5) == (10, True)
    rig.tokens_left = None
    assert (len(rig.results(batch)[0]), rig.wait(batch).errors) == (40, None)


def test_results_wait_for_room_on_a_full_disk(rig, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as disk:
        disk.setattr(Results, "_append", full)
        batch = rig.submit(numbered(100))
        assert "No space left" in rig.wait(batch, lambda batch: batch.errors).errors.data[0].message
    assert len(rig.results(batch)[0]) == len(rig.asked) == 100


def test_an_upload_that_does_not_fit_is_refused_and_leaves_nothing(rig, monkeypatch):
    def refusal(data):
        with pytest.raises(openai.APIStatusError) as raised:
            rig.submit(data)
        return f"{raised.value.status_code} {raised.value.body['message']}"

    assert refusal(b"{}\n\n" * 50_001).startswith("413 A batch may hold 50,000 requests")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**23, limits[1]))
    try:
        assert refusal(b"x" * (2**23 + 1)).startswith("507 The server cannot store it")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    rig.store.quota_bytes = 10_000
    assert "quota" in refusal(b"x" * 10_001)
    monkeypatch.setattr(http, "MAX_FILE_BYTES", 1000)
    assert refusal(b"x" * 1001).startswith("413 A file may hold")
    assert rig.stored() == []


def test_a_damaged_form_or_body_is_a_400(rig):
    draw = random.Random(1)
    form = httpx.Request("POST", rig.url, data={"purpose": "batch"}, files={"file": b"{}"})
    bodies = {
        "/v1/files": form.read(),
        "/v1/batches": b'{"input_file_id": "x", "endpoint": "/v1/x", "metadata": {"a": "b"}}',
        "/v1/messages/batches": b'{"requests": [{"custom_id": 1e5, "params": {"a": [1.5]}}]}',
    }
    headers = rig.headers() | {"content-type": form.headers["content-type"]}
    with httpx.Client(base_url=rig.url, headers=headers) as client:
        for path, body in [*bodies.items()] * 15:
            at = draw.randrange(len(body) - 8)
            damaged = body[:at] + draw.randbytes(2) + draw.choice([b"", body[at + 1 : -8]])
            assert client.post(path, content=damaged).status_code == 400, damaged


def test_limits_hold_under_races(rig, monkeypatch):
    def accepted(count, send):
        with httpx.Client(base_url=rig.url, headers=rig.headers(), timeout=60) as client:
            replies = ThreadPoolExecutor(count).map(lambda _: send(client), range(count))
            return Counter(reply.status_code for reply in replies)

    monkeypatch.setattr(service, "_MOST_UNFINISHED", 10)
    rig.holds = lambda *_: True
    body = {"input_file_id": rig.submit(["a"]).input_file_id, "endpoint": CHAT}
    assert accepted(30, lambda client: client.post("/v1/batches", json=body)) == {200: 9, 429: 21}
    rig.store.quota_bytes = 560_000
    form = {"data": {"purpose": "user_data"}, "files": {"file": b"x" * 100_000}}
    statuses = accepted(20, lambda client: client.post("/v1/files", **form))
    assert (statuses.keys(), statuses[200] <= 5) == ({200, 413}, True)
    assert len(list(rig.openai().files.list(purpose="user_data"))) == statuses[200]


@pytest.mark.parametrize("fault", ["moved", "corrupt", "older", "later"])
def test_no_fault_of_the_database_touches_a_batch(rig, fault):
    rig.stop()
    database, older = rig.database.path, shutil.copy(rig.database.path, rig.folder / "older")
    rig.start()
    batch = rig.wait(rig.submit(["a", "status 400"]))
    results, stored = rig.results(batch), rig.stored()
    rig.stop()
    whole = database.read_bytes()
    database.unlink()
    if fault == "older":
        shutil.copy(older, database)
    elif fault != "moved":
        later = whole[:63] + b"\x63" + whole[64:]  # SQLite's user_version
        database.write_bytes(later if fault == "later" else b"no database" * 100)
    (rig.folder / "files" / "file-0.partial").touch()
    rig.start()
    after = rig.wait(rig.submit(["b"]))  # the folder is tidied when a batch ends
    assert (rig.wait(batch), rig.results(batch)) == (batch, results)
    new = (after.id, after.input_file_id, after.output_file_id)
    assert [name for name in rig.stored() if not name.startswith(new)] == stored


def test_bytes_whose_record_is_unreadable_are_kept(rig):
    batch = rig.wait(rig.submit(["a"]))
    stored = rig.stored()
    rig.restart(batch.input_file_id, format_version=2)
    rig.restart(batch.output_file_id, bytes="?")
    assert list(rig.openai().files.list()) == []
    rig.wait(rig.submit(["b"]))
    assert set(stored) < set(rig.stored())


def test_a_model_that_drains_gets_its_slots_back_and_the_batch_says_why_it_waits(rig):
    rig.holds = lambda *_: True
    batch = rig.submit(numbered(100))
    wait_for(lambda: len(rig.asked) == 32)
    rig.model.state = rig.replica.state = State.DRAINING
    wait_for(lambda: len(rig.asked) == 64)
    assert (rig.open["ann"], set(Counter(rig.asked).values())) == (32, {2})
    rig.model.state = rig.replica.state = State.UNLOADED
    waiting = rig.wait(batch, lambda batch: batch.errors)
    assert waiting.errors.data[0].message.startswith("The model m waits for memory.")
    rig.model.state = rig.replica.state = State.READY
    rig.wait(batch, lambda batch: not batch.errors)
    rig.holds = lambda *_: False
    assert len(rig.results(batch)[0]) == len(rig.charged) == 100


def test_files_that_were_written_for_other_services_run(rig):
    chat, sound = request(0, "a")["body"], base64.b64encode(b"RIFF\0\xff").decode()
    audio = {"model": "m", "file_url": f"data:audio/wav;base64,{sound}", "temperature": 0.5}
    lines = [
        ({"url": "/v1/score", "body": {"text_1": "a", "text_2": "b"}}, "/v1/score"),
        ({"url": "/v2/rerank", "body": {"query": "a", "documents": ["b"]}}, "/v1/rerank"),
        ({"url": "/chat/completions", "body": chat}, CHAT),
        ({"url": "https://example.org/openai/v1/embeddings/?v=1", "body": {}}, "/v1/embeddings"),
        ({"body": chat}, CHAT),
        ({"params": chat}, "/v1/messages"),
        ({"url": "/v1/audio/transcriptions", "body": audio}, "/v1/audio/transcriptions"),
    ]
    texts = [json.dumps({"custom_id": str(n)} | line) for n, (line, _) in enumerate(lines)]
    batch = rig.submit("\n".join(texts).encode(), endpoint="any", completion_window="7d")
    output = rig.results(batch)[0]
    sent = {headers[Header.ID]: (headers[Header.PATH], body) for headers, body in rig.sent}
    paths, bodies = zip(
        *(sent[output[id]["response"]["request_id"]] for id in "0123456"), strict=True
    )
    assert list(paths) == [path for _, path in lines]
    assert b"\r\n\r\nRIFF\0\xff\r\n" in bodies[6] and b'"temperature"\r\n\r\n0.5' in bodies[6]
    assert (rig.wait(batch).usage.total_tokens, batch.completion_window) == (50, "168h")
    assert rig.wait(rig.submit(texts[2].encode(), endpoint="/chat/completions")).errors is None


def test_anthropics_batches(rig):
    options = {"api_key": "x", "default_headers": rig.headers(), "max_retries": 0}
    batches = anthropic.Anthropic(base_url=rig.url, **options).messages.batches

    def create(*prompts):
        params = [request(0, prompt, temperature=0.1)["body"] for prompt in prompts]
        return batches.create(
            requests=[
                {"custom_id": p[:6], "params": b} for p, b in zip(prompts, params, strict=True)
            ]
        )

    rig.holds = lambda key, headers, prompt: prompt == "never"
    made = create("a", "status 400", "never")
    assert (made.processing_status, made.request_counts.processing) == ("in_progress", 3)
    wait_for(lambda: rig.store.get(Batch, made.id, None).tally.ended == 2)
    with pytest.raises(anthropic.BadRequestError):
        batches.delete(made.id)
    assert batches.cancel(made.id).processing_status == "canceling"
    ended = wait_for(lambda: (now := batches.retrieve(made.id)).ended_at and now)
    counts = {"succeeded": 1, "errored": 1, "canceled": 1, "expired": 0, "processing": 0}
    assert ended.request_counts.to_dict() == counts
    results = {line.custom_id: line.result for line in batches.results(made.id)}
    assert [results[id].type for id in ("status", "never")] == ["errored", "canceled"]
    path = f"/v1/messages/batches/{made.id}"
    behind = {"x-forwarded-for": "10.0.0.9"}
    named = {"x-forwarded-host": "ai.example:8443", "x-forwarded-proto": "https"}
    for headers, base in [
        ({}, rig.url),
        (behind | named | {"x-forwarded-prefix": "/llm"}, "https://ai.example:8443/llm"),
        (behind | {"host": "ai.example"}, "http://ai.example"),
        (behind, ""),
    ]:
        shown = httpx.get(rig.url + path, headers=rig.headers() | headers).json()
        assert shown["results_url"] == f"{base}{path}/results"
    assert results["a"].message.echo["temperature"] == 0.1
    ids = [made.id, *(create("b").id for _ in range(3))][::-1]
    assert [each.id for each in batches.list(limit=3)] == ids
    assert [each.id for each in batches.list(limit=2, before_id=made.id).data] == ids[1:3]
    assert [*rig.openai().batches.list(), *rig.openai().files.list()] == []
    assert batches.delete(made.id).type == "message_batch_deleted"
    with pytest.raises(anthropic.NotFoundError):
        batches.retrieve(made.id)
    with pytest.raises(anthropic.BadRequestError, match="its custom_id is that of line 1"):
        create("a", "a")
