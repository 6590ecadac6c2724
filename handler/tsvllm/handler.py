"""The class that TorchServe loads, and that users subclass."""

import inspect
import logging
import socket
from collections.abc import Mapping
from typing import Any

import uvloop

from tsvllm import keys
from tsvllm.errors import ConfigError, TsvllmError
from tsvllm.worker.pipeline.dispatch import Model
from tsvllm.worker.pipeline.hooks import Request
from tsvllm.worker.pipeline.metrics import Metrics
from tsvllm.worker.process.setup import Leash, log
from tsvllm.worker.server import Server
from tsvllm.worker.supervisor import Supervisor
from tsvllm.worker.torchserve import devices, host


class OpenAIHandler(host.BaseHandler):
    """Serves the model of its YAML through vLLM's own API. `custom` is `handler.custom` there."""

    def __init__(self) -> None:
        super().__init__()
        self.custom: dict[str, Any] = {}
        self._initialize = self.initialize
        # Around a subclass's `initialize` too: TorchServe would say only "Unknown exception".
        self.initialize = self._initialize_or_explain  # type: ignore[method-assign]

    async def preprocess(self, request: Request) -> Mapping[str, Any] | None:
        """Sees each request's parsed body. Change it in place, or return a new one."""
        return None

    async def postprocess(
        self, reply: dict[str, Any], request: Request
    ) -> Mapping[str, Any] | None:
        """Sees each whole reply, or each event of a stream. Change it, or return a new one."""
        return None

    def initialize(self, context: Any) -> None:
        self.context, self.manifest = context, context.manifest
        leash = Leash()
        logging.getLogger("httpx").setLevel(logging.WARNING)
        config = host.read_config(context)
        self.custom = config.custom
        devices.assign(config, context.system_properties["gpu_id"])
        version = context.manifest["model"].get("modelVersion", "1.0")
        hooks = self._hook("preprocess"), self._hook("postprocess")
        model = Model(context.model_name, version, config, Metrics(config.served_names[0]), *hooks)
        key_digests = keys.digests_from_environment()
        log.info("importing vLLM")
        supervisor = Supervisor(config, leash.take_cause)
        self._loop = uvloop.new_event_loop()
        with devices.turn_to_start(config):
            log.info("starting the engine")
            self._loop.run_until_complete(supervisor.build())
        self._server = Server(model, supervisor, key_digests, host.HandlerTimer(context))
        host.put_in_load_reply(self._server.status())
        host.replace_main_loop(self._run)
        self.initialized = True
        log.info("%s is ready", context.model_name)

    async def handle(self, data: Any, context: Any) -> None:
        """Serves one request. Its reply goes out as it is made, so nothing is returned."""
        await self._server.serve(data)

    def _hook(self, name: str) -> Any:
        if getattr(type(self), name) is getattr(OpenAIHandler, name):
            return None
        if not inspect.iscoroutinefunction(getattr(self, name)):
            raise ConfigError(f"{type(self).__name__}.{name} must be declared with `async def`")
        return getattr(self, name)

    def _initialize_or_explain(self, context: Any) -> None:
        try:
            self._initialize(context)
            if not self.initialized:
                raise ConfigError("initialize must call super().initialize(context)")
        except Exception as error:
            cause = str(error) if isinstance(error, TsvllmError) else repr(error)
            trace = not isinstance(error, ConfigError)
            log.error("%s did not load: %s", context.model_name, cause, exc_info=trace)
            key = error.key if isinstance(error, ConfigError) else ()
            problem = error.problem if isinstance(error, ConfigError) and key else cause
            host.put_in_load_reply({"state": "failed", "cause": problem[:2000], "key": key})
            raise RuntimeError(cause) from None

    def _run(self, connection: socket.socket) -> None:
        try:
            serving = self._server.run(connection, lambda call: self.handle(call, self.context))
            self._loop.run_until_complete(serving)
        except Exception:
            log.exception("the worker failed")
