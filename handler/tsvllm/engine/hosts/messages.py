"""The messages between a worker, a driver and an agent. A driver's last is always a `Cause`."""

from typing import NamedTuple

from tsvllm.engine.hosts.check import Requirements
from tsvllm.engine.hosts.pool import Demand, Pool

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


class Heartbeat(NamedTuple):
    output: bytes = b""
    has_ended: bool = False
    exception: str = ""
    resident_bytes: int = 0
    free_ram_bytes: int = 0
    device_bytes: int = 0  # the whole of the engine's devices, of which it takes a share
