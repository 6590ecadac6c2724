"""The system's Chromium, driven by Playwright. With TSVLLM_TEST_BROWSER=firefox, its Firefox."""

import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

# Without these, Chromium calls its maker's hosts.
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


@contextmanager
def launch_browser():
    is_firefox = os.environ.get("TSVLLM_TEST_BROWSER") == "firefox"
    names = ["firefox-esr", "firefox"] if is_firefox else ["chromium", "chromium-browser"]
    program = shutil.which(names[0]) or shutil.which(names[1])
    assert program, f"the page's tests need {names[0]} on PATH"
    expect.set_options(timeout=25_000)
    with sync_playwright() as playwright:
        if is_firefox:  # this channel speaks WebDriver BiDi, and so needs no patched build
            yield playwright.firefox.launch(executable_path=program, channel="moz-firefox")
        else:
            yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


def sign_in(page, key, remember=False):
    page.get_by_label("Remember").set_checked(remember)
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def go_to(page, view):
    page.get_by_role("link", name=view, exact=True).click()


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def answer_with(page, path, reply, status=200):
    """Stands in for the server at `path`. It reads `reply` at each request, so that may change."""
    page.route(f"**/{path}*", lambda route: route.fulfill(status=status, json=reply))


@contextmanager
def holding(page, path):
    """The requests for `path` get no answer until the block ends."""
    held, is_holding = [], True
    page.route(f"**/{path}*", lambda route: held.append(route) if is_holding else route.fallback())
    yield held
    is_holding = False
    for route in held:
        route.fallback()


def accept_dialogs(page):
    """Returns a list that gains the question of each dialog."""
    questions = []
    page.on("dialog", lambda dialog: questions.append(dialog.message) or dialog.accept())
    return questions
