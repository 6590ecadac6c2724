"""The settings of one model. Keys, types, defaults and checks all follow from these classes."""

import hashlib
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, TypedDict, get_type_hints

from tsvllm.config import paths
from tsvllm.config.rbln import read_compiled
from tsvllm.config.values import Rule, SecondsOrForEver
from tsvllm.errors import ConfigError, KeyPath

FORMAT_VERSION = 1
ENGINE: KeyPath = ("handler", "vllm_engine_config")
REMOTE: KeyPath = ("handler", "remote")


def _java_int(least: int) -> Rule:
    problem = f"'{{key}}' must be from {least} to {2**31 - 1}, not {{value}}"
    return Rule(lambda value: least <= value < 2**31, problem)


def _matches(pattern: str, what: str) -> Rule:
    """Its message leaves the value out, since someone may have put a secret there."""
    return Rule(lambda value: bool(re.fullmatch(pattern, value)), f"'{{key}}' must be {what}")


def _one_of(*words: str) -> Rule:
    problem = f"{{key}} must be {' or '.join(words)}, or left out"
    return Rule(lambda value: value.lower() in words, problem)


_ABOVE_0 = Rule(lambda value: value > 0, "'{key}' must be above 0, not {value}")
_FROM_0 = Rule(lambda value: value >= 0, "'{key}' must be 0 or more, not {value}")
_OFF = Rule(lambda value: not value, "remove {key}: vLLM schedules requests and processes itself")
_ASYNC = Rule(bool, "{key} must be true: without it, one request runs at a time")
_NO_BATCH = Rule(lambda size: size == 1, "{key} must be 1: vLLM does the batching")
_NO_MODEL = Rule(lambda fields: "model" not in fields, "'{key}' cannot set the field 'model'")
_URL = _matches(
    r"https?://(\[[\w:.]+\]|[\w.-]+)(:\d+)?(/[^\s?#]*)?",
    "like https://api.example.com/v1, with no login or query",
)
_VARIABLE = _matches(r"[A-Za-z_]\w*", "the name of the variable that holds the key, with no $")
RequestFields = Annotated[dict[str, Any], _NO_MODEL]
Count = Annotated[int, _ABOVE_0]
Seconds = Annotated[float, _ABOVE_0]
JavaInt = Annotated[int, _java_int(0)]


class TorchServeKeys(TypedDict, total=False):
    """The keys that TorchServe 0.12.0 reads (ModelConfig.build)."""

    minWorkers: Annotated[int, _java_int(1)]
    maxWorkers: Annotated[int, _java_int(1)]
    startupTimeout: Annotated[int, _java_int(1)]
    asyncCommunication: Annotated[bool, _ASYNC]
    batchSize: Annotated[int, _NO_BATCH]
    deviceType: Annotated[str, _one_of("cpu", "gpu")]
    deviceIds: list[int]
    parallelType: Annotated[str, _one_of("custom")]
    parallelLevel: JavaInt
    maxBatchDelay: JavaInt
    responseTimeout: JavaInt
    maxRetryTimeoutInSec: JavaInt
    clientTimeoutInMills: JavaInt
    jobQueueSize: JavaInt
    sequenceMaxIdleMSec: JavaInt
    sequenceTimeoutMSec: JavaInt
    maxNumSequence: JavaInt
    maxSequenceJobQueueSize: JavaInt
    useVenv: bool
    useJobTicket: Annotated[bool, _OFF]
    continuousBatching: Annotated[bool, _OFF]
    sequenceBatching: Annotated[bool, _OFF]
    torchrun: Annotated[dict[str, Any], _OFF]


@dataclass(frozen=True)
class Limits:
    max_in_flight: Count = 1024
    request_timeout_s: Seconds = 3600.0
    drain_timeout_s: Annotated[float, _FROM_0] = 30.0
    engine_stall_s: Seconds = 300.0
    engine_retries: Annotated[int, _FROM_0] = 5
    hold_s: Annotated[float, _FROM_0] = 300.0
    conversation_wait_s: Annotated[float, _FROM_0] = 60.0
    worker_stall_s: Seconds = 60.0
    max_body_bytes: Count = 64 * 1024 * 1024
    max_json_depth: Count = 64
    max_json_objects: Count = 20_000
    max_json_values: Count = 1_100_000
    max_tokenize_bytes: Count = 1024 * 1024
    max_detokenize_ids: Count = 131_072
    max_n: Count = 128
    max_prompts: Count = 2048


