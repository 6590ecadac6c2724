"""Where and how `serve` listens: addresses, keys, TLS, CORS and the limits of HTTP."""

import argparse
import ipaddress
import json
import os
import shlex
import socket
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tsvllm import keys
from tsvllm.config.server_file import FLAGS, flag_value
from tsvllm.config.values import convert
from tsvllm.controller.keys.file import read_keys
from tsvllm.controller.launch import ports
from tsvllm.controller.launch.ports import DEFAULT_PORT, LOOPBACK
from tsvllm.controller.launch.tls import Tls
from tsvllm.errors import ConfigError

# As in `vllm serve`, an empty value leaves these off. An empty --keys is an error, since an unset
# variable must not open the server.
_OPTIONAL_FILES = ("uds", "ssl_certfile", "ssl_keyfile", "ssl_ca_certs")
_JSON_LISTS = ("allowed_hosts", "allowed_origins", "allowed_methods", "allowed_headers")


@dataclass(frozen=True)
class Listen:
    host: str = LOOPBACK
    port: int = DEFAULT_PORT
    uds: str | None = None
    root_path: str = ""
    grpc_port: int | None = None
    api_key: tuple[str, ...] = ()
    keys: str | None = None
    allow_no_key: bool = False
    tls: Tls = Tls()  # noqa: RUF009 (it is frozen)
    allowed_hosts: tuple[str, ...] = ()
    allowed_origins: tuple[str, ...] = ()
    allowed_methods: tuple[str, ...] = ("*",)
    allowed_headers: tuple[str, ...] = ("*",)
    allow_credentials: bool = False
    max_connections: int | None = None
    h11_max_incomplete_event_size: int | None = None
    h11_max_header_count: int | None = None

    @property
    def _has_keys(self) -> bool:
        return bool(self.api_key or self.keys)

    def admin_digests(self) -> list[str]:
        """The digests of the fixed keys, which are admins.

        A shell may have a named key in VLLM_API_KEY, for other commands. That key is left out here,
        or it would gain an admin's rights and lose its limits.
        """
        if not self.keys:
            return list(map(keys.digest, self.api_key))
        named = {key.sha256 for key in read_keys(Path(self.keys)).values()}
        others = (key for key in self.api_key if not key.startswith(keys.NAMED_PREFIX))
        return [digest for digest in map(keys.digest, others) if digest not in named]

    @property
    def _prefix(self) -> str:
        return quote(f"/{self.root_path.strip('/')}", safe="/:@!$&'()*+,;=").rstrip("/")

    @property
    def url(self) -> str:
        """The URL for a client on this machine. With --uds, the client must use that socket."""
        host = LOOPBACK if self.host in ("0.0.0.0", "::") else ports.in_url(self.host)
        address = "localhost" if self.uds else f"{host}:{self.port}"
        return f"{'https' if self.tls.is_on else 'http'}://{address}{self._prefix}"

    @property
    def curl(self) -> str:
        """A command that calls this server once a path is appended to it. It holds no secret."""
        words = ["curl"]
        if self.uds:
            words += ["--unix-socket", shlex.quote(self.uds)]
        if self.tls.is_on:
            words += ["--insecure"]  # the certificate is for a public name, not for this address
        if self.tls.ssl_cert_reqs == 2:
            words += ['--cert "$CLIENT_CERT" --key "$CLIENT_KEY"']
        if self._has_keys:
            words += ['-H "Authorization: Bearer ${VLLM_API_KEY%%,*}"']
        return " ".join([*words, shlex.quote(self.url)])

    def check(self) -> None:
        if not os.environ.get("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", "0").strip().isdecimal():
            raise ConfigError("VLLM_HTTP_TIMEOUT_KEEP_ALIVE must be a whole number of seconds")
        if any(not key.strip() or not key.isprintable() for key in self.api_key):
            raise ConfigError("an API key is empty or holds a control character")
        if self.keys:
            read_keys(Path(self.keys))
        is_guarded = self._has_keys or self.allow_no_key or self.tls.ssl_cert_reqs == 2
        if not (self.uds or self._is_loopback() or is_guarded):
            problem = f"anyone who can reach {self.host} could use the model"
            advice = "Set VLLM_API_KEY, --api-key or --keys, or pass --allow-no-key."
            raise ConfigError(f"{problem}. {advice}")
        self.tls.properties()

    def _is_loopback(self) -> bool:
        try:
            address = self.host if ":" in self.host else socket.gethostbyname(self.host)
            return ipaddress.ip_address(address).is_loopback
        except (OSError, ValueError):
            raise ConfigError(f"--host takes an address or a name, not {self.host!r}") from None

    def properties(self) -> dict[str, object]:
        """The settings of TorchServe and the plugin for all this. Raises if --port is taken."""
        chosen = ports.try_ports(None if self.uds else self.host, self.port, self.grpc_port)
        management, metrics, grpc, grpc_management = chosen
        settings: dict[str, object] = {
            **self._inference_address(),
            "management_address": f"http://{LOOPBACK}:{management}",
            "metrics_address": f"http://{LOOPBACK}:{metrics}",
            "grpc_inference_address": LOOPBACK,
            "grpc_management_address": LOOPBACK,
            "grpc_inference_port": grpc,
            "grpc_management_port": grpc_management,
            "tsvllm_root_path": self._prefix,
            "tsvllm_allowed_hosts": ",".join(self.allowed_hosts),
            "tsvllm_keys_file": self.keys,
            "tsvllm_max_connections": self.max_connections,
            "tsvllm_max_head_bytes": self.h11_max_incomplete_event_size,
            "tsvllm_max_headers": self.h11_max_header_count,
            **self.tls.properties(),
        }
        if self.allowed_origins:
            settings["cors_allowed_origin"] = ",".join(self.allowed_origins)
            settings["cors_allowed_methods"] = ",".join(self.allowed_methods)
            settings["cors_allowed_headers"] = ",".join(self.allowed_headers)
            settings["tsvllm_cors_credentials"] = self.allow_credentials
        return {name: value for name, value in settings.items() if value}

    def _inference_address(self) -> dict[str, object]:
        if self.uds:
            ports.try_socket_file(Path(self.uds))
            return {"inference_address": f"unix:{self.uds}"}
        if ":" in self.host:
            return {"tsvllm_ipv6_host": self.host, "tsvllm_ipv6_port": self.port}
        # Never "https": the plugin adds TLS itself.
        return {"inference_address": f"http://{self.host}:{self.port}"}


