"""What people see of a team's server: the page in a real browser, `tsvllm chat`, and Grafana."""

import csv
import json
import os
import pty
import random
import re
import select
import signal
import subprocess
from pathlib import Path

import pytest
import yaml
from playwright.sync_api import expect

from browser import chromium, go_to, sign_in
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

MARKUP = "<img src=x onerror=alert(1)>"
FORMULA = f"=1+1{MARKUP}"  # the name of a model
RECITAL = f"<think>Hm.</think>**Bold** {MARKUP} [here](javascript:alert(1))\n- `code`"
PRESETS = {
    "recites": {"structured_outputs": {"choice": [RECITAL]}},
    "endless": {"max_tokens": 30000, "ignore_eos": True},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory, long_model):
    folder = tmp_path_factory.mktemp("page")
    file = folder / "keys.yaml"
    boss = add_key(file, "boss", "--role", "admin")
    bob = add_key(file, "bob", "--models", "tiny", "--tokens-per-day", 1_000_000)
    talker = {"presets": PRESETS, "defaults": {"max_tokens": 8}}
    configs = [
        write_config(folder / "tiny.yaml", long_model, handler=talker),
        write_config(folder / "spare.yaml", long_model, FORMULA, handler={"on_demand": True}),
    ]
    with Server(folder, *configs, "--keys", file, "--root-path", "/llm", key=boss) as server:
        server.file, server.bob = file, Endpoint(server.wait_ready().url, bob)
        for client in (server, server.bob):
            client.complete(model="tiny", ignore_eos=True).raise_for_status()
        yield server


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, server):
    """It fails the test if a script throws, or anything is fetched from outside the prefix."""
    problems = []
    with browser.new_context(accept_downloads=True) as context:
        page = context.new_page()
        page.on("pageerror", problems.append)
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


def test_the_page_asks_for_a_key_and_asks_again_when_it_is_revoked(page, server):
    expect(page).to_have_url(f"{server.url}/llm/ui/")
    sign_in(page, "wrong ключ")
    expect(page.get_by_role("alert")).to_contain_text("key")
    guest = Endpoint(server.url, add_key(server.file, "guest"))
    wait_for(lambda: guest.get("/v1/models").is_success)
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
    keys(server.file, "revoke", "guest")
    expect(page.get_by_label("API key")).to_be_visible()


def test_an_admin_loads_a_model_by_keyboard_sees_its_usage_and_unloads_it(page, server):
    sign_in(page, server.key)
    page.get_by_role("button", name=f"Load {FORMULA}").press("Enter")
    expect(row(page, FORMULA)).to_contain_text(re.compile(r"ready.*\d GiB"))
    expect(page.get_by_role("button", name=f"Unload {FORMULA}")).to_be_focused()

    server.complete(model=FORMULA, max_tokens=77, ignore_eos=True).raise_for_status()
    expect(page.get_by_role("img", name=re.compile(r"Output: at most \d\d"))).to_be_visible()
    go_to(page, "Requests")
    page.get_by_label("Filter").fill("boss =1+1")
    expect(page.locator("tbody tr")).to_have_text([re.compile(r"boss.*200.*77.*output \d")])
    go_to(page, "Usage")
    page.get_by_role("button", name="Model", exact=True).click()
    expect(row(page, FORMULA).get_by_role("cell")).to_contain_text([FORMULA, "1", "1", "0", "77"])
    with page.expect_download() as saved:
        page.get_by_role("button", name="Download CSV").click()
    rows = csv.reader(Path(saved.value.path()).read_text().splitlines())
    assert [f"'{FORMULA}", "1", "1", "0", "77"] in rows

    go_to(page, "Models")
    page.get_by_role("button", name=f"Unload {FORMULA}").press("Enter")
    expect(row(page, FORMULA)).to_contain_text(re.compile("unloaded|asleep"))


