"""The commands' client for the management port of a running server."""

import http.client
import json
from urllib.parse import urlencode

import msgspec

from tsvllm.controller.ports import LOOPBACK
from tsvllm.controller.status import ServerStatus
from tsvllm.errors import TsvllmError


class Unreachable(TsvllmError):
    pass


class Admin:
    def __init__(self, port: int, key: str | None, served_port: int | None = None) -> None:
        """An error names `served_port`, since that is the one that the user knows."""
        self._port = port
        self._served_port = served_port or port - 1
        self._headers = {"authorization": f"Bearer {key}".encode()} if key else {}

    def call(self, method: str, path: str, /, **query: str) -> bytes:
        connection = http.client.HTTPConnection(LOOPBACK, self._port, timeout=60)
        try:
            target = f"{path}?{urlencode(query)}" if query else path
            connection.request(method, target, headers=self._headers)
            reply = connection.getresponse()
            body = reply.read()
            if reply.status < 400:
                return body
            if reply.status == 404 and path == "/tsvllm/status":
                raise ValueError("give the port that its clients call")
            refusal = json.loads(body)
            message = refusal.get("error", refusal)["message"]
        except (OSError, OverflowError, ValueError, KeyError, http.client.HTTPException) as error:
            problem = f"no tsvllm server answers for port {self._served_port}"
            raise Unreachable(f"{problem}: {error}") from None
        finally:
            connection.close()
        if reply.status == 401 and "expired" not in message:
            message = "the key is missing or wrong. Give an admin's in --api-key or VLLM_API_KEY."
        raise TsvllmError(f"the server refused: {message}")

    def status(self) -> ServerStatus:
        try:
            return msgspec.json.decode(self.call("GET", "/tsvllm/status"), type=ServerStatus)
        except msgspec.MsgspecError as error:
            problem = f"the server on port {self._served_port} is not this release of tsvllm"
            raise Unreachable(f"{problem}: {error}") from None
