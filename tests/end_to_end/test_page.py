"""What people see of a team's server: the page in a real browser, `tsvllm chat`, and Grafana."""

import csv
import json
import os
import pty
import re
import select
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import pytest
import yaml
from playwright.sync_api import expect

from browser import accept_dialogs, answer_with, button, go_to, holding, launch_browser, sign_in
from servers import (
    BIN,
    ROOT,
    Endpoint,
    Server,
    endless,
    tsvllm,
    wait_for,
    wait_for_metric,
    write_config,
)
from teams import add_key, keys
from tsvllm.cli import main
from tsvllm.controller.keys.file import read_keys

MARKUP = "<img src=x onerror=alert(1)>"
FORMULA = f"=1+1{MARKUP}"  # the name of a model
RECITAL = f"<think>Hm.</think>**Bold** {MARKUP} [here](javascript:alert(1))\n- `code`"
PRESETS = {
    "recites": {"structured_outputs": {"choice": [RECITAL]}},
    "endless": {"max_tokens": 30000, "ignore_eos": True},
}
VIEWS = ("Models", "Usage", "Requests", "Chat", "Batches", "Keys")
PHONE = {"width": 360, "height": 740}


@pytest.fixture(scope="module")
def server(tmp_path_factory, long_model):
    folder = tmp_path_factory.mktemp("page")
    file = folder / "keys.yaml"
    boss = add_key(file, "boss", "--role", "admin")
    bob = add_key(file, "bob", "--models", "tiny", "--tokens-per-day", 1_000_000)
    talker = {"presets": PRESETS, "defaults": {"max_tokens": 8}}
    on_demand, pooling = {"on_demand": True}, {"runner": "pooling", "convert": "embed"}
    configs = [
        write_config(folder / "tiny.yaml", long_model, handler=talker),
        write_config(folder / "spare.yaml", long_model, FORMULA, handler=on_demand),
        write_config(folder / "embedder.yaml", long_model, "embedder", None, on_demand, **pooling),
    ]
    options = ["--keys", file, "--root-path", "/llm", "--max-loaded", 2]
    with Server(folder, *configs, *options, key=boss) as server:
        server.file, server.bob = file, Endpoint(server.wait_ready().url, bob)
        for client in (server, server.bob):
            client.complete(model="tiny", ignore_eos=True).raise_for_status()
        yield server


@pytest.fixture(scope="module")
def browser():
    with launch_browser() as browser:
        yield browser


@pytest.fixture
def page(browser, server):
    """It fails the test if a script throws, or anything is fetched from outside the prefix."""
    problems = []
    with browser.new_context(accept_downloads=True) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(error.message))
        page.on("console", lambda said: "Policy" in said.text and problems.append(said.text))
        prefixes = (f"{server.url}/llm/", "blob:")
        page.on("request", lambda sent: sent.url.startswith(prefixes) or problems.append(sent.url))
        page.goto(f"{server.url}/llm/")
        yield page
    assert not problems


def row(page, text):
    return page.get_by_role("row").filter(has_text=text)


def say(page, model, text):
    page.get_by_label("Model").select_option(model)
    page.get_by_label("Message").fill(text)
    with page.expect_request("**/chat/completions") as sent:
        page.keyboard.press("Enter")
    return sent.value.post_data_json


def reply_with(page, *deltas, ending="[DONE]"):
    """Stands in for the model's next reply."""
    chunks = [json.dumps({"choices": [{"delta": delta}]}) for delta in deltas]
    body = "".join(f"data: {data}\n\n" for data in [*chunks, ending])
    page.route("**/chat/completions", lambda route: route.fulfill(body=body), times=1)


def start_batch(client, *lines):
    file = client.files.create(file="\n".join(lines).encode(), purpose="batch")
    options = {"endpoint": "/v1/completions", "completion_window": "24h"}
    return client.batches.create(input_file_id=file.id, **options).id


def batch_line(custom_id, body):
    return json.dumps({"custom_id": custom_id, "body": body | {"model": "tiny"}})


def edit_key(client, action, name, **settings):
    return client.post("/ui/api/keys", {"action": action, "name": name, "settings": settings})


