"""The class that TorchServe loads, and that users subclass."""

from collections.abc import AsyncIterator, Mapping
from typing import Any

from tsvllm.errors import ConfigError
from tsvllm.worker import signatures, startup
from tsvllm.worker.pipeline import hooks
from tsvllm.worker.pipeline.hooks import Request
from tsvllm.worker.torchserve import host

Reply = dict[str, Any]


class OpenAIHandler(host.BaseHandler):
    """Serves the model of its YAML through vLLM's own API. `custom` is `handler.custom` there."""

    def __init__(self) -> None:
        super().__init__()
        self.custom: dict[str, Any] = {}
        self._own_hooks = signatures.overridden(type(self), OpenAIHandler)
        self._initialize = self.initialize
        # This also wraps a subclass's `initialize`, since for its errors TorchServe would say only
        # "Unknown exception".
        self.initialize = self._initialize_or_explain  # type: ignore[method-assign]

    def initialize(self, context: Any) -> None:
        """Reads the YAML, starts the engine, and takes over the worker's socket."""
        self.context, self.manifest = context, context.manifest
        config = host.read_config(context)
        self.custom = config.custom
        handle = hooks.Runner(self.handle, context, self._own_hooks)
        self._replica = startup.start(config, context, handle)
        self.initialized = True

    async def handle(self, request: Request, context: Any) -> Any:
        """One request that the worker has admitted. What this returns goes to the client."""
        if "preprocess" in self._own_hooks and hooks.has_body():
            hooks.replace_body(request, await self.preprocess(request))

        if not self._own_hooks - {"preprocess"}:
            # No hook reads the reply, so its bytes go straight to the client as they are made.
            return await self._replica.answer(request.call, request.call.reply)
        if hooks.has_body():
            reply = await hooks.result_of(self.inference(request))
        else:
            reply = await hooks.ask(self._replica, request)

        if "postprocess" in self._own_hooks:
            reply = await hooks.edit(reply, self.postprocess, request)
        return hooks.remember(reply)

    async def preprocess(self, request: Request) -> Mapping[str, Any] | None:
        """Sees each request's parsed body. Change it in place, or return a new one."""
        return None

    async def inference(self, request: Mapping[str, Any]) -> Reply | AsyncIterator[Reply]:
        """Asks the model. Gives its reply, or the events of a stream; raises its errors."""
        return await hooks.ask(self._replica, request)

    async def postprocess(self, reply: Reply, request: Request) -> Mapping[str, Any] | None:
        """Sees each whole reply, or each event of a stream. Change it, or return a new one."""
        return None

    def _initialize_or_explain(self, context: Any) -> None:
        with startup.explaining_failure(context):
            signatures.check(type(self))
            self._initialize(context)
            if not self.initialized:
                raise ConfigError("initialize must call super().initialize(context)")
