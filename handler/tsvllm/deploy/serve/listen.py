"""Where and how `serve` listens: addresses, keys, TLS and CORS."""

import argparse
import ipaddress
import json
import socket
import ssl
from contextlib import ExitStack
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from tsvllm import keys
from tsvllm.config.schema import http_replacement
from tsvllm.config.text import typed
from tsvllm.deploy.arguments import NO_EFFECT
from tsvllm.errors import ConfigError, TsvllmError

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 8080
_DEFAULT_GRPC_PORT = 7070


@dataclass(frozen=True)
class Listen:
    host: str = LOOPBACK
    port: int = DEFAULT_PORT
    grpc_port: int | None = None
    api_key: tuple[str, ...] = ()
    allow_no_key: bool = False
    ssl_keyfile: str | None = None
    ssl_certfile: str | None = None
    allowed_origins: tuple[str, ...] = ()
    allowed_methods: tuple[str, ...] = ("*",)
    allowed_headers: tuple[str, ...] = ("*",)
    allow_credentials: bool = False

    @property
    def _scheme(self) -> str:
        return "https" if self.ssl_certfile else "http"

    @property
    def url(self) -> str:
        return f"{self._scheme}://{LOOPBACK if self.host == '0.0.0.0' else self.host}:{self.port}"

    @property
    def curl(self) -> str:
        """A command that calls this server once a path is appended to it."""
        key = ' -H "Authorization: Bearer ${VLLM_API_KEY%%,*}"' if self.api_key else ""
        return f"curl{key} {self.url}"

    @property
    def admin_key(self) -> str | None:
        """The key with which `serve` manages its own server."""
        return next(iter(self.api_key), None)

    def check(self) -> None:
        if not 1 <= self.port <= 65533:
            raise ConfigError(f"the port must be from 1 to 65533, not {self.port}")
        if any(not key.strip() or not key.isprintable() for key in self.api_key):
            raise ConfigError("an API key is empty or holds a control character")
        try:
            address = ipaddress.ip_address(socket.gethostbyname(self.host))
        except (OSError, UnicodeError):
            raise ConfigError(
                f"--host takes an IPv4 address or a name, not {self.host!r}"
            ) from None
        if not (address.is_loopback or self.api_key or self.allow_no_key):
            problem = f"anyone who can reach {self.host} could use the model"
            raise ConfigError(f"{problem}. Set VLLM_API_KEY or --api-key, or pass --allow-no-key.")
        if self.ssl_keyfile or self.ssl_certfile:
            self._check_tls()

    def _check_tls(self) -> None:
        if not (self.ssl_keyfile and self.ssl_certfile):
            raise ConfigError("TLS needs both --ssl-keyfile and --ssl-certfile")
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self.ssl_certfile, self.ssl_keyfile, password="")
        except OSError as error:
            files = f"{self.ssl_keyfile} and {self.ssl_certfile}"
            raise ConfigError(
                f"{files} are not an unencrypted key and its certificate: {error}"
            ) from None

    def properties(self) -> dict[str, object]:
        """TorchServe's settings for all this. Raises if a port is taken."""
        grpc = self._claim_ports()
        settings: dict[str, object] = {
            "inference_address": f"{self._scheme}://{self.host}:{self.port}",
            "management_address": f"http://{LOOPBACK}:{self.port + 1}",
            "metrics_address": f"http://{LOOPBACK}:{self.port + 2}",
            "grpc_inference_address": LOOPBACK,
            "grpc_management_address": LOOPBACK,
            "grpc_inference_port": grpc[0],
            "grpc_management_port": grpc[1],
        }
        if self.ssl_keyfile and self.ssl_certfile:
            settings["private_key_file"] = Path(self.ssl_keyfile).resolve()
            settings["certificate_file"] = Path(self.ssl_certfile).resolve()
        if self.allowed_origins:
            settings["cors_allowed_origin"] = ",".join(self.allowed_origins)
            settings["cors_allowed_methods"] = ",".join(self.allowed_methods)
            settings["cors_allowed_headers"] = ",".join(self.allowed_headers)
            settings["tsvllm_cors_credentials"] = self.allow_credentials
        return settings

    def _claim_ports(self) -> list[int]:
        """Tries every port, and returns the two for gRPC."""
        with ExitStack() as held:

            def claim(port: int, use: str, host: str = LOOPBACK) -> int:
                try:
                    return held.enter_context(socket.create_server((host, port))).getsockname()[1]
                except (OSError, OverflowError) as error:
                    reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
                    raise TsvllmError(f"cannot listen on {host}:{port} ({use}): {reason}") from None

            claim(self.port, "--port", self.host)
            claim(self.port + 1, "management, --port plus 1")
            claim(self.port + 2, "metrics, --port plus 2")
            usual = _DEFAULT_GRPC_PORT if self.port == DEFAULT_PORT else None
            try:
                if first := self.grpc_port or usual:
                    return [claim(first + offset, "--grpc-port") for offset in (0, 1)]
            except TsvllmError:
                if self.grpc_port:
                    raise
            return [claim(0, "gRPC"), claim(0, "gRPC")]


def add_flags(add: Any) -> None:
    add("--host", help="default 127.0.0.1; any other needs a key")
    add("--port", help="default 8080; management and metrics take the next two")
    add("--grpc-port", help="and the next one; default 7070, or free ports if --port is set")
    add("--api-key", nargs="+", action="extend", metavar="KEY", help="or set VLLM_API_KEY")
    add("--allow-no-key", action="store_true", help="serve beyond loopback with no key")
    add("--ssl-keyfile", metavar="FILE", help="an RSA key, as PEM")
    add("--ssl-certfile", metavar="FILE")
    for what in ("origins", "methods", "headers"):
        add(f"--allowed-{what}", nargs="+", metavar="X", help=f"CORS {what}: words, or a JSON list")
    add("--allow-credentials", action="store_true", default=None, help="CORS credentials")


def api_keys(args: argparse.Namespace) -> list[str]:
    return args.api_key or keys.listed(keys.KEYS_VARIABLE)


def from_arguments(args: argparse.Namespace, from_file: dict[str, Any]) -> Listen:
    known = {field.name: field.default for field in fields(Listen)}
    for key in from_file.keys() - known.keys() - set(NO_EFFECT):
        raise ConfigError(f"'{key}' is for vLLM's own HTTP server. Use {http_replacement(key)}.")
    given = {key: value for key, value in vars(args).items() if value is not None}
    values = {"api_key": api_keys(args) or None} | from_file | given
    return Listen(
        **{
            key: _convert(key, values[key], default)
            for key, default in known.items()
            if values.get(key) is not None
        }
    )


def _convert(key: str, value: Any, default: object) -> Any:
    if isinstance(default, tuple):
        items = value if isinstance(value, list) else [value]
        if key != "api_key" and len(items) == 1 and str(items[0]).startswith("["):
            try:  # as `vllm serve` takes them
                items = json.loads(items[0])
            except ValueError:
                raise ConfigError(f"'{key}' is not a JSON list: {items[0]}") from None
        return tuple(map(str, items))
    if key.endswith("port") or isinstance(default, bool):
        kind = bool if isinstance(default, bool) else int
        if type(result := typed(str(value))) is not kind:
            raise ConfigError(f"'{key}' cannot be {value!r}")
        return result
    if key.startswith("ssl_"):
        return str(Path(str(value)).expanduser())
    return "0.0.0.0" if value in ("::", "") else str(value)
