"""The messages between the controller and the plugin: reports go up, and one table comes down.

The Java classes of the same names mirror these, and a test holds their fields equal.
"""

import msgspec
from msgspec import Struct

from tsvllm.controller.usage.ledger import NewUsage
from tsvllm.protocol import Order, Row, Status


class Load(Struct):
    """A number of requests, split into interactive ones (`people`) and batch requests."""

    interactive: int = 0
    batch: int = 0

    @property
    def total(self) -> int:
        return self.interactive + self.batch


class Exit(Struct):
    """How a worker's process ended, when it was not meant to."""

    pid: int
    code: int
    hung: bool  # the plugin killed it, because it was silent for too long


class WorkerReport(Struct):
    torchserve_id: str  # the process that replaces a dead one keeps this
    pid: int
    has_started: bool = False  # whether any of its processes has started
    failures: int = 0  # processes that have died since one was ready or had a request
    last_exit: Exit | None = None
    failure: Status | None = None  # the error from a process that could not start
    # The fields below are set only once a process has started.
    id: str = ""
    status: Status | None = None
    open: int = 0
    is_awaited: bool = False  # a held request needs a stored Response that only this worker has


class ModelReport(Struct):
    name: str
    version: str
    folder: str
    default: bool
    workers: list[WorkerReport]
    open: Load  # all its requests, whether they are held or with a worker
    waiting: Load  # the held requests that need an engine
    queued: int = 0  # requests in TorchServe's own queue, as gRPC's are at first
    idle_s: float = 0  # how long it has had no interactive request open
    timed_out_at: float = 0  # this changes whenever an interactive request waits past `hold_s`
    config_file: str = ""


class Report(Struct):
    """The plugin sends this at each change, ahead of each answer, and twice a second."""

    healthy: bool = False
    started: bool = False  # from the last table, which an earlier controller may have sent
    unsent: int = 0  # requests whose replies have not yet left
    models: list[ModelReport] = []
    usage: NewUsage = msgspec.field(default_factory=NewUsage)
    counters: dict[str, dict[str, int]] = {}  # by the counter's name, and then by its label


class Listing(Struct):
    """What the plugin knows of one version of a model, with or without a worker."""

    name: str
    version: str
    names: list[str]  # all that a request's `model` may be
    own_names: list[str]  # those by which a key can be given the model
    routes: list[str]  # those that it serves; empty until its first load
    admin_routes: str  # a pattern for the routes that need an admin's key
    engine_routes: str  # a pattern for the routes that wait for a ready worker
    pages: dict[str, str]  # the replies, by route, to GETs that the plugin answers itself
    hidden: bool  # it gets no new requests, since it is still being added or is being removed
    on_demand: bool  # a request would load it
    workers: int
    has_workers: bool  # whether those workers are to have processes now
    orders: dict[str, Order]  # by the workers' ids; the plugin passes each on when it changes
    max_in_flight: int
    worker_stall_s: float
    hold_s: float
    hold_is_paused: bool  # the time that requests wait now does not count against `hold_s`
    why_not_ready: str  # the error for a request that gets no worker
    refuses: bool  # requests get that error at once
    refusal_lasts: bool  # and a retry would get it too
    fallbacks: list[str]  # the names that may answer in its place, in order
    is_rebuilding: bool  # a request that has a fallback does not wait for that


class Table(Struct):
    """All that the controller has decided. It is sent whenever it changes."""

    opening: bool = False  # the first models are not all registered, so requests wait for that
    started: bool = False  # each of the first models has been loaded or checked
    draining: bool = False  # the server is stopping, and takes no new requests
    cutting: bool = False  # the open ones are to end with an error now
    max_body_bytes: int = 0
    access_log: bool = False
    models: list[Listing] = []


class Version(Struct):
    name: str
    version: str


class ControllerRequest(Struct):
    """It goes to `worker`, or else is routed as a client's request for `model` with `key` is."""

    headers: dict[str, str]
    body: bytes
    worker: str = ""
    model: str = ""
    key: str = ""


class Call(Struct, omit_defaults=True):
    """A message to the plugin, with one field besides `id`. With none, it asks for a report."""

    id: int = 0
    table: Table | None = None
    keys: list[dict[str, object]] | None = None
    register: str | None = None  # a package in the model store
    unregister: Version | None = None
    set_default: Version | None = None
    request: ControllerRequest | None = None
    cancel: int | None = None  # the id of a request's call


class Answer(Struct):
    status: int
    body: bytes


class News(Struct):
    """A message from the plugin: a report, the rows of ended requests, or the end of a call."""

    report: Report | None = None
    rows: list[Row] = []
    id: int = 0
    answer: Answer | None = None
    error: str = ""
