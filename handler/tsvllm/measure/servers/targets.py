"""The things that a load can be applied to: an HTTP server, or the engine with no server."""

import asyncio
import time
from abc import ABC, abstractmethod
from contextlib import suppress

from tsvllm.errors import ConfigError
from tsvllm.measure.interrupts import run_interruptibly
from tsvllm.measure.load.api import Access, Api
from tsvllm.measure.load.client import Client
from tsvllm.measure.load.driver import Work, drive
from tsvllm.measure.load.stats import Figures
from tsvllm.measure.load.workload import Load
from tsvllm.measure.servers import pipe
from tsvllm.measure.servers.child import Child
from tsvllm.measure.servers.usage import listener, whole_server


class Target(ABC):
    def __init__(self, name: str, access: Access, child: Child | None) -> None:
        self.name = name
        self.access = access
        self.child = child
        self.tree = child.tree if child else None
        self.startup_s: float | None = None

    @abstractmethod
    def ready(self) -> bool:
        """Raises TsvllmError if it never will be."""

    @abstractmethod
    def apply(self, load: Load, work: Work) -> Figures:
        """Only the client's figures."""

    def counters(self) -> dict[str, float]:
        return {}

    def measure(self, load: Load, work: Work) -> Figures:
        """The client's figures, with what the load cost the server."""
        counted = self.counters()
        cpu = self.tree.cpu_seconds() if self.tree else {}
        figures = self.apply(load, work)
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
        added = {name: total - counted.get(name, 0) for name, total in self.counters().items()}
        if added.get("queued", 0) > 0:
            figures["queue_mean_ms"] = added.get("queue_s", 0) * 1000 / added["queued"]
            figures["preemptions"] = round(added.get("preemptions", 0))
        return figures


class Server(Target):
    """An OpenAI server: one that we started, or else one that is running."""

    def __init__(self, name: str, url: str, access: Access, child: Child | None = None) -> None:
        super().__init__(name, access, child)
        self.api = Api(url, access.key)
        self.model = ""
        self.max_model_len: int | None = None
        self.deadline: float | None = None  # a `monotonic` time; raises asyncio.TimeoutError

    def ready(self) -> bool:
        if self.child:
            self.child.check()
            if not self.api.healthy():
                return False
        models = self.api.models()
        self.model = self.access.model or next(iter(models))
        if self.model not in models:
            raise ConfigError(f"{self.name} serves {', '.join(models)}, not '{self.model}'")
        self.max_model_len = models[self.model]
        local = self.api.host in ("127.0.0.1", "localhost", "::1")
        if not self.tree and local and (process := listener(self.api.port)):
            self.tree = whole_server(process)
        return True

    def count_tokens(self, text: str) -> int | None:
        return self.api.count_tokens(self.model, text)

    def counters(self) -> dict[str, float]:
        return self.api.counters()

    def apply(self, load: Load, work: Work) -> Figures:
        async def run() -> Figures:
            client = Client(self.api, self.access.timeout_s, self.model)
            try:
                driving = drive(client, work, load, self.access.seed)
                left_s = self.deadline and self.deadline - time.monotonic()
                return await asyncio.wait_for(driving, left_s)
            finally:
                client.close()

        return run_interruptibly(run())


class EngineAlone(Target):
    """The other end is `engine_alone.py`, which applies each load itself."""

    child: Child

    def ready(self) -> bool:
        self.child.check()
        return pipe.has_message(self.child) and pipe.receive(self.child, self.name) == "ready"

    def apply(self, load: Load, work: Work) -> Figures:
        with suppress(BrokenPipeError):  # `receive` says why
            pipe.send(self.child.process.stdin, (work, load, self.access))
        return pipe.receive(self.child, f"{load.label}: {self.name}")