def status_for(server, key):
    return Endpoint(server.url, key).complete(model="tiny", max_tokens=1).status_code


def test_the_page_asks_for_a_key_and_asks_again_when_it_is_revoked(page, server):
    expect(page).to_have_url(f"{server.url}/llm/ui/")
    sign_in(page, "wrong ключ")
    expect(page.get_by_role("alert")).to_contain_text("does not know this key")
    guest = Endpoint(server.url, add_key(server.file, "guest"))
    wait_for(lambda: guest.get("/ui/api/session").is_success)
    sign_in(page, f" {guest.key} ")
    expect(row(page, "tiny")).to_contain_text("ready")
    page.reload()
    for view, words in [
        ("Usage", "No usage"),
        ("Requests", "No requests"),
        ("Batches", "No batch"),
    ]:
        go_to(page, view)
        expect(page.get_by_text(words)).to_be_visible()
    expect(page.get_by_role("link", name="Keys")).to_have_count(0)
    keys(server.file, "revoke", "guest")
    expect(page.get_by_role("alert")).to_contain_text("revoked or replaced")


def test_a_tab_keeps_its_own_key_until_any_tab_signs_out(page, server):
    sign_in(page, server.bob.key, remember=True)
    go_to(page, "Chat")
    say(page, "tiny", "A secret")
    expect(page.locator(".timings")).to_be_visible()
    other = page.context.new_page()
    other.goto(page.url)
    other.evaluate("key => localStorage.setItem('tsvllm-key /llm/ui/', key)", server.key)
    with page.expect_request("**/chat/completions") as sent:
        say(page, "tiny", "More")
    assert sent.value.headers["authorization"] == f"Bearer {server.bob.key}"

    other.reload()
    expect(other.locator(".who")).to_have_text("boss")
    button(other, "Sign out").click()
    for tab in (page, other):
        expect(tab.get_by_label("API key")).to_be_visible()
    expect(page.get_by_text("A secret")).to_have_count(0)


def test_an_admin_loads_a_model_by_keyboard_sees_its_usage_and_is_told_what_leaves(page, server):
    sign_in(page, server.key)
    go_to(page, "Chat")
    offered = [f"{name} (loaded)" for name in ("tiny", "endless", "recites")]
    expect(page.locator("option")).to_have_text([*offered, f"{FORMULA} (not loaded)"])
    go_to(page, "Models")
    page.get_by_role("button", name=f"Load {FORMULA}").press("Enter")
    expect(row(page, FORMULA)).to_contain_text(re.compile(r"ready.*\d GiB"))
    expect(page.get_by_role("button", name=f"Unload {FORMULA}")).to_be_focused()

    server.complete(model=FORMULA, max_tokens=77, ignore_eos=True).raise_for_status()
    expect(
        page.get_by_role("img", name=re.compile(r"Output: at most (\d\d|[7-9])"))
    ).to_be_visible()
    go_to(page, "Requests")
    page.get_by_label("Filter").fill("boss =1+1")
    expect(page.locator("tbody tr")).to_have_text([re.compile(r"boss.*200.*77.*output\s\d")])
    go_to(page, "Usage")
    page.get_by_role("button", name="Model", exact=True).click()
    expect(row(page, FORMULA).get_by_role("cell")).to_contain_text([FORMULA, "1", "1", "0", "77"])
    with page.expect_download() as saved:
        page.get_by_role("button", name="Download CSV").click()
    rows = csv.reader(Path(saved.value.path()).read_text().splitlines())
    assert [f"'{FORMULA}", "1", "1", "0", "77"] in rows
    assert re.fullmatch(
        r"usage-by-model-[\d-]{10}-to-[\d-]{10}\.csv", saved.value.suggested_filename
    )

    go_to(page, "Models")
    engines = server.engines
    button(page, "Load embedder").click()
    notice = page.locator(".notice")
    expect(notice).to_contain_text(f"make room, the server unloaded {FORMULA}", timeout=180_000)
    embedded = server.post("/v1/embeddings", {"model": "embedder", "input": "word " * 2000})
    go_to(page, "Requests")
    page.get_by_label("Filter").fill(embedded.headers["x-request-id"])
    expect(page.locator("tbody tr")).to_have_text([re.compile(r"embedder.*prompt\s[\d.]+\sm?s$")])

    go_to(page, "Models")
    [engine] = set(server.engines) - set(engines)
    engine.kill()
    expect(row(page, "embedder")).to_contain_text(re.compile(r"Last fault, \w+ \d+, \d\d:\d\d: "))
    button(page, "Unload embedder").press("Enter")
    expect(notice).to_contain_text("Any request for it loads it again", timeout=180_000)
    expect(row(page, "embedder")).to_contain_text(re.compile("unloaded|asleep"))


