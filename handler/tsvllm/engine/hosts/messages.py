"""The messages between a worker, a driver and an agent. A driver's last is always a `Cause`."""

from typing import NamedTuple

from tsvllm.engine.hosts.check import Requirements
from tsvllm.engine.hosts.pool import Demand, Pool
from tsvllm.system.machine import Ram

RELEASE, REACQUIRE = "release", "reacquire"


class PlacementRequest(NamedTuple):
    address: str
    model: str
    demand: Demand
    devices_variable: str  # such as CUDA_VISIBLE_DEVICES
    requirements: Requirements
    pool: Pool


class Placed(NamedTuple):
    host_name: str
    head_ip: str
    devices: list[str]


class Start(NamedTuple):
    environment: dict[str, str]
    pickles: bytes  # the routes to the worker, and then the call that runs the engine


class Memory(NamedTuple):
    resident: int = 0
    ram: Ram = Ram()
    of_devices: int = 0


class Heartbeat(NamedTuple):
    output: bytes
    memory: Memory
    has_ended: bool
    exception: str
