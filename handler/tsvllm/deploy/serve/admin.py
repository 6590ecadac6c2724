"""A client for the management port of a server that has our plugin."""

import http.client
import json
from typing import Any
from urllib.parse import urlencode

from tsvllm.config import Config
from tsvllm.deploy.serve.listen import LOOPBACK
from tsvllm.errors import TsvllmError

ModelStatus = dict[str, Any]


class Unreachable(TsvllmError):
    pass


class LoadFailed(TsvllmError):
    pass


class WorkerCrashed(LoadFailed):
    """It ended without saying why, so only the log can tell."""


class Admin:
    def __init__(self, inference_port: int, key: str | None) -> None:
        self._port = inference_port + 1
        self._headers = {"authorization": f"Bearer {key}".encode()} if key else {}

    def call(self, method: str, path: str, **query: str) -> Any:
        connection = http.client.HTTPConnection(LOOPBACK, self._port, timeout=150)
        try:
            target = f"{path}?{urlencode(query)}" if query else path
            connection.request(method, target, headers=self._headers)
            reply = connection.getresponse()
            body = json.loads(reply.read())
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise Unreachable(f"no tsvllm server answers on port {self._port}: {error}") from None
        finally:
            connection.close()
        if reply.status >= 400:
            message = body.get("error", body).get("message")
            raise TsvllmError(f"{method} {path} on the management port: {message}")
        return body

    def status(self) -> dict[str, Any]:
        return self.call("GET", "/tsvllm/status")

    def model(self, name: str, version: str) -> ModelStatus:
        for model in self.status()["models"]:
            if (model["name"], model["version"]) == (name, version):
                return model
        raise TsvllmError(f"{name} {version} is no longer registered")

    def register(self, folder: str) -> None:
        self.call("POST", "/models", url=folder, synchronous="false")


def has_loaded(model: ModelStatus, config: Config) -> bool:
    """Raises with the worker's cause if the load failed, at the line of the user's own file."""
    for worker in model["workers"]:
        if worker["state"] in ("failed", "gave_up", "restarting"):
            if worker["key"]:
                raise config.error(worker["cause"], *worker["key"])
            failure = WorkerCrashed if worker["cause_is_guess"] else LoadFailed
            raise failure(f"{model['name']} did not load: {worker['cause']}")
    return bool(model["workers"]) and all(w["state"] == "ready" for w in model["workers"])


def open_requests(model: ModelStatus) -> int:
    return sum(worker["open"] for worker in model["workers"])