def test_a_user_is_shown_and_sent_only_their_own(page, server):
    sign_in(page, server.bob.key)
    expect(page.locator("tbody tr")).to_have_text([re.compile("^tiny")])
    expect(page.get_by_role("button", name="load")).to_have_count(0)
    go_to(page, "Usage")
    expect(page.get_by_text(re.compile(r"\d used and 999,\d+ left of 1,000,000"))).to_be_visible()
    go_to(page, "Requests")
    page.get_by_label("Filter").fill("boss")
    expect(page.get_by_text("No such request")).to_be_visible()

    api = Endpoint(f"{server.url}/ui/api", server.bob.key)
    requests = wait_for(lambda: api.get("/requests").json()["rows"])
    for listed in (requests, api.get("/usage?since=1d&by=key").json()["rows"]):
        assert {each["key"] for each in listed} == {"bob"}
    assert "hosts" not in api.get("/models").text
    assert api.post("/unload", {"model": "tiny"}).status_code == 403
    assert api.get("/keys").status_code == 403
    assert edit_key(server.bob, "set", "bob", role="admin").status_code == 403
    assert Endpoint(api.url).get("/requests").status_code == 401
    assert server.http.post("/ui/api/unload", content='{"model": "tiny"}').status_code == 415


def test_the_chat_streams_markdown_folds_reasoning_and_stops(page, server):
    sign_in(page, server.bob.key)
    go_to(page, "Chat")
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Temperature").fill("0.5")
    say(page, "recites", MARKUP)
    expect(page.locator(".timings")).to_contain_text(re.compile(r"first token in.*tokens/s.* out"))
    expect(page.locator(".question")).to_have_text(MARKUP)
    expect(page.locator(".answer p").first).to_contain_text(f"Bold {MARKUP} [here](javascript")
    expect(page.locator(".answer :is(strong, li code, img, a)")).to_have_text(["Bold", "code"])
    expect(page.get_by_text("Hm.")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.get_by_text("Hm.")).to_be_visible()

    sent = say(page, "endless", "Go on")
    said = ["Be brief.", MARKUP, RECITAL.partition("</think>")[2], "Go on"]
    assert ([each["content"] for each in sent["messages"]], sent["temperature"]) == (said, 0.5)
    expect(page.locator(".answer").last).to_contain_text(re.compile(r"\w"))
    go_to(page, "Models")
    expect(row(page, "tiny").locator("[data-name=Running]")).to_have_text("1")
    go_to(page, "Chat")
    page.get_by_label("System prompt").press("Escape")
    expect(page.locator(".timings").last).to_contain_text("stopped")
    wait_for_metric(server, "tsvllm_in_flight", 0)


