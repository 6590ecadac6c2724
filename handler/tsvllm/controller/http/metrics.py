"""`/metrics`: every worker's series on one page, with those that only the plugin can count."""

import asyncio
from collections.abc import Iterator

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tsvllm.controller.controller import Controller
from tsvllm.protocol import State

_BY_MODEL = {
    "moved": "Requests sent to another worker.",
    "held": "Requests that waited for a worker.",
    "given_up": "Requests that outwaited hold_s for a worker, or were found to end workers.",
}


async def metrics_page(controller: Controller) -> bytes:
    await controller.refresh()
    workers = [r.report for model in controller.catalog for r in model.replicas if r.report.status]
    answers = await asyncio.gather(
        *(controller.plugin.ask_worker(worker.id, "/metrics") for worker in workers)
    )
    # The `worker` label depends on the configured workers and not on those that run. Otherwise it
    # would come and go as models load on demand, and Prometheus would start each series anew.
    is_alone = sum(model.config.workers for model in controller.catalog) == 1 == len(workers)
    families: dict[bytes, list[bytes]] = {}
    for worker, answer in zip(workers, answers, strict=True):
        if answer.status == 200:
            _merge(answer.body, "" if is_alone else worker.torchserve_id, families)
    _merge(generate_latest(_HeldSeries(controller)), "frontend", families)
    lines = [line for family in families.values() for line in family]
    return b"".join(lines) + generate_latest(_OwnSeries(controller))


def _merge(page: bytes, worker: str, families: dict[bytes, list[bytes]]) -> None:
    """Prometheus wants a family's samples together, under one pair of comments."""
    label = b'{worker="%b"' % worker.encode()
    family: list[bytes] = []
    for line in page.splitlines(keepends=True):
        if line.startswith(b"# HELP "):
            family = families.setdefault(line.split(b" ")[2], [])
        if line.startswith(b"#"):
            family += [line] if len(family) < 2 else []
        elif not worker:
            family.append(line)
        elif b"{" in line:
            family.append(line.replace(b"{", label + b",", 1))
        else:
            family.append(line.replace(b" ", label + b"} ", 1))


class _HeldSeries(Collector):
    """Adds the requests that the plugin holds to two series that the workers also report."""

    def __init__(self, controller: Controller) -> None:
        self._catalog = controller.catalog

    def collect(self) -> Iterator[Metric]:
        held = CounterMetricFamily("tsvllm_held", "Requests that waited.", labels=["model_name"])
        waiting = GaugeMetricFamily("tsvllm_in_flight", "Open requests.", labels=["model_name"])
        for model in (each for each in self._catalog if each.is_serving):
            count = self._catalog.report.counters.get("held", {}).get(model.name, 0)
            held.add_metric([model.served_name], count)
            if model.waiting.total:
                waiting.add_metric([model.served_name], model.waiting.total)
        yield from (held, waiting)


class _OwnSeries(Collector):
    def __init__(self, controller: Controller) -> None:
        self._controller = controller

    def collect(self) -> Iterator[Metric]:
        catalog = self._controller.catalog
        counters, models = catalog.report.counters, [m for m in catalog if m.is_serving]
        deaths = sum(counters.get("worker_deaths", {}).values())
        yield CounterMetricFamily("tsvllm_worker_deaths", "Worker processes that died.", deaths)

        ready = _by_model("tsvllm_ready_replicas", "Replicas that can serve a request.")
        waiting = _by_model("tsvllm_frontend_waiting", "Requests that wait for a worker.")
        for model in models:
            ready.add_metric([model.name], sum(r.state is State.READY for r in model.replicas))
            waiting.add_metric([model.name], model.waiting.interactive)
        yield from (ready, waiting)
        for name, meaning in _BY_MODEL.items():
            family = CounterMetricFamily(f"tsvllm_frontend_{name}", meaning, labels=["model"])
            for model in models:
                family.add_metric([model.name], counters.get(name, {}).get(model.name, 0))
            yield family

        meaning = "Requests that the front end refused or cut off."
        refusals = CounterMetricFamily("tsvllm_frontend_refusals", meaning, labels=["reason"])
        for reason, count in counters.get("refusals", {}).items():
            refusals.add_metric([reason], count)
        meaning, labels = "Tokens by API key and model.", ["key", "model_name", "kind"]
        tokens = CounterMetricFamily("tsvllm_key_tokens", meaning, labels=labels)
        for names, counts in self._controller.ledger.since_start.items():
            for kind, count in zip(("prompt", "cached", "output"), counts, strict=True):
                tokens.add_metric([*names, kind], count)
        yield from (refusals, tokens)


def _by_model(name: str, meaning: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(name, meaning, labels=["model"])
