"""What a worker serves: one model, whose replies come from an engine or from a remote server."""

import socket
from abc import abstractmethod
from collections.abc import Callable, Sized
from typing import Any

from tsvllm import guards, keys
from tsvllm.config import Config
from tsvllm.engine.app import App
from tsvllm.engine.exchange import Outgoing
from tsvllm.engine.requests.meter import Meter
from tsvllm.errors import RequestError
from tsvllm.protocol import Header, Order, Status
from tsvllm.worker.pipeline import presets, routes
from tsvllm.worker.pipeline.call import Call
from tsvllm.worker.pipeline.metrics import Metrics


class Replica:
    """All that the rest of the worker knows of either kind. The defaults are for no engine."""

    def __init__(self, name: str, version: str, config: Config) -> None:
        self.name = name
        self.version = version
        self.config = config
        self.key_digests = keys.digests_from_environment()  # before they are hidden from vLLM
        self.metrics = Metrics(config.served_names[0])
        self.meter = Meter()
        self.has_plugin = False
        self.app: App | None = None
        # The known routes that the model can serve.
        self.served: list[str] = []

    @abstractmethod
    async def answer(self, call: Call, reply: Outgoing) -> None:
        """Writes the model's reply."""

    @abstractmethod
    async def run(
        self, front_end: socket.socket, admitted: Sized, tell: Callable[[], None]
    ) -> None:
        """Does the replica's own work for as long as the worker lives.

        `admitted` holds the open requests, and `tell` sends the plugin the status.
        """

    @abstractmethod
    async def obey(self, order: Order) -> None: ...

    @abstractmethod
    def status(self) -> Status: ...

    def describe(self) -> dict[str, Any]:
        """What TorchServe's describe call shows besides the status."""
        return {}

    async def load(self) -> None:
        """Returns once it can serve, for a worker that waits for no order."""

    def leave_to_plugin(self) -> None:
        """From now on, it loads and unloads only when it is ordered to."""
        self.has_plugin = True

    def require_health(self) -> None:
        """Raises unless a request could be served now, or would load the model."""

    def is_anyone_waiting(self) -> bool:
        """Whether streams may be stalled, and so need comments to keep them alive."""
        return False

    async def change_adapters(self, call: Call) -> str:
        raise RequestError("A remote model takes no adapters.")

    def read(self, call: Call) -> None:
        """Parses the body and holds it to the limits, before any hook sees it."""
        route, limits = call.route, self.config.limits
        call.read_body(route)
        guards.check_size(call.body, limits)
        if route.body == "json" or (route is routes.OTHER and call.body[:1] == b"{"):
            call.payload = guards.parse_json(call.body, limits)
        app = self.app
        encoding = call.headers.get("content-encoding", "identity")
        is_opaque = route.body == "json" and call.payload is None and encoding != "identity"
        if is_opaque and not (app and app.is_extended):  # a user's middleware may unpack it
            raise RequestError(f"Send the body as it is: the encoding {encoding!r} is not read.")
        if route is routes.BY_BODY:
            route = routes.by_body(call.payload, self.served)
            call.take_route(route, route.name)
        if call.method != route.method and route is not routes.OTHER:
            is_vllms = route.served_by == "vllm" and route is not routes.ONE_MODEL
            if not (is_vllms and app and app.find_route(call.method, call.path)):
                raise routes.wrong_method(route)
        if isinstance(call.payload, dict) and route.served_by == "vllm":
            if name := call.headers.get(Header.FALLBACK):
                call.payload["model"], call.is_edited = name, True
            fields = presets.fields_for(self.config, call.payload.get("model"))
            is_remote = bool(self.config.remote)
            # A remote server may refuse the settings of a reply when it only counts tokens.
            if fields and (route.needs_engine or not is_remote):
                call.owner.preset_fields = presets.fill_in(
                    call.payload, fields, call.path, is_remote
                )
                call.is_edited = True
            guards.check_work(call.payload, call.path, limits)
        elif route.served_by == "triton" and route.body == "json":
            name = call.path.split("/")[3]
            fields = presets.fields_for(self.config, None if name == self.name else name)
            call.owner.preset_fields = presets.left_to_preset({}, fields)