def test_a_question_with_no_answer_returns_to_the_box_with_the_button_that_helps(page, server):
    box, alert = page.get_by_label("Message"), page.get_by_role("alert")
    sign_in(page, server.key)
    go_to(page, "Chat")
    page.get_by_label("Temperature").fill("-1")
    say(page, "tiny", "Hello")
    expect(alert).to_contain_text("temperature")
    expect(box).to_have_value("Hello")
    page.get_by_label("Temperature").fill("")
    reply_with(page, {"content": "Half"}, ending=json.dumps({"error": {"message": "It broke."}}))
    button(page, "Send again").click()
    expect(alert).to_contain_text("It broke.")
    reply_with(page, {"reasoning": "Hm."}, {"content": "\n"})
    button(page, "Send again").click()
    expect(page.get_by_role("status")).to_contain_text("gave no answer")
    page.route("**/chat/completions", lambda route: route.abort(), times=1)
    button(page, "Send again").click()
    expect(alert).to_contain_text("Check your connection")

    with holding(page, "chat/completions") as sent:
        button(page, "Send").dblclick()
        expect(page.locator(".waiting")).to_contain_text(re.compile(r"[1-9]\d* s so far"))
    expect(page.locator(".timings")).to_contain_text(" out")
    assert [each.request.post_data_json["messages"] for each in sent] == [
        [{"role": "user", "content": "Hello"}]
    ]
    expect(page.locator(".question")).to_have_text(["Hello"])

    too_long = "1" * 33_000
    say(page, "tiny", too_long)
    expect(alert).to_contain_text("the conversation is too long")
    button(page, "Start a new chat").click()
    expect(page.locator(".question")).to_have_count(0)
    button(page, "Send").click()
    expect(alert).to_contain_text("This message and the system prompt are too long")
    expect(box).to_have_value(too_long)


def test_the_chat_says_that_a_model_loads_and_for_how_long(page, server):
    models = server.get("/ui/api/models").json()
    [tiny] = (model for model in models["models"] if model["name"] == "tiny")
    assert tiny["last_load_s"] > 0
    tiny |= {"state": "loading", "last_load_s": 51}
    answer_with(page, "api/models", models)
    sign_in(page, server.key)
    go_to(page, "Chat")
    with holding(page, "chat/completions"):
        say(page, "tiny", "Hello")
        words = re.compile(r"Loading the model: \d+ s so far. Its last load took 51 s")
        expect(page.locator(".waiting")).to_contain_text(words)


