"""A server's address, and the few plain calls that a measurement needs around its load."""

import http.client
import json
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlsplit

from prometheus_client.parser import text_string_to_metric_families

from tsvllm.errors import ConfigError, TsvllmError
from tsvllm.measure.load.sample import error_message

_QUEUE = "vllm:request_queue_time_seconds"
_PREEMPTIONS = "vllm:num_preemptions_total"


@dataclass(frozen=True)
class Access:
    """How to call any server."""

    key: str | None = None
    model: str | None = None
    timeout_s: float = 600
    seed: int = 0


class Api:
    def __init__(self, url: str, key: str | None = None) -> None:
        try:
            parts = urlsplit(url)
            self.tls = parts.scheme == "https"
            self.port = parts.port or (443 if self.tls else 80)
        except ValueError as error:
            raise ConfigError(f"'{url}' is not a valid URL: {error}") from None
        if parts.username or parts.query:
            raise ConfigError("a server's URL takes no user or query; give a key with --api-key")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ConfigError(f"'{url}' is not a URL such as http://127.0.0.1:8080")
        if key and not (key.isascii() and key.isprintable()):
            raise ConfigError("the API key must be printable ASCII")
        self.host = parts.hostname
        self.prefix = quote(parts.path.rstrip("/").removesuffix("/v1"), safe="/%")
        self.url = f"{parts.scheme}://{parts.netloc}{self.prefix}"
        self.headers = {"Host": parts.netloc, "Content-Type": "application/json"}
        if key:
            self.headers["Authorization"] = f"Bearer {key}"

    def call(self, path: str, body: Any = None, timeout_s: float = 30) -> bytes:
        kind = http.client.HTTPSConnection if self.tls else http.client.HTTPConnection
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
        try:
            with closing(kind(self.host, self.port, timeout=timeout_s)) as connection:
                connection.request(method, self.prefix + path, data, self.headers)
                reply = connection.getresponse()
                content = reply.read()
        except (OSError, http.client.HTTPException) as error:
            raise TsvllmError(f"cannot reach {self.url}: {error}") from None
        if reply.status != 200:
            advice = " Give a key with --api-key." if reply.status == 401 else ""
            problem = f"{self.url}{path} answered {reply.status}: {error_message(content)}"
            raise TsvllmError(problem + advice)
        return content

    def healthy(self) -> bool:
        with suppress(TsvllmError):
            self.call("/health", timeout_s=5)
            return True
        return False

    def models(self) -> dict[str, int | None]:
        """Each served name, with its longest sequence if the server tells."""
        with suppress(AttributeError, KeyError, TypeError, ValueError):
            cards = json.loads(self.call("/v1/models"))["data"]
            if models := {str(card["id"]): card.get("max_model_len") for card in cards}:
                return models
        raise TsvllmError(f"{self.url}/v1/models lists no model")

    def count_tokens(self, model: str, text: str) -> int | None:
        """None if the server has no `/tokenize`."""
        try:
            return int(
                json.loads(self.call("/tokenize", {"model": model, "prompt": text}))["count"]
            )
        except (TsvllmError, KeyError, TypeError, ValueError):
            return None

    def counters(self) -> dict[str, float]:
        """vLLM's totals of queue time and preemptions; empty if the server has no `/metrics`."""
        names = {f"{_QUEUE}_sum": "queue_s", f"{_QUEUE}_count": "queued"}
        names[_PREEMPTIONS] = "preemptions"
        totals: dict[str, float] = {}
        with suppress(TsvllmError, ValueError):
            lines = self.call("/metrics").decode().splitlines()
            wanted = "\n".join(line for line in lines if line.startswith(tuple(names)))
            for family in text_string_to_metric_families(wanted):
                for series in family.samples:
                    if name := names.get(series.name):
                        totals[name] = totals.get(name, 0) + series.value
        return totals