@dataclass(frozen=True)
class Remote:
    """Another server, which answers in place of an engine."""

    name: str = ""
    url: Annotated[str, _URL] = ""
    model: str = ""  # its own name for the model, if that differs
    api_key_env: Annotated[str, _VARIABLE] = ""
    max_model_len: Annotated[int | None, _ABOVE_0] = None


@dataclass(frozen=True)
class Config:
    """A checked config. `engine` holds `vllm serve` options, with `model` unless it is remote."""

    engine: dict[str, Any]
    torchserve: dict[str, Any] = field(default_factory=dict)
    # Each of these is the key of the same name under `handler`.
    remote: Remote | None = None
    fallbacks: tuple[str, ...] = ()
    adapters: dict[str, str] = field(default_factory=dict)
    presets: dict[str, RequestFields] = field(default_factory=dict)
    defaults: RequestFields = field(default_factory=dict)
    limits: Limits = Limits()
    access_log: bool = False
    fast_path: bool = True
    drafts: bool = False
    standby: bool = False
    on_demand: bool = False
    keep_alive_s: SecondsOrForEver = 300.0
    entry: str | None = None
    extra_files: tuple[str, ...] = ()
    custom: dict[str, Any] = field(default_factory=dict)
    # Where the config came from.
    folder: Path = field(default_factory=Path.cwd, compare=False)
    source: Path | None = field(default=None, compare=False)
    # A key's line in `source`, or "FILE:LINE" if a server's file sets it.
    lines: Mapping[KeyPath, int | str] = field(default_factory=dict, compare=False)
    # What its author should know of options that act differently here.
    notes: tuple[str, ...] = field(default=(), compare=False)

    def error(self, problem: str, *key: str) -> ConfigError:
        """An error that points at the line of `key`."""
        line = self.lines.get(key, "")
        return ConfigError(problem, key, line if isinstance(line, str) else f"{self.source}:{line}")

    def find(self, path: str) -> Path | None:
        """The file or folder that a path in the config names, if it exists."""
        try:
            wanted = Path(path).expanduser()
            candidates = [self.folder / wanted]
            candidates += [self.source.parent / wanted] if self.source else []
            # The archiver puts what is inside each extra folder at the top of the model's folder.
            candidates += [self.folder / Path(x).expanduser() / wanted for x in self.extra_files]
            return next((paths.lasting_path(each) for each in candidates if each.exists()), None)
        except (OSError, RuntimeError, ValueError):  # a template's text is no path at all
            return None

    def map_paths(self, function: Callable[[str], str]) -> "Config":
        """A copy in which `function` has replaced whatever may name a file or folder to read.

        Paths that are written to become absolute. The model keeps the names that clients know it
        by.
        """
        engine = paths.map_options(self.engine, paths.INPUTS, function)
        engine = paths.map_options(
            engine, paths.PLACES, lambda place: str(self.folder / Path(place).expanduser())
        )
        if engine.get("model") != self.engine.get("model"):
            engine["served_model_name"] = self.served_names
        return replace(
            self,
            engine=engine,
            adapters={name: function(path) for name, path in self.adapters.items()},
            entry=self.entry and function(self.entry),
            extra_files=tuple(map(function, self.extra_files)),
        )

    def with_full_paths(self) -> "Config":
        """A copy that means the same in any folder."""
        return self.map_paths(lambda path: str(self.find(path) or path))

    @property
    def model(self) -> str:
        """The model's folder, or else its hub id."""
        return str(self.find(self.engine["model"]) or self.engine["model"])

    @property
    def served_names(self) -> list[str]:
        own = self.remote.name if self.remote else self.engine["model"]
        return list(self.engine.get("served_model_name") or [own])

    @property
    def names(self) -> list[str]:
        """All that a request's `model` may be, until adapters are added or removed at run time."""
        return [*self.served_names, *self.presets, *self.adapters]

    @property
    def name(self) -> str:
        """The first served name, made legal for TorchServe and Triton."""
        name = self.served_names[0]
        if not (self.remote or self.engine.get("served_model_name")) and (
            folder := self.find(name)
        ):
            name = folder.name
            if folder.parent.name == "snapshots":  # models--ORG--NAME/snapshots/HASH
                name = folder.parents[1].name.removeprefix("models--").replace("--", "/")
        legal = re.sub(r"[^\w.-]+|\.{2,}", "-", name, flags=re.ASCII).strip("-._") or "model"
        if name.isascii():
            return legal[:200]
        # Two names may differ only in the letters that were dropped.
        return f"{legal[:190]}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:8]}"

    @property
    def workers(self) -> int:
        return int(self.torchserve.get("minWorkers", 1))

    @property
    def devices_per_worker(self) -> int:
        """How many of its ranks one worker's engine runs on this machine."""

        def size(key: str, default: int = 1) -> int:
            value = self.engine.get(key, default)
            return value if isinstance(value, int) and value > 0 else default

        rank = size("tensor_parallel_size") * size("pipeline_parallel_size")
        rank *= size("prefill_context_parallel_size")
        if size("nnodes") > 1:
            return max(1, rank * size("data_parallel_size") // size("nnodes"))
        if "data_parallel_rank" in self.engine or self.engine.get("data_parallel_external_lb"):
            return rank  # each of the other ranks has a server of its own
        return rank * size("data_parallel_size_local", size("data_parallel_size"))

    @property
    def devices_taken(self) -> int:
        """As `devices_per_worker`, but a rank that vLLM counts as one may span several NPUs."""
        if self.remote:
            return 0
        folder = self.find(self.engine["model"])
        if compiled := folder and read_compiled(folder):
            return compiled.devices
        return self.devices_per_worker * self.engine.get("rbln_num_devices_per_local_rank", 1)

    @property
    def uses_ray(self) -> bool:
        backends = ("distributed_executor_backend", "data_parallel_backend")
        return any(self.engine.get(key) == "ray" for key in backends)

    @property
    def chooses_own_devices(self) -> bool:
        """Whether vLLM must see every device, since it is told which to take."""
        return self.uses_ray or "device_ids" in self.engine

    def remote_key(self) -> str:
        """The key for the remote server, or "" if it takes none. No config or file holds it."""
        if not (variable := self.remote and self.remote.api_key_env):
            return ""
        key = os.environ.get(variable, "").strip()
        if not re.fullmatch("[!-~]+", key):
            fault = "holds more than a key" if key else "is not set"
            problem = f"the variable {variable} {fault} in the server's environment"
            raise self.error(problem, *REMOTE, "api_key_env")
        return key

    def with_engine(self, **options: Any) -> "Config":
        return replace(self, engine=self.engine | options)

    def document(self) -> dict[str, Any]:
        """The config as plain data, which loads again to an equal config."""
        handler: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "vllm_engine_config": self.engine,
        }
        handler |= _changes(asdict(self), {key: asdict(Config({}))[key] for key in OWN_KEYS})
        for key in handler.keys() & SUBSECTIONS:
            handler[key] = _changes(handler[key], asdict(SUBSECTIONS[key]()))
        return self.torchserve | {"handler": handler}


def _keys_of(section: type, *left_out: str) -> dict[str, Any]:
    hints = get_type_hints(section, include_extras=True)
    return {key: hint for key, hint in hints.items() if key not in left_out}


OWN_KEYS = _keys_of(Config, "engine", "torchserve", "folder", "source", "lines", "notes")
SUBSECTIONS: dict[str, Any] = {"limits": Limits, "remote": Remote}
# The keys of each section of a file, with their types.
SECTIONS: dict[KeyPath, dict[str, Any]] = {
    (): _keys_of(TorchServeKeys) | {"handler": dict},
    ("handler",): OWN_KEYS
    | {"format_version": int, "vllm_engine_config": dict, "model_path": str, "chat_template": str},
    **{("handler", key): _keys_of(section) for key, section in SUBSECTIONS.items()},
}


def _changes(values: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    changed = {key: values[key] for key in defaults if values[key] != defaults[key]}
    return {key: list(value) if type(value) is tuple else value for key, value in changed.items()}