def test_the_chat_follows_its_end_until_the_reader_scrolls_up(page, server):
    sign_in(page, server.key)
    go_to(page, "Chat")
    reply_with(page, {"content": "First\n\n" + "More\n\n" * 60 + "Last"})
    say(page, "tiny", "Hello")
    expect(page.locator(".timings")).to_be_in_viewport()
    page.get_by_label("Message").fill("A line\n" * 9)
    expect(page.get_by_text("Last", exact=True)).to_be_in_viewport()
    page.get_by_text("First", exact=True).scroll_into_view_if_needed()
    page.get_by_label("Message").fill("")
    page.evaluate("() => new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
    expect(page.get_by_text("First", exact=True)).to_be_in_viewport()


def test_a_reply_is_drawn_as_commonmark_or_else_as_its_text(page, server):
    sign_in(page, server.key)
    go_to(page, "Chat")
    table = "| a |\n|--:|\n| *b **c*** |"
    reply_with(page, {"content": f"    code\n\n3. x\n\t- ![[y]](http://h/(z))\n\n{table}"})
    say(page, "tiny", "Hello")
    shown = page.locator(".answer :is(pre code, [start='3'] ul a, td em strong, img)")
    expect(shown).to_have_text(["code", "[y]", "c"])
    expect(page.locator(".answer a")).to_have_attribute("href", "http://h/(z)")
    expect(page.locator(".answer td")).to_have_css("text-align", "right")
    expect(button(page, "Send")).to_be_visible()
    reply_with(page, {"content": (deep := "> " * 200 + MARKUP)})
    say(page, "tiny", "Again")
    expect(page.locator(".answer").last).to_have_text(deep)


def test_the_focused_batch_is_cancelled_though_another_arrives(page, server):
    lines = batch_line("0", {"prompt": "Once", "max_tokens": 1}), batch_line("1", endless())
    batch = start_batch(bob := server.bob.openai, *lines)
    sign_in(page, server.bob.key)
    go_to(page, "Batches")
    expect(row(page, batch)).to_contain_text(re.compile("in progress.*1 of 2 done"))
    button(page, f"Cancel {batch}").focus()
    claude = anthropic.Anthropic(base_url=server.url, api_key=server.bob.key).messages.batches
    body = {
        "model": "endless",
        "max_tokens": 30000,
        "messages": [{"role": "user", "content": "Hi"}],
    }
    newer = claude.create(requests=[{"custom_id": "0", "params": body}]).id
    expect(page.locator("tbody .id")).to_have_text([newer, batch])
    questions = accept_dialogs(page)
    page.keyboard.press("Enter")
    expect(row(page, batch)).to_contain_text(re.compile("cancelled.*1 of 2 done, 1 not run"))
    assert questions[0].startswith(f"Cancel bob's batch {batch}?")
    with page.expect_download() as saved:
        button(page, f"Results {batch}").click()
    assert json.loads(Path(saved.value.path()).read_text())["custom_id"] == "0"

    broken = [start_batch(bob, "{", "[]", "{}") for _ in range(51)]
    button(page, "Sign out").click()
    sign_in(page, server.key)
    problems = row(page, broken[-1]).locator(".fault")
    expect(problems).to_have_text([re.compile(rf"^Line {n}: (?!Line)") for n in (1, 2, 3)])
    expect(page.locator("tbody .id").first).to_have_text(newer)
    button(page, f"Cancel {newer}").click()
    wait_for(lambda: page.title() and claude.retrieve(newer).processing_status == "ended")
    expect(page.locator("tbody .id").first).to_have_text(broken[-1])
    page.get_by_role("button", name="Show more").click()
    expect(row(page, newer)).to_contain_text(re.compile("bob.*cancelled"))
    expect(page.get_by_role("button", name="Results")).to_have_count(0)
    [path] = server.bob.get("/ui/api/batches?limit=99").json()["batches"][-2]["downloads"].values()
    assert server.bob.get(path).json()["result"] == {"type": "canceled"}
    stranger = edit_key(server, "add", "stranger").json()["secret"]
    assert Endpoint(server.url, stranger).post("/ui/api/cancel", newer).status_code == 404


def test_an_admin_adds_changes_rotates_and_revokes_a_key(page, server):
    def secret():
        text = page.locator(".secret").inner_text()
        page.get_by_label("The key of dana").get_by_role("button", name="Close").click()
        expect(page.get_by_text(text)).to_have_count(0)
        return text

    server.file.write_text(server.file.read_text().replace("  bob:", "  # Sales\n  bob:"))
    before, questions = server.file.read_text(), accept_dialogs(page)
    sign_in(page, server.key)
    go_to(page, "Keys")
    button(page, "Add a key").click()
    typed = {"name": " dana ", "team": "sales", "models": f"tiny, {FORMULA}", "expires": "30d"}
    for name, text in (typed | {"tokens_per_day": "lots"}).items():
        page.locator(f"[name={name}]").fill(text)
    button(page, "Add").click()
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("whole number")
    page.get_by_label("Tokens per day").fill("1")
    button(page, "Add").dblclick()
    first = secret()
    assert [status_for(server, first), status_for(server, first)] == [200, 429]
    expect(row(page, "dana")).to_contain_text(re.compile("sales.*onerror.*0 left.*are refused"))

    button(page, "Change dana").click()
    keys(server.file, "set", "dana", "--team", "support")
    page.get_by_label("Tokens per day").fill("")
    page.get_by_label("Max in flight").fill("3")
    button(page, "Save").click()
    expect(row(page, "dana")).to_contain_text(re.compile("3 at once.*until.*support"))
    assert status_for(server, first) == 200
    button(page, "Rotate dana").click()
    second = secret()
    assert [status_for(server, first), status_for(server, second)] == [401, 200]
    button(page, "Revoke dana").click()
    expect(row(page, "dana")).to_have_count(0)
    assert (status_for(server, second), server.file.read_text()) == (401, before)
    assert [question.split()[0] for question in questions] == ["Rotate", "Revoke"]
    logged = re.findall(r"change key=boss keys (\w+) dana", server.log)
    assert logged == ["add", "set", "rotate", "revoke"]
    assert not any(key in server.log + server.output for key in (first, second))

    button(page, "Revoke boss").click()
    expect(page.get_by_role("alert")).to_contain_text("nobody to manage the keys")
    server.file.chmod(0o400)
    expect(page.get_by_role("status")).to_contain_text("is read-only")
    expect(page.locator("main button")).to_have_text(["Dismiss"])
    assert edit_key(server, "revoke", "bob").status_code == 409
    server.file.chmod(0o600)


def test_an_admin_who_rotates_their_own_key_stays_signed_in(page, server):
    old = edit_key(server, "add", "deputy", role="admin").json()["secret"]
    accept_dialogs(page)
    sign_in(page, old)
    go_to(page, "Keys")
    button(page, "Rotate deputy").click()
    expect(page.locator(".secret")).to_be_visible()
    page.reload()
    expect(page.locator(".who")).to_have_text("deputy")
    edit_key(server, "revoke", "deputy").raise_for_status()


def test_edits_of_keys_hold_before_their_replies_and_none_is_lost_in_a_race(server):
    def add(number):
        if number % 2:
            return main(["keys", "add", f"racer{number}", "--keys", str(server.file)]) == 0
        secret = edit_key(server, "add", f"racer{number}").json()["secret"]
        return Endpoint(server.url, secret).get("/ui/api/session").is_success

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(add, range(8)))
    assert {f"racer{number}" for number in range(8)} <= read_keys(server.file).keys()


