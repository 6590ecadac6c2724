"""Decides whether a model's engines run here or in the cluster."""

import logging
import os
from argparse import Namespace
from pathlib import Path

from tsvllm.config import Config
from tsvllm.engine.hosts.base import Host, Needs
from tsvllm.engine.hosts.check import ADDRESS_VARIABLE
from tsvllm.engine.hosts.cluster import ClusterHost
from tsvllm.engine.hosts.local import LocalHost
from tsvllm.engine.inside import faults

log = logging.getLogger("tsvllm")

_COPIED_TO_RAY = "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"
# If one of these options has another value, vLLM chooses the machines or devices by itself.
_UNLESS_SET = {"device_ids": None, "nnodes": 1, "data_parallel_size": 1, "numa_bind": False}


def choose_host(config: Config, args: Namespace, mailbox: faults.Mailbox, folder: Path) -> Host:
    address, needs = os.environ.get(ADDRESS_VARIABLE), Needs.of(config, args)
    if config.uses_ray:
        # vLLM's own actors then load our plugin, which resumption and fair share need.
        copied = [os.environ.get(_COPIED_TO_RAY), faults.VARIABLE]
        os.environ[_COPIED_TO_RAY] = ",".join(filter(None, copied))
        os.environ.update({"RAY_ADDRESS": address} if address else {})
    elif address:
        placing = [
            key for key, usual in _UNLESS_SET.items() if config.engine.get(key, usual) != usual
        ]
        if not placing:
            return ClusterHost(address, config, needs, folder)
        log.warning("the engine starts on the head, unknown to Ray, since %s is set", placing[0])
    return LocalHost(config, needs, mailbox)
