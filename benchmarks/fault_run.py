"""Faults at random times under load. No reply may be lost, or differ from an undisturbed one.

--faults lists some of these:
  engine, frozen-engine, worker     A process is killed or frozen.
  machine, frozen-machine, cut-off  The replicas run on Ray, on three machines that are network
                                    namespaces. A new machine joins after each loss.
  server                            All of it is killed and started again. It needs --batch-lines.

The load is streams whose prompts overlap, as real ones do, or else one batch of --batch-lines.
A GPU's replies depend on what else is in the step, so with --config they need only be whole.
"""

import json
import random
import statistics
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx
from common import run, seconds_of, submit_batch

from cluster import ADDRESS, Cluster
from servers import START_TIMEOUT_S, assert_all_end, endless, events, wait_for

STALL_S = 5
SHARED = "The same long start, as of a system prompt. " * 30
OF_MACHINES = {"machine": "kill", "frozen-machine": "freeze", "cut-off": "cut_off"}


class Service:
    """The server, and the faults that it can meet."""

    def __init__(self, lab, config, uses_ray, rng):
        self._lab, self._config, self._rng = lab, config, rng
        self._cluster = uses_ray and lab.enter_context(Cluster())
        for machine in [self._cluster.add() for _ in range(3 * uses_ray)]:
            machine.wait_until_joined()
        self._options = {"flags": ["--ray", ADDRESS], "env": self._cluster.env} if uses_ray else {}
        self.server = lab.serve(config, **self._options)
        self.wait_until_whole()

    def _ready(self):
        replicas = self.server.status()["models"][0]["workers"]
        standby = "ready" if self._config.standby else ""
        return [x for x in replicas if (x["state"], x["standby"]) == ("ready", standby)]

    def wait_until_whole(self):
        wait_for(lambda: len(self._ready()) == self._config.workers, START_TIMEOUT_S)

    def strike(self, fault):
        """Returns when the fault has been noticed."""
        server = self.server
        if fault == "server":
            family = server.family()
            server.process.kill()
            assert_all_end(family)
            self.server = self._lab.serve(self._config, **self._options)
            return
        if fault in OF_MACHINES:
            machine = self._cluster.machines[self._rng.choice(self._ready())["host"]]
            getattr(machine, OF_MACHINES[fault])()
        elif fault == "worker":
            self._rng.choice(server.workers).kill()
        else:  # the busiest is one that serves, and not a standby
            engine = max(server.engines, key=lambda engine: engine.cpu_percent(0.2))
            {"engine": engine.kill, "frozen-engine": engine.suspend}[fault]()
        wait_for(lambda: len(self._ready()) < self._config.workers)
        if fault in OF_MACHINES:
            self._replace(machine)

    def _replace(self, machine):
        """The lost machine first comes back, since whatever it still says must be ignored."""
        engines = machine.engines
        if engines:
            machine.thaw()
            machine.reconnect()
        assert_all_end(engines)
        machine.kill()
        self._cluster.add().wait_until_joined()


def ask(server, client, tokens, gaps):
    """The reply's text, or else what went wrong. One client in four does not stream."""
    body = endless(max_tokens=tokens, prompt=f"{SHARED}Story {client % 3}", stream=client % 4 < 3)
    try:
        with server.http.stream("POST", "/v1/completions", json=body) as reply:
            chunks, last = [], None
            reply.raise_for_status()
            for event in events(reply) if body["stream"] else (json.loads(reply.read()), "[DONE]"):
                now = time.monotonic()
                gaps.append(now - (last or now))
                chunks.append(event)
                last = now
    except httpx.HTTPError as error:
        return f"FAILED: {error!r}"
    if chunks[-1:] == ["[DONE]"]:
        return "".join(chunk["choices"][0]["text"] for chunk in chunks[:-1])
    return "FAILED: cut, with an error event" if "error" in str(chunks[-1:]) else "FAILED: cut"


def under_streams(service, strike_all, clients, tokens, gaps):
    expected = [ask(service.server, client, tokens, []) for client in range(clients)]
    outcomes, finished = [], threading.Event()

    def keep_asking(client):
        while not finished.is_set():
            text = ask(service.server, client, tokens, gaps)
            differs = "differs" if text != expected[client] else "same"
            outcomes.append(text if text.startswith("FAILED") else differs)

    with ThreadPoolExecutor(clients) as pool:
        asking = pool.map(keep_asking, range(clients))
        try:
            strike_all()
        finally:
            finished.set()
        list(asking)
    return Counter(outcomes)


def under_a_batch(service, strike_all, name, lines):
    """Each reply echoes its prompt, which shows that it belongs to its line."""
    prompts = [f"Story {number % 7} of line {number}." for number in range(lines)]
    body = {"model": name, "max_tokens": 2, "echo": True}
    id = submit_batch(service.server, [body | {"prompt": x} for x in prompts], "/v1/completions")
    strike_all()
    batches = service.server.openai.batches
    assert not batches.retrieve(id).completed_at, "the batch ended before the faults did"
    wait_for(lambda: batches.retrieve(id).output_file_id, 10 * START_TIMEOUT_S)
    output = service.server.openai.files.content(batches.retrieve(id).output_file_id).text
    texts = defaultdict(list)
    for line in map(json.loads, output.splitlines()):
        texts[int(line["custom_id"])].append(line["response"]["body"]["choices"][0]["text"])
    found = ([text[: len(x)] for text in texts[n]] == [x] for n, x in enumerate(prompts))
    return Counter("same" if is_right else "FAILED: lost, twice or wrong" for is_right in found)


def main(
    lab,
    faults="engine,engine,engine,frozen-engine",
    count=20,
    replicas=1,
    standby=False,
    clients=8,
    tokens=300,
    batch_lines=0,
    seed=0,
):
    kinds, rng, gaps, pauses = faults.split(","), random.Random(seed), [], defaultdict(list)
    workers = lab.config.torchserve | {"minWorkers": replicas, "maxWorkers": replicas}
    config = replace(lab.config, torchserve=workers, standby=standby)
    if lab.is_tiny:
        config = replace(config, limits=replace(config.limits, engine_stall_s=STALL_S))
    service = Service(lab, config, any(kind in OF_MACHINES for kind in kinds), rng)

    def strike_all():
        for fault in rng.sample((kinds * count)[:count], count):
            time.sleep(rng.uniform(1, 3))
            gaps[:] = [0]
            back_s = seconds_of(service.strike, fault) + seconds_of(service.wait_until_whole)
            time.sleep(1)  # by now, each stream that paused has gone on
            pauses[fault].append(max(gaps))
            said = f"streams paused for {max(gaps):.2f} s, all was back after {back_s:.1f} s"
            print(f"{fault}: {said}; {service.server.memory_mb()} MB", flush=True)

    if batch_lines:
        outcomes = under_a_batch(service, strike_all, config.served_names[0], batch_lines)
    else:
        outcomes = under_streams(service, strike_all, clients, tokens, gaps)
    for fault, values in pauses.items():
        print(f"{fault}: a pause of {statistics.median(values):.2f} s, at worst {max(values):.2f}")
    print(dict(outcomes))
    allowed = {"same"} if lab.is_tiny else {"same", "differs"}
    # A worker holds the state of its streams, so those that had begun end with it.
    allowed |= {"FAILED: cut, with an error event"} if "worker" in kinds else set()
    assert outcomes.keys() <= allowed


if __name__ == "__main__":
    run(main)