def test_requests_show_why_they_failed_and_who_has_some_open(page, server):
    body = {"prompt": "Once", "max_tokens": 1}
    server.post("/v1/completions", body | {"model": "tiny"}, headers={"x-request-id": "a404-dead"})
    server.bob.complete(model="tiny", temperature=-1)
    server.complete(model=f"no {MARKUP}")
    sign_in(page, server.key)
    go_to(page, "Requests")
    shown = page.locator("tbody tr")
    for words, pattern in [
        ("404", f"no {re.escape(MARKUP)}.*boss404"),
        ("a404-dead", r"a404-dead\d\d:\d\d:\d\d\w+ \d+boss200"),
        ("bob Temperature", "bob400.*temperature must be"),
    ]:
        page.get_by_label("Filter").fill(words)
        expect(shown).to_have_text([re.compile(pattern)])
    page.get_by_label("Filter").fill("dead")
    expect(page.get_by_text("No such request")).to_be_visible()
    with server.bob.stream("/v1/completions", endless(model="tiny")):
        expect(page.get_by_label("Open now").locator(".chip")).to_have_text(["bob 1"])
    wait_for_metric(server, "tsvllm_in_flight", 0)


def test_figures_give_way_while_those_of_another_period_load(page, server):
    sign_in(page, server.key)
    go_to(page, "Usage")
    expect(page.locator(".tiles")).to_be_visible()
    with holding(page, "api/usage"):
        button(page, "24 hours").click()
        expect(page.get_by_label("Loading")).to_be_visible()
        expect(page.locator(".tiles")).to_have_count(0)
    expect(page.get_by_text("Tokens by hour")).to_be_visible()


@pytest.mark.parametrize("width", [360, 980, 1060])
def test_each_view_fits_with_no_word_broken(page, server, width):
    broken_words = """() => [...document.querySelectorAll("td, td *")]
        .flatMap((element) => [...element.childNodes].filter((node) => node instanceof Text))
        .flatMap((node) => [...node.data.matchAll(/(?<!\\w)\\w{2,16}(?!\\w)/g)].filter((word) => {
            const range = new Range();
            range.setStart(node, word.index);
            range.setEnd(node, word.index + word[0].length);
            return range.getClientRects().length > 1;
        })).flat()"""
    too_wide = """() => [...document.querySelectorAll("html, .card")]
        .filter((each) => each.scrollWidth > each.clientWidth).length"""
    page.set_viewport_size(PHONE | {"width": width})
    sign_in(page, server.key)
    for view in VIEWS:
        go_to(page, view)
        expect(page.locator("h1")).to_have_text(view)
        expect(page.get_by_label("Loading")).to_have_count(0)
        assert (page.evaluate(too_wide), page.evaluate(broken_words)) == (0, []), view


