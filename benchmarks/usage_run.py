"""How long a report takes with a year of usage stored, and what an open page costs the server.

Each of 100 keys has used each of 20 models in every hour, which is the most that can be stored.
"""

import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from common import run, seconds_of

from browser import go_to, launch_browser
from servers import tsvllm
from tsvllm.controller.database import Database
from tsvllm.controller.usage import store
from tsvllm.controller.usage.periods import end_of, start_of

PAIRS = sorted(itertools.product(range(100), range(20)))
CLIENTS, TRIES = 8, 5


def store_a_year(connection):
    for span, hours in [("day", 24), ("hour", 1), ("month", 720)]:
        start = start_of(span, store.oldest_kept(span, time.time()))
        while start < time.time():
            counts = [hours * count for count in (90_000, 60_000, 9_000, 40)]
            rows = ((span, start, f"person-{k:02}", f"model-{m:02}", *counts) for k, m in PAIRS)
            connection.executemany("INSERT INTO usage VALUES (?, ?, ?, ?, '', ?, ?, ?, ?)", rows)
            start = end_of(span, start)


def time_the_command(label, *source):
    for since, by in [("7d", "key,model"), *(("1y", by) for by in ("key", "model", "day"))]:
        words = ["usage", "--since", since, "--by", by]
        tsvllm(*words, *source).check_returncode()
        took_s = statistics.median(seconds_of(tsvllm, *words, *source) for _ in range(TRIES))
        print(f"tsvllm {' '.join(words)}, {label}: {took_s:.2f} s")


def time_the_page(page):
    def show(period):
        go_to(page, "Requests")
        go_to(page, "Usage")
        page.get_by_text("Breakdown").wait_for()
        before, began = page.locator(".tiles").inner_text(), time.monotonic()
        page.get_by_role("button", name=period).click()
        while page.locator(".tiles").inner_text() == before:
            time.sleep(0.02)
        return time.monotonic() - began

    for period in ("24 hours", "30 days", "1 year"):
        print(f"the page, {period}: {statistics.median(show(period) for _ in range(TRIES)):.2f} s")


def cores_in_use(server, seconds, clients):
    def client(_):
        while time.monotonic() < began + seconds:
            server.complete(max_tokens=32, ignore_eos=True).raise_for_status()

    before, began = server.cpu_s(), time.monotonic()
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(client, range(clients)))
    time.sleep(max(0, began + seconds - time.monotonic()))
    return (server.cpu_s() - before) / (time.monotonic() - began)


def cost_of_the_page(server, page, seconds):
    """The page's work does not depend on the load, and stands out from noise only with none."""
    page.goto("about:blank")
    for _ in range(1000):  # as many as the view of requests can have
        server.complete(max_tokens=1)
    busy = cores_in_use(server, seconds, CLIENTS)
    idle = cores_in_use(server, seconds, 0)
    print(f"with no page: {idle:.3f} cores when idle, {busy:.2f} under {CLIENTS} clients")
    for view in ("models", "requests", "batches"):
        page.goto(f"{server.url}/ui/#{view}")
        time.sleep(3)
        extra = cores_in_use(server, seconds, 0) - idle
        print(f"{view}: {extra:.4f} cores more, which is {extra / busy:.1%} of a busy server's")


def main(lab, seconds=20):
    (state := lab.folder / "tsvllm" / "state").mkdir(parents=True)
    with closing(Database(state)) as database:
        database.run_blocking(store_a_year)
    print(f"the database: {database.path.stat().st_size / 1e6:.0f} MB")
    time_the_command("from the folder", "--state-dir", state)
    server, page = lab.serve(), lab.enter_context(launch_browser()).new_page()
    time_the_command("from the server", "--port", server.port)
    page.goto(f"{server.url}/ui/")
    time_the_page(page)
    cost_of_the_page(server, page, seconds)


if __name__ == "__main__":
    run(main)
