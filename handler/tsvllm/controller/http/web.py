"""What the controller's HTTP routes know of a request that the plugin has passed on."""

import json
from collections.abc import Iterable
from dataclasses import dataclass

from starlette.requests import Request

CALLER_HEADER = "x-tsvllm-caller"


@dataclass(frozen=True)
class Caller:
    """Who sent a request. The plugin has checked the key, and the role that the route needs."""

    name: str = ""  # empty on a server with no keys, where everyone is an admin
    role: str = "admin"
    models: tuple[str, ...] = ()  # empty for all

    @property
    def is_admin(self) -> bool:
        return self.role == "admin"

    def may_use(self, model_names: Iterable[str]) -> bool:
        return not self.models or any(name in self.models for name in model_names)


def caller_of(request: Request) -> Caller:
    said = json.loads(request.headers[CALLER_HEADER].encode("latin-1"))
    return Caller(said.get("name", ""), said["role"], tuple(said["models"]))