def test_a_failure_is_said_where_the_person_looks_with_a_way_to_try_again(page, server):
    page.set_viewport_size(PHONE)
    answer_with(page, "api/load", {"error": {"message": "No room."}}, status=400)
    sign_in(page, server.key)
    button(page, "Load embedder").click()
    expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
    expect(page.locator("h1")).not_to_be_in_viewport()
    button(page, "Dismiss").click()

    page.route("**/api/**", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway"))
    expect(page.get_by_role("alert")).to_contain_text("may be out of date")
    for view in reversed(VIEWS):
        go_to(page, view)
        expect(page.locator("h1")).to_have_text(view)
        expect(page.get_by_role("alert")).to_contain_text("wait for it to restart")
    page.unroute("**/api/**")
    button(page, "Try again").click()
    expect(row(page, "tiny")).to_contain_text("ready")


def test_chat_answers_once_what_is_piped_in(server):
    def chat(*words, key=server.key):
        return tsvllm("chat", *words, input="Hi\n", env={"VLLM_API_KEY": key})

    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    reply = server.openai.chat.completions.create(model="tiny", messages=messages, temperature=0)
    answered = chat("--port", server.port, "--system", "Be brief.", "--temperature", 0)
    assert answered.stdout == reply.choices[0].message.content.removesuffix("\n") + "\n"
    assert chat("recites", "--url", f"{server.url}/llm/v1/").stdout == f"{RECITAL}\n"
    for failed, words in [
        (chat("tinny", "--port", server.port), "tiny"),
        (chat("--port", server.port, key=None), "VLLM_API_KEY"),
    ]:
        assert (failed.returncode, failed.stdout, words in failed.stderr) == (1, "", True)


def test_chat_in_a_terminal_remembers_and_stops_at_ctrl_c(server):
    def read_until(words):
        shown = b""
        while words not in shown:
            wait_for(lambda: select.select([ours], [], [], 0.1)[0], what=lambda: shown)  # noqa: B023
            shown += os.read(ours, 4096)

    def prompt_tokens_of(text):
        before = len(latest())
        made = server.metric("vllm:generation_tokens_total")
        os.write(ours, text)
        wait_for(lambda: server.metric("vllm:generation_tokens_total") > made + 20)
        chat.send_signal(signal.SIGINT)
        read_until(b"\n> ")
        return wait_for(lambda: latest()[: -before or None])[0]["prompt"]

    def latest():
        rows = server.get("/ui/api/requests?key=boss").json()["rows"]
        return [row for row in rows if row["status"] == 499 and row["prompt"]]

    ours, terminal = pty.openpty()
    command = [BIN / "tsvllm", "chat", "endless", f"--port={server.port}", "--api-key", server.key]
    with subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal) as chat:
        try:
            read_until(b"\n> ")
            first = prompt_tokens_of(b"Hi\n")
            assert prompt_tokens_of(b"Hi\n") > first
            os.write(ours, b"/clear\n")
            read_until(b"\n> ")
            os.write(ours, b"/help\n")
            read_until(b"\n> ")
            assert prompt_tokens_of(b"Hi\n") == first
            os.write(ours, b"\x04")
            assert wait_for(lambda: chat.poll() is not None) and chat.returncode == 0
        finally:
            chat.kill()


def test_each_series_and_label_of_the_dashboard_and_the_alerts_exists(server):
    folder = ROOT / "examples" / "monitoring"
    dashboard = json.loads((folder / "dashboard.json").read_text())
    [alerts] = yaml.safe_load((folder / "alerts.yaml").read_text())["groups"]
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    queries += [dashboard["templating"]["list"][1]["query"], *(r["expr"] for r in alerts["rules"])]
    Endpoint(server.url, "wrong").complete()  # a refusal has no series until there is one
    labels = {sample.name: {"instance", *sample.labels} for sample in server.samples()}
    labels["up"] = {"job"}  # Prometheus adds this series, and the label `instance`
    for query in queries:
        names = re.findall(r"\b(?:tsvllm_\w+|vllm:\w+|up)\b", query)
        used = re.findall(r"(\w+)(?:!=|=~?)\"", query)
        used += re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query)))
        assert names, query
        for name in names:
            assert name in labels and set(used) <= labels[name], query