def test_a_user_is_shown_and_sent_only_their_own(page, server):
    sign_in(page, server.bob.key)
    expect(page.locator("tbody tr")).to_have_text([re.compile("^tiny")])
    expect(page.get_by_role("button", name="load")).to_have_count(0)
    go_to(page, "Usage")
    expect(page.get_by_text("of 1,000,000 tokens")).to_be_visible()

    api = Endpoint(f"{server.url}/ui/api", server.bob.key)
    requests = wait_for(lambda: api.get("/requests").json()["requests"])
    for listed in (requests, api.get("/usage?since=1d&by=key").json()["rows"]):
        assert {each["key"] for each in listed} == {"bob"}
    assert "hosts" not in api.get("/models").text
    assert api.post("/unload", {"model": "tiny"}).status_code == 403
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
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".timings").last).to_contain_text("stopped")
    wait_for_metric(server, "tsvllm_in_flight", 0)

    page.get_by_label("Temperature").fill("-1")
    say(page, "tiny", "Hello")
    expect(page.get_by_role("alert")).to_contain_text("temperature")


def test_any_text_is_drawn_as_markdown_with_no_loss_and_no_foreign_element(page):
    rng = random.Random(0)
    marks = ["*", "**", "_", "`", "```\n", "\n", "\n\n", "- ", "1. ", "  ", "> ", "# ", "|", "|-|"]
    marks += ["[", "](", "](javascript:", ")", "![", "http://h", "<b>", "\\", "~~", "\r", "\u2028"]
    texts = ["".join(rng.choices([*marks, *["é "] * 9], k=40)) for _ in range(2000)]
    texts += [mark * 5000 + "é" for mark in ("> ", "- ", "**a ", "_a ", "[")]
    drawn = page.evaluate(
        """async (texts) => {
            const { markdown } = await import("./parts/markdown.js");
            return texts.map((text) => markdown(text).map((node) => node.outerHTML).join(""));
        }""",
        texts,
    )
    for text, html in zip(texts, drawn, strict=True):
        if "```" not in text:  # the words after an opening fence name a language
            assert html.count("é") == text.count("é"), text
        allowed = r'p|h\d|hr|ul|ol|li|pre|code|blockquote|t\w+|strong|em|del|a href="http:'
        assert not re.search(rf"<(?!/|(?:{allowed})\W)", html), text


def test_a_batch_shows_its_progress_and_is_cancelled_and_downloaded(page, server):
    bodies = [{"prompt": "Once", "max_tokens": 1}, endless()]
    line = {"method": "POST", "url": "/v1/completions"}
    lines = [
        line | {"custom_id": str(n), "body": b | {"model": "tiny"}} for n, b in enumerate(bodies)
    ]
    client = server.bob.openai
    file = client.files.create(file="\n".join(map(json.dumps, lines)).encode(), purpose="batch")
    batch = client.batches.create(
        input_file_id=file.id, endpoint=line["url"], completion_window="24h"
    )

    sign_in(page, server.bob.key)
    go_to(page, "Batches")
    expect(row(page, batch.id)).to_contain_text(re.compile("in progress.*1 of 2 done"))
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Cancel").click()
    expect(row(page, batch.id)).to_contain_text("cancelled")
    with page.expect_download() as saved:
        page.get_by_role("button", name="Results").click()
    assert json.loads(Path(saved.value.path()).read_text())["custom_id"] == "0"

    page.get_by_role("button", name="Sign out").click()
    sign_in(page, server.key)
    expect(row(page, batch.id)).to_contain_text("bob")


def test_each_view_fits_a_phone_and_a_lost_connection_is_said(page, server):
    page.set_viewport_size({"width": 360, "height": 740})
    sign_in(page, server.key)
    for view in ("Models", "Usage", "Chat", "Batches", "Requests"):
        go_to(page, view)
        expect(page.locator("h1")).to_have_text(view)
        expect(page.get_by_label("Loading")).to_have_count(0)
        assert page.evaluate("() => document.documentElement.scrollWidth") == 360, view
    page.context.set_offline(True)
    expect(page.get_by_role("alert")).to_contain_text("may be out of date")
    page.context.set_offline(False)
    expect(page.get_by_role("alert")).to_have_count(0)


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
        requests = server.get("/ui/api/requests").json()["requests"]
        return [each for each in requests if (each["key"], each["status"]) == ("boss", 499)]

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
