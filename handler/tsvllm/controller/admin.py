"""A client for the management port of a server that has our plugin."""

import http.client
import json
from urllib.parse import urlencode

import msgspec

from tsvllm.config import Config
from tsvllm.controller.listen import LOOPBACK
from tsvllm.controller.progress import Progress
from tsvllm.controller.status import ModelStatus, ServerStatus
from tsvllm.errors import TsvllmError
from tsvllm.protocol import State

FIRST_VERSION = "1.0"


class Unreachable(TsvllmError):
    pass


class Admin:
    def __init__(self, port: int, key: str | None) -> None:
        self._port = port
        self._headers = {"authorization": f"Bearer {key}".encode()} if key else {}

    def call(self, method: str, path: str, /, **query: str) -> bytes:
        # A change can take long: an adapter may have to be downloaded.
        timeout_s = 15 if method == "GET" else 660
        connection = http.client.HTTPConnection(LOOPBACK, self._port, timeout=timeout_s)
        try:
            target = f"{path}?{urlencode(query)}" if query else path
            connection.request(method, target, headers=self._headers)
            reply = connection.getresponse()
            body = reply.read()
            if reply.status < 400:
                return body
            refusal = json.loads(body)
            message = refusal.get("error", refusal)["message"]
        except (OSError, OverflowError, ValueError, KeyError, http.client.HTTPException) as error:
            raise Unreachable(f"no tsvllm server answers on port {self._port}: {error}") from None
        finally:
            connection.close()
        raise TsvllmError(f"the server refused: {message}")

    def status(self) -> ServerStatus:
        try:
            return msgspec.json.decode(self.call("GET", "/tsvllm/status"), type=ServerStatus)
        except msgspec.MsgspecError as error:
            raise Unreachable(
                f"what answers on port {self._port} is not this release of tsvllm: {error}"
            ) from None

    def model(self, name: str, version: str) -> ModelStatus:
        for model in self.status().models:
            if (model.name, model.version) == (name, version):
                return model
        raise TsvllmError(f"{name} {version} is no longer registered")

    def register(self, folder: str) -> None:
        self.call("POST", "/models", url=folder, synchronous="false")

    def reserve(self, name: str, version: str, shares: dict[str, float]) -> bool:
        query = {"model": name, "version": version, "shares": json.dumps(shares)}
        return json.loads(self.call("POST", "/tsvllm/reserve", **query))["free"]


def has_started(model: ModelStatus, config: Config, progress: Progress) -> bool:
    """Raises with the worker's cause if it failed, at the line of the user's own file."""
    for worker in model.workers:
        if worker.state is State.FAILED and not worker.started:
            if worker.key:
                raise config.error(worker.cause, *worker.key)
            raise progress.error(f"{model.name} did not load: {worker.cause}")
    return bool(model.workers) and all(worker.started for worker in model.workers)
