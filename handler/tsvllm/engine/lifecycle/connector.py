"""What a KV connector needs of engines that sleep, die and follow one another."""

import argparse
import itertools
import os
import uuid
from pathlib import Path

from tsvllm.config import Config

_SHARED_MEMORY = Path("/dev/shm")


def may_be_shared(args: argparse.Namespace) -> bool:
    """Whether the connector may have a store that others use. vLLM's host cache has none."""
    is_offloading = getattr(args, "kv_offloading_size", None) is not None
    return bool(args.kv_transfer_config) or (
        is_offloading and args.kv_offloading_backend != "native"
    )


def why_no_sleep(args: argparse.Namespace) -> str:
    """vLLM would refuse to start with sleep mode on, if the connector has no support for it."""
    if not (args.kv_transfer_config and args.kv_transfer_config.kv_connector):
        return ""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    settings = args.kv_transfer_config
    try:
        supports = KVConnectorFactory.get_connector_class(settings).supports_sleep_mode(settings)
    except Exception:  # the engine's start reports what is wrong with the connector
        supports = False
    return "" if supports else f"{settings.kv_connector} does not support sleep mode"


class EngineIds:
    """Gives each engine its own id, or the connector's peers would mistake it for the last one."""

    def __init__(self, config: Config, args: argparse.Namespace) -> None:
        self._args = args
        transfer = config.engine.get("kv_transfer_config")
        self._given = args.kv_transfer_config.engine_id if "engine_id" in str(transfer) else None
        self._count = itertools.count()

    def next(self) -> str:
        """The id of the engine that `args` start next. The first has the user's, if any."""
        # The worker's monitor knows this form.
        own = f"tsvllm-{os.getpid()}-{uuid.uuid4().hex[:12]}"
        if self._given:
            own = f"{self._given}-{own}" if next(self._count) else self._given
        self._args.kv_engine_id = own
        return own


def remove_files(engine_id: str) -> None:
    """A killed engine leaves its host cache behind, which would hold that memory for good."""
    for file in _SHARED_MEMORY.glob("vllm_offload_*"):
        if file.name.startswith((f"vllm_offload_{engine_id}.", f"vllm_offload_{engine_id}_dp")):
            file.unlink(missing_ok=True)
