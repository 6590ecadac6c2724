"""The messages between the plugin and a worker. `docs/protocol.md` describes them.

The plugin's side is the Java package `tsvllm.protocol`.
"""

import enum
import json
from dataclasses import asdict, dataclass, field
from typing import ClassVar

MARK = "tsvllm "


class State(str, enum.Enum):
    """Where one replica's engine stands."""

    UNLOADED = "unloaded"
    LOADING = "loading"
    READY = "ready"
    ASLEEP = "asleep"
    REBUILDING = "rebuilding"
    DRAINING = "draining"
    FAILED = "failed"


class Header:
    """Only the plugin and the worker can send these: HTTP cannot spell a name with a colon."""

    # Plugin to worker, on a client's request.
    METHOD = ":method"
    PATH = ":path"  # a root route, without any --root-path prefix
    REST = ":rest"  # what follows /predictions/NAME/VERSION/
    QUERY = ":query"
    ID = ":id"
    CLIENT = ":client"  # "ADDRESS PORT"
    SERVER = ":server"  # likewise
    SCHEME = ":scheme"
    ROOT_PATH = ":root-path"
    KEY = ":key"  # the key's name
    KEY_WEIGHT = ":key-weight"
    ADMIN = ":admin"  # the plugin has checked that the sender may change adapters
    DEATHS = ":deaths"  # how many engines died under this request on other replicas
    WAITED_S = ":waited-s"  # how much of hold_s it has used already
    GRPC_STREAM = ":grpc-stream"
    # Plugin to worker, with no reply.
    CONTROL = ":control"
    METRICS_MODE = ":metrics-mode"
    # Worker to plugin, on a part of a reply.
    CUT_SHORT = ":cut-short"  # close the connection: the body is not whole
    KEEP_ALIVE = ":keep-alive"  # a comment for a waiting stream, which may still move elsewhere
    KILLS_ENGINES = ":kills-engines"  # refuse this body on every replica from now on


class Control:
    """The values of the `:control` header."""

    HELLO = "hello"  # the plugin is there
    CANCEL = "cancel"  # the client left
    WITHDRAW = "withdraw"  # the request has moved to another replica
    LOAD = "load"  # there is room: load or wake
    STEP_ASIDE = "step-aside"  # finish what is running, then sleep or unload


@dataclass
class Message:
    """Worker to plugin, as the message of the load reply or of a frame with no predictions."""

    type: ClassVar[str]

    def encode(self) -> str:
        return MARK + json.dumps({"type": self.type, **asdict(self)})


@dataclass
class Status(Message):
    """Sent at each change, and once a second as the worker's heartbeat."""

    type = "status"

    state: State
    cause: str = ""
    key: list[str] = field(default_factory=list)  # the YAML key at fault, if one is
    step: str = ""  # what a load is doing now
    last_fault: str = ""
    names: list[str] = field(default_factory=list)  # served names, then adapters
    adapters: list[str] = field(default_factory=list)
    routes: list[str] = field(default_factory=list)  # empty until the first load
    ranks: int = 1
    running: int = 0  # requests that an engine has been given
    waiting: int = 0  # requests that wait for `ready`
    idle_s: float = 0
    engine_deaths: int = 0
    wants_room: bool = False  # it waits for Control.LOAD
    shares: dict[str, float] = field(default_factory=dict)  # of each device, when loaded
    memory_bytes: int = 0
    standby: str = ""  # "preparing", "ready" or why there is none; empty if none is asked for
    on_demand: bool = False
    max_in_flight: int = 1024
    max_body_bytes: int = 64 * 1024 * 1024
    retries: int = 5
    drain_timeout_s: float = 30
    hold_s: float = 300
    worker_stall_s: float = 60
    access_log: bool = False


@dataclass
class Usage(Message):
    """Tokens since the last such message: for each key's name, prompt, cached and output."""

    type = "usage"

    tokens: dict[str, list[int]]
