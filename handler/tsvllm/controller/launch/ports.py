"""Tries the ports and the socket file before TorchServe does, so that an error can name them."""

import errno
import re
import socket
from contextlib import ExitStack, suppress
from pathlib import Path

from tsvllm.errors import TsvllmError

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 8080
_DEFAULT_GRPC_PORT = 7070
_MARKER = "tsvllm-{}-is-managed-on-"


def try_ports(host: str | None, port: int, grpc_port: int | None) -> tuple[int, ...]:
    """Chooses the ports for management, metrics, gRPC and gRPC's management, in that order.

    One that the user named must be free, and any other may move.
    The host is None for a server on a Unix socket, which does not listen on `port` itself.
    """
    with ExitStack() as held:

        def claim(port: int, use: str = "any free port", host: str = LOOPBACK) -> int:
            try:
                return held.enter_context(_listen(host, port)).getsockname()[1]
            except (OSError, OverflowError) as error:
                raise _cannot_listen(f"{in_url(host)}:{port} ({use})", error) from None

        def claim_if_free(port: int) -> int:
            with suppress(TsvllmError):
                return claim(port)
            return claim(0)

        if host:
            claim(port, "--port", host)
        grpc = [claim(grpc_port + offset, "--grpc-port") for offset in (0, 1)] if grpc_port else []
        http = claim_if_free(port + 1), claim_if_free(port + 2)
        usual = (_DEFAULT_GRPC_PORT, _DEFAULT_GRPC_PORT + 1) if port == DEFAULT_PORT else (0, 0)
        return *http, *(grpc or map(claim_if_free, usual))


def publish_management_port(port: int, management: int) -> socket.socket:
    """Lets `find_management_port` find the port, until the result is closed or this process ends.

    The port is in the name of an abstract socket, which unlike a file cannot outlast a kill.
    """
    marker = socket.socket(socket.AF_UNIX)
    if management != port + 1:
        marker.bind(f"\0{_MARKER.format(port)}{management}")
    return marker


def find_management_port(port: int) -> int:
    names = Path("/proc/net/unix").read_text(errors="replace")
    found = re.search(rf"@{_MARKER.format(port)}(\d+)$", names, re.MULTILINE)
    return int(found[1]) if found else port + 1


def try_socket_file(path: Path) -> None:
    """Removes a socket that a killed server left. TorchServe would remove any file unasked."""
    try:
        if path.is_socket():
            with socket.socket(socket.AF_UNIX) as client:
                if client.connect_ex(str(path)) == errno.ECONNREFUSED:
                    path.unlink()
        with socket.socket(socket.AF_UNIX) as server:
            server.bind(str(path))
        path.unlink()
    except OSError as error:
        raise _cannot_listen(f"{path} (--uds)", error) from None


def first_free_port() -> int:
    """Picks a port for a server on a Unix socket, so that several can run with no --port."""
    for port in range(DEFAULT_PORT, DEFAULT_PORT + 1000, 10):
        if try_ports(None, port, None)[:2] == (port + 1, port + 2):
            return port
    return DEFAULT_PORT


def in_url(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    both = host == "::" and socket.has_dualstack_ipv6()
    return socket.create_server((host, port), family=family, dualstack_ipv6=both)


def _cannot_listen(where: str, error: Exception) -> TsvllmError:
    reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
    return TsvllmError(f"cannot listen on {where}: {reason}")
