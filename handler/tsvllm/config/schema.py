"""The settings of one model, with their defaults."""

import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from tsvllm.errors import ConfigError, KeyPath

FORMAT_VERSION = 1
ENGINE: KeyPath = ("handler", "vllm_engine_config")

# The keys that TorchServe 0.12.0 reads (ModelConfig.build), by type.
TORCHSERVE_KEYS: dict[str, type] = {
    **dict.fromkeys(
        (
            *("minWorkers", "maxWorkers", "batchSize", "maxBatchDelay", "responseTimeout"),
            *("startupTimeout", "parallelLevel", "maxRetryTimeoutInSec", "clientTimeoutInMills"),
            *("jobQueueSize", "sequenceMaxIdleMSec", "sequenceTimeoutMSec", "maxNumSequence"),
            "maxSequenceJobQueueSize",
        ),
        int,
    ),
    **dict.fromkeys(
        ("asyncCommunication", "useJobTicket", "continuousBatching", "sequenceBatching", "useVenv"),
        bool,
    ),
    "deviceType": str,
    "parallelType": str,
    "deviceIds": list,
    "torchrun": dict,
}

HANDLER_KEYS: dict[str, type] = {
    "format_version": int,
    "vllm_engine_config": dict,
    "model_path": str,
    "chat_template": str,
    "adapters": dict,
    "limits": dict,
    "access_log": bool,
    "fast_path": bool,
    "standby": bool,
    "on_demand": bool,
    "keep_alive_s": float,
    "entry": str,
    "extra_files": list,
    "custom": dict,
}

_PORT = "TorchServe's inference_address, or `tsvllm serve --host --port`"
_TLS = "TorchServe's private_key_file and certificate_file, or `tsvllm serve --ssl-keyfile`"
_CORS = "TorchServe's cors_allowed_origin, or `tsvllm serve --allowed-origins`"
_LOG = "handler.access_log"
# Options of vLLM's HTTP server, which does not run here, by prefix, with what replaces them.
HTTP_OPTIONS = {
    "host": _PORT,
    "port": _PORT,
    "uds": _PORT,
    "ssl_": _TLS,
    "enable_ssl_refresh": _TLS,
    "allowed_origins": _CORS,
    "allowed_methods": _CORS,
    "allowed_headers": _CORS,
    "allow_credentials": _CORS,
    "api_key": "VLLM_API_KEY or `tsvllm serve --api-key`, so that no key lies in the model store",
    "uvicorn_": _LOG,
    "disable_uvicorn_access_log": _LOG,
    "disable_access_log_for_endpoints": _LOG,
    "h11_": "TorchServe's max_request_size, or handler.limits.max_body_bytes",
    "root_path": "a proxy that strips the prefix",
    "grpc": "TorchServe's grpc_inference_port",
    "api_server_count": "minWorkers and maxWorkers, or data_parallel_size",
    "headless": "`vllm serve --headless` on the other machines",
}


def http_replacement(option: str) -> str | None:
    """What to use in place of an option of vLLM's HTTP server; None for any other option."""
    return next((use for start, use in HTTP_OPTIONS.items() if option.startswith(start)), None)


@dataclass(frozen=True)
class Limits:
    max_in_flight: int = 1024
    request_timeout_s: float = 3600.0
    drain_timeout_s: float = 30.0
    engine_stall_s: float = 300.0
    engine_retries: int = 5
    hold_s: float = 300.0
    worker_stall_s: float = 60.0
    max_body_bytes: int = 64 * 1024 * 1024
    max_json_depth: int = 64
    max_json_objects: int = 20_000
    max_json_values: int = 1_100_000
    max_tokenize_bytes: int = 1024 * 1024
    max_detokenize_ids: int = 131_072
    max_n: int = 128
    max_prompts: int = 2048


@dataclass(frozen=True)
class Config:
    """A checked config. `engine` holds `vllm serve` options, with `model` always among them."""

    engine: dict[str, Any]
    torchserve: dict[str, Any] = field(default_factory=dict)
    adapters: dict[str, str] = field(default_factory=dict)
    limits: Limits = Limits()
    access_log: bool = False
    fast_path: bool = True
    standby: bool = False
    on_demand: bool = False
    keep_alive_s: float = 300.0
    entry: str | None = None
    extra_files: tuple[str, ...] = ()
    custom: dict[str, Any] = field(default_factory=dict)
    folder: Path = field(default_factory=Path.cwd, compare=False)
    source: Path | None = field(default=None, compare=False)
    lines: dict[KeyPath, int] = field(default_factory=dict, compare=False)

    def error(self, problem: str, *key: str) -> ConfigError:
        """An error that points at the line of `key`."""
        where = f"{self.source}:{self.lines[key]}" if key in self.lines else ""
        return ConfigError(problem, key, where)

    def find(self, path: str) -> Path | None:
        """The file or folder that a path in the config names, if it exists."""
        try:
            wanted = Path(path).expanduser()
            places = [self.folder / wanted]
            # The archiver puts what is inside each extra folder at the top of the model's folder.
            places += [self.folder / Path(x).expanduser() / wanted for x in self.extra_files]
            return next((place.resolve() for place in places if place.exists()), None)
        except (OSError, RuntimeError, ValueError):  # a template's text is no path at all
            return None

    @property
    def model(self) -> str:
        """The model's folder, or else its hub id."""
        return str(self.find(self.engine["model"]) or self.engine["model"])

    @property
    def served_names(self) -> list[str]:
        return list(self.engine.get("served_model_name") or [self.engine["model"]])

    @property
    def name(self) -> str:
        """The first served name, made legal for TorchServe and Triton."""
        name = self.served_names[0]
        if not self.engine.get("served_model_name") and (folder := self.find(name)):
            name = folder.name
        return re.sub(r"[^\w.-]+|\.{2,}", "-", name, flags=re.ASCII).strip("-._")[:200] or "model"

    @property
    def workers(self) -> int:
        return int(self.torchserve.get("minWorkers", 1))

    @property
    def devices_per_worker(self) -> int:
        """How many accelerators of this machine one worker's engine takes."""

        def size(key: str, default: int = 1) -> int:
            value = self.engine.get(key, default)
            return value if isinstance(value, int) and value > 0 else default

        rank = size("tensor_parallel_size") * size("pipeline_parallel_size")
        rank *= size("prefill_context_parallel_size")
        if size("nnodes") > 1:
            return max(1, rank * size("data_parallel_size") // size("nnodes"))
        return rank * size("data_parallel_size_local", size("data_parallel_size"))

    @property
    def uses_ray(self) -> bool:
        backends = ("distributed_executor_backend", "data_parallel_backend")
        return any(self.engine.get(key) == "ray" for key in backends)

    def with_engine(self, **options: Any) -> "Config":
        return replace(self, engine=self.engine | options)

    def document(self) -> dict[str, Any]:
        """The config as plain data, which loads again to an equal config."""
        defaults = asdict(Limits())
        optional = {
            "adapters": self.adapters,
            "limits": {k: v for k, v in asdict(self.limits).items() if v != defaults[k]},
            "access_log": self.access_log,
            "standby": self.standby,
            "on_demand": self.on_demand,
            "entry": self.entry,
            "extra_files": list(self.extra_files),
            "custom": self.custom,
        }
        handler = {"format_version": FORMAT_VERSION, "vllm_engine_config": self.engine}
        handler |= {key: value for key, value in optional.items() if value}
        if self.keep_alive_s != Config.keep_alive_s:
            handler["keep_alive_s"] = self.keep_alive_s
        if not self.fast_path:
            handler["fast_path"] = False
        return self.torchserve | {"handler": handler}
