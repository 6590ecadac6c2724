"""The things that a load can be applied to: an HTTP server, or the engine with no server."""

import asyncio
import ssl
import time
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tsvllm.errors import ConfigError, TsvllmError
from tsvllm.measure.interrupts import run_interruptibly
from tsvllm.measure.load.client import Access, Client
from tsvllm.measure.load.driver import Work, drive
from tsvllm.measure.load.sample import error_message
from tsvllm.measure.load.stats import Figures
from tsvllm.measure.load.workload import Load
from tsvllm.measure.servers.child import Child
from tsvllm.measure.servers.usage import server_on_port

_QUEUE = "vllm:request_queue_time_seconds"
_COUNTERS = (
    *(f"{_QUEUE}_sum", f"{_QUEUE}_count", "vllm:num_preemptions_total"),
    *("vllm:generation_tokens_total", "vllm:spec_decode_num_accepted_tokens_total"),
)


class Target:
    """Something to measure. This base class is a bare engine in a process of `helper.py`."""

    def __init__(self, name: str, access: Access, child: Child | None) -> None:
        self.name = name
        self.access = access
        self.child = child
        self.tree = child.tree if child else None
        self.max_model_len: int | None = None
        self.startup_s: float | None = None
        self.error: str | None = None  # why it did not start

    def is_ready(self) -> bool:
        """Raises TsvllmError if it never will be."""
        assert self.child is not None
        return self.child.is_ready()

    def apply(self, load: Load, work: Work, seed: int = 0) -> Figures:
        """Runs a load, and returns only the figures that the client can see."""
        assert self.child is not None
        return self.child.call(work, load, seed, self.access.timeout_s)

    def counters(self) -> dict[str, float]:
        return dict.fromkeys(_COUNTERS, 0)

    def measure(self, load: Load, work: Work, seed: int) -> Figures:
        """The client's figures, with what the load cost the server."""
        counted = self.counters()
        cpu = self.tree.cpu_seconds() if self.tree else {}
        figures = self.apply(load, work, seed)
        if self.tree and figures["output_tokens"]:
            used_us = {
                part: max(0, seconds - cpu.get(part, 0)) * 1e6
                for part, seconds in self.tree.cpu_seconds().items()
            }
            for unit, count in (("token", "output_tokens"), ("request", "completed")):
                figures[f"cpu_us_per_{unit}"] = {k: v / figures[count] for k, v in used_us.items()}
            front_end_us = sum(used_us.values()) - used_us.get("engine", 0)
            figures["front_end_us_per_request"] = front_end_us / figures["completed"]
            figures["memory_mb"] = self.tree.memory_mb()
        added = (now - counted[name] for name, now in self.counters().items())
        queue_s, queued, preempted, generated, drafted = added
        if generated > drafted:  # each step gives a request one token, besides the accepted drafts
            figures["tokens_per_step"] = generated / (generated - drafted)
        if queued > 0:
            figures |= {"queue_mean_ms": queue_s * 1000 / queued, "preemptions": round(preempted)}
        return figures


class Server(Target):
    """An OpenAI server: one that we started as `child`, or else one that was running."""

    def __init__(self, name: str, url: str, access: Access, child: Child | None = None) -> None:
        super().__init__(name, access, child)
        self.url = url
        self.deadline: float | None = None  # at this `monotonic` time, a load raises TimeoutError
        self._tls = ssl.create_default_context()

    def _call(self, path: str, body: Any = None) -> httpx.Response:
        options: Any = {"headers": self.access.headers, "verify": self._tls, "trust_env": False}
        try:
            method = "POST" if body else "GET"
            reply = httpx.request(method, self.url + path, json=body, timeout=30, **options)
        except httpx.HTTPError as error:
            raise TsvllmError(f"cannot reach {self.url}: {error}") from None
        if reply.status_code != 200:
            advice = " Give a key with --api-key." if reply.status_code == 401 else ""
            problem = f"{reply.url} answered {reply.status_code}: {error_message(reply.content)}"
            raise TsvllmError(problem + advice)
        return reply

    def is_ready(self) -> bool:
        if self.child:
            self.child.check()
            try:
                self._call("/health")
            except TsvllmError:
                return False
        try:
            cards = {str(card["id"]): card for card in self._call("/v1/models").json()["data"]}
            model = self.access.model or [*cards][0]  # noqa: RUF015
        except (LookupError, TypeError, ValueError):
            raise TsvllmError(f"{self.url}/v1/models lists no model") from None
        if model not in cards:
            raise ConfigError(f"{self.name} serves {', '.join(cards)}, not '{model}'")
        self.access = replace(self.access, model=model)
        self.max_model_len = cards[model].get("max_model_len")
        if not self.tree and (url := httpx.URL(self.url)).host in ("127.0.0.1", "localhost", "::1"):
            self.tree = server_on_port(url.port)
        return True

    def count_tokens(self, text: str) -> int | None:
        """None if the server has no `/tokenize`."""
        with suppress(TsvllmError, KeyError, TypeError, ValueError):
            reply = self._call("/tokenize", {"model": self.access.model, "prompt": text})
            return int(reply.json()["count"])
        return None

    def counters(self) -> dict[str, float]:
        """They stay at 0 if the server has no `/metrics`."""
        totals = super().counters()
        with suppress(TsvllmError, ValueError):
            lines = [x for x in self._call("/metrics").text.splitlines() if x.startswith(_COUNTERS)]
            for family in text_string_to_metric_families("\n".join(lines)):
                for series in (each for each in family.samples if each.name in totals):
                    totals[series.name] += series.value
        return totals

    def apply(self, load: Load, work: Work, seed: int = 0) -> Figures:
        async def run() -> Figures:
            left_s = self.deadline and self.deadline - time.monotonic()
            with closing(Client(self.url, self.access)) as client:
                return await asyncio.wait_for(drive(client, work, load, seed), left_s)

        return run_interruptibly(run())


def base_url(text: str) -> str:
    """A server's URL as the user typed it, without the `/v1` that OpenAI's clients want."""
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL as error:
        raise ConfigError(f"'{text}' is not a valid URL: {error}") from None
    if url.userinfo or url.query:
        raise ConfigError("a server's URL takes no user or query; give a key with --api-key")
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        raise ConfigError(f"'{text}' is not a URL such as http://127.0.0.1:8080")
    return str(url.copy_with(fragment=None)).rstrip("/").removesuffix("/v1")
