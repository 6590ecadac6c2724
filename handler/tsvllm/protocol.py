"""The messages between the plugin and a worker. `docs/architecture.md` describes them.

The Java package `tsvllm.protocol` mirrors what the plugin reads, and a test holds the two equal.
"""

import enum
import json
from dataclasses import dataclass, field
from typing import Any, ClassVar

from msgspec import Struct

MARK = "tsvllm "
# A file in a package that the controller made. Its worker loads the model only when ordered to.
WAITS_FOR_ORDER = "tsvllm-waits-for-order"
CLIENT_LEFT = 499  # the status of a request whose client hung up, as in nginx's log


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
    CACHE_SCOPE = ":cache-scope"  # whose caches it uses; absent with no keys, and for fixed keys
    TOKENS_LEFT = ":tokens-left"  # what the key's limits allow now; absent if it has none
    RESERVATION = ":reservation"  # the number under which the plugin has reserved its tokens
    # Marks a batch request. It is "background" if it yields to interactive requests, or "urgent"
    # if its batch has fallen behind and it runs as one of them.
    BATCH = ":batch"
    ADMIN = ":admin"  # the plugin has checked that the sender may change adapters
    HELD_S = ":held-s"  # how long the plugin has held it, for the record of where its time went
    GRPC_STREAM = ":grpc-stream"
    FALLBACK = ":fallback"  # the name that replaces the body's `model`, which could not answer
    # Plugin to worker, in place of a request: a `Control` in JSON, which gets no reply.
    CONTROL = ":control"
    # Worker to plugin, on a part of a reply.
    # The part is no reply, but an ended request's `Row`, which the plugin passes on unread. The
    # header has the key's name, and the part has the row's status.
    ROW = ":row"
    CUT_SHORT = ":cut-short"  # close the connection: the body is not whole
    KEEP_ALIVE = ":keep-alive"  # a comment for a stream that may yet move to another worker
    UNAVAILABLE = ":unavailable"  # an error for which a fallback may answer instead


class Hello(Struct, tag="hello"):
    """The plugin is there, so the worker leaves keys to it, and loading to the controller."""

    metrics_mode: str


class Cancel(Struct, tag="cancel"):
    """The client of this job has left."""


class Revoked(Struct, tag="revoked"):
    """This job's key is gone. It is refused, unless an engine has begun on it."""


class Order(Struct, tag="order"):
    """What the controller wants of a worker. It is sent again whenever a field changes."""

    number: int  # this rises with each decision to load or unload
    load: bool  # load or wake; or else finish the open requests, and then sleep or unload
    # How the adapters differ from the config's: vLLM's request that loads one, or None to remove.
    adapters: dict[str, dict[str, Any] | None]


Control = Hello | Cancel | Revoked | Order


@dataclass
class Message:
    """Worker to plugin, as the message of the load reply or of a frame with no predictions."""

    type: ClassVar[str]

    def encode(self) -> str:
        return MARK + json.dumps({"type": self.type, **vars(self)})  # Java needs `type` first


@dataclass
class Status(Message):
    """Sent at each change, and once a second as the worker's heartbeat."""

    type = "status"

    state: State
    order: int = 0  # the number of the last order that `state` reflects
    cause: str = ""
    key: list[str] = field(default_factory=list)  # the YAML key at fault, if one is
    step: str = ""  # what a load is doing now
    is_downloading: bool = False
    last_fault: str = ""
    adapters: list[str] = field(default_factory=list)
    routes: list[str] = field(default_factory=list)  # empty until the first load
    admin_routes: str = ""  # a pattern for vLLM's routes that we do not know, which need an admin
    features: dict[str, bool | str] = field(default_factory=dict)  # true, or why one is off
    host: str = ""  # the machine that the engine is on
    ranks: int = 1
    running: int = 0  # requests that an engine has been given
    waiting: int = 0  # requests that wait in the worker for an engine
    queued: int = 0  # of the running requests, those that wait in the engine's own queue
    cache_hit_rate: float | None = None  # the part of recent prompts' tokens that was cached
    conversations_resident: int = 0
    conversations_waiting: int = 0
    tokens_per_step: float | None = None  # of one reply; None with no speculative decoding
    idle_s: float = 0
    shares: dict[str, float] = field(default_factory=dict)  # of each device, when loaded
    memory_bytes: int = 0
    standby: str = ""  # "preparing", "ready" or why there is none; empty if none is asked for


class Row(Struct):
    """Who sent a request, how it ended, and where its time went. It has no prompt and no reply."""

    job: str  # unlike `id`, this is unique, so reports from a worker and the plugin can be joined
    id: str  # the reply's x-request-id
    time: float  # when it came, in seconds since 1970
    key: str  # the key's name; empty if it had no valid one
    model: str
    route: str
    status: int  # for a stream that was cut short, that of its error event
    error: str | None = None  # the message that the client got, less what it quotes
    prompt: int = 0
    cached: int = 0
    output: int = 0
    total_ms: float = 0
    model_wait_ms: float = 0
    queue_ms: float = 0
    prompt_ms: float = 0
    output_ms: float = 0
    is_final: bool = False  # the plugin ended it, whatever a worker may yet report


@dataclass
class Usage(Message):
    """What each key has used since the last such message. A request with no key is under ""."""

    type = "usage"

    tokens: dict[str, list[int]]  # prompt, cached and output tokens, and then finished requests
    reservations: dict[int, int]  # how many more tokens each request is now expected to use


@dataclass
class Fatal(Message):
    """This job's request kills engines, so the plugin is to refuse it on every replica."""

    type = "fatal"

    job: str
