"""All that the worker knows of TorchServe's Python side, which is frozen at 0.12.0."""

import os
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

import ts
from ts.async_service import AsyncService

from tsvllm.config import Config, load_config
from tsvllm.errors import ConfigError
from tsvllm.protocol import Status

# On import, this module would start CUDA here, before the engine's devices are chosen.
with patch("torch.cuda.is_available", return_value=False):
    from ts.torch_handler.base_handler import BaseHandler

__all__ = ["BaseHandler"]
TORCHSERVE_VERSION = "0.12.0"


def read_config(context: Any) -> Config:
    if ts.__version__ != TORCHSERVE_VERSION:
        raise ConfigError(f"tsvllm needs TorchServe {TORCHSERVE_VERSION}, not {ts.__version__}")
    file = ((context.manifest or {}).get("model") or {}).get("configFile")
    if not file:
        raise ConfigError("the model has no YAML: give torch-model-archiver --config-file")
    config = load_config(Path(context.system_properties["model_dir"], file))
    if "--async" not in sys.argv:
        problem = "add 'asyncCommunication: true': without it, one request runs at a time"
        raise config.error(problem, "asyncCommunication")
    if context.system_properties["batch_size"] != 1:
        raise ConfigError("the batch size must be 1: vLLM does the batching")
    if "minWorkers" in config.torchserve and "maxWorkers" not in config.torchserve:
        problem = "add maxWorkers: without it, TorchServe starts one engine for each GPU or core"
        raise config.error(problem, "minWorkers")
    return config


def lock_folder() -> Path:
    """A folder that all of this server's workers share: one beside their sockets."""
    socket_path = Path(sys.argv[sys.argv.index("--sock-name") + 1])
    folder = socket_path.with_name(f".tsvllm-locks-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder


def put_in_load_reply(status: Status) -> None:
    """The reply's message is how the plugin knows our workers, and why one failed."""
    from ts.protocol.otf_message_handler import create_load_model_response as create

    message = status.encode()
    sys.modules["__main__"].create_load_model_response = lambda code, _: create(code, message)  # type: ignore[attr-defined]


def replace_main_loop(run: Callable[[socket.socket], None]) -> None:
    """TorchServe's own fails every request for one error, and writes from two threads."""

    def run_and_exit(service: Any) -> NoReturn:
        run(service.service.cl_socket)
        os._exit(1)  # vLLM's threads would hold up a plain exit; the monitor ends the engine

    AsyncService.run = run_and_exit


class HandlerTimer:
    """Records TorchServe's HandlerTime metric."""

    def __init__(self, context: Any) -> None:
        self._metrics = context.metrics
        self._next = 0.0
        # For Prometheus it is a gauge, and each value costs a log line that Java must parse.
        self.keeps_only_latest = False

    def record(self, job_id: str, milliseconds: float) -> None:
        if self.keeps_only_latest:
            if (now := time.monotonic()) < self._next:
                return
            self._next = now + 0.5
        self._metrics.set_request_ids(job_id)
        self._metrics.add_time("HandlerTime", round(milliseconds, 2))
