"""Makes a worker ready to serve, and tells TorchServe why if that fails."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import uvloop

from tsvllm.config import Config
from tsvllm.errors import ConfigError, TsvllmError
from tsvllm.protocol import WAITS_FOR_ORDER, State, Status
from tsvllm.worker.local import LocalReplica
from tsvllm.worker.pipeline.call import Handle
from tsvllm.worker.process.setup import log, set_up_process
from tsvllm.worker.remote.replica import RemoteReplica
from tsvllm.worker.replica import Replica
from tsvllm.worker.server import Server
from tsvllm.worker.torchserve import host


def start(config: Config, context: Any, handle: Handle) -> Replica:
    """Loads the model, unless that waits for a request or an order. Serving begins on return."""
    version = context.manifest["model"].get("modelVersion", "1.0")
    name, gpu_id = context.model_name, context.system_properties["gpu_id"]
    replica = (
        RemoteReplica(name, version, config)
        if config.remote
        else LocalReplica(name, version, config, gpu_id)
    )
    server = Server(replica, handle, host.HandlerTimer(context))
    loop = uvloop.new_event_loop()
    if (config.folder / WAITS_FOR_ORDER).exists():
        replica.leave_to_plugin()
    elif not config.on_demand:
        loop.run_until_complete(replica.load())

    def serve(front_end: socket.socket) -> None:
        try:
            loop.run_until_complete(server.run(front_end))
        except Exception:
            log.exception("the worker failed")

    host.put_in_load_reply(replica.status())
    host.replace_main_loop(serve)
    return replica


@contextmanager
def explaining_failure(context: Any) -> Iterator[None]:
    set_up_process(context.model_name)
    try:
        yield
    except (Exception, SystemExit) as error:
        cause = str(error) if isinstance(error, TsvllmError) else repr(error)
        trace = not isinstance(error, ConfigError)
        log.error("did not load: %s", cause, exc_info=trace)
        key = error.key if isinstance(error, ConfigError) else ()
        problem = error.problem if isinstance(error, ConfigError) and key else cause
        host.put_in_load_reply(Status(State.FAILED, cause=problem[:2000], key=list(key)))
        raise RuntimeError(cause) from None