def add_flags(add: Any) -> None:
    switch = {"action": argparse.BooleanOptionalAction, "default": None}
    add("--host", help="default 127.0.0.1; any other needs a key; :: is all of IPv6 and IPv4")
    add("--port", help="default 8080; management and metrics take the next two if free")
    add("--uds", metavar="FILE", help="listen on a Unix socket, in place of --host and --port")
    add("--root-path", metavar="PATH", help="a prefix under which the routes answer too")
    add("--grpc-port", help="and the next one; default 7070, or free ports if --port is set")
    add("--api-key", nargs="+", action="extend", metavar="KEY", help="or set VLLM_API_KEY")
    add("--keys", metavar="FILE", help="named keys, as `tsvllm keys` writes them")
    add("--allow-no-key", action="store_const", const=True, help="allow any --host with no key")
    add("--ssl-certfile", metavar="FILE", help="turns TLS on")
    add("--ssl-keyfile", metavar="FILE", help="default: the key in --ssl-certfile")
    add("--ssl-ca-certs", metavar="FILE", help="the authorities of clients' certificates")
    add("--ssl-cert-reqs", metavar="N", help="clients' certificates: 0 no, 1 optional, 2 required")
    add("--ssl-ciphers", metavar="LIST", help="for TLS 1.2, in OpenSSL's format")
    add("--enable-ssl-refresh", **switch, help="read the TLS files again when they change")
    add("--allowed-hosts", nargs="+", metavar="NAME", help="Host names to serve with no key")
    for what in ("origins", "methods", "headers"):
        add(f"--allowed-{what}", nargs="+", metavar="X", help=f"CORS {what}: words, or a JSON list")
    add("--allow-credentials", **switch, help="CORS credentials")
    add("--max-connections", metavar="N", help="default 8192; more get a 503")
    add("--h11-max-incomplete-event-size", metavar="BYTES", help="of the headers; default 65536")
    add("--h11-max-header-count", metavar="N", help="default: as many as fit")


def api_keys(args: argparse.Namespace) -> list[str]:
    return args.api_key or keys.listed(keys.KEYS_VARIABLE)


def from_arguments(args: argparse.Namespace, from_file: dict[str, Any]) -> Listen:
    """A flag wins over a file's option, which wins over the environment."""
    names = {each.name for each in (*fields(Listen), *fields(Tls))}
    given = {"api_key": api_keys(args) or None} | from_file
    given |= {name: value for name, value in vars(args).items() if value is not None}
    values = {n: _convert(n, v) for n, v in given.items() if n in names and v is not None}
    if values.get("uds") and "port" not in values:
        values["port"] = ports.first_free_port()
    tls = Tls(**{f.name: values.pop(f.name) for f in fields(Tls) if f.name in values})
    return Listen(**values, tls=tls)


def _convert(name: str, value: Any) -> Any:
    """A flag has the same type and the same rules as its key in a server's file."""
    if value == "" and name in _OPTIONAL_FILES:
        return None
    result = flag_value(Path.cwd(), name, value)
    if name in _JSON_LISTS and len(result) == 1 and result[0].startswith("["):
        try:  # as `vllm serve` takes them
            result = convert(json.loads(result[0]), FLAGS[name], (name,))
        except ValueError:
            raise ConfigError(f"'{name}' is not a JSON list: {result[0]}") from None
    if name == "host":
        return result.strip("[]") or "0.0.0.0"
    return tuple(result) if isinstance(result, list) else result
