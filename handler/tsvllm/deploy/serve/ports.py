"""Tries the ports and the socket file before TorchServe does, so that an error can name them."""

import errno
import socket
from contextlib import ExitStack, suppress
from pathlib import Path

from tsvllm.errors import TsvllmError

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 8080
_DEFAULT_GRPC_PORT = 7070


def try_ports(host: str | None, port: int, grpc_port: int | None) -> list[int]:
    """Returns the two ports for gRPC. With no host, `port` itself is not needed."""
    with ExitStack() as held:

        def claim(port: int, use: str, host: str = LOOPBACK) -> int:
            try:
                return held.enter_context(_listen(host, port)).getsockname()[1]
            except (OSError, OverflowError) as error:
                raise _cannot_listen(f"{in_url(host)}:{port} ({use})", error) from None

        if host:
            claim(port, "--port", host)
        claim(port + 1, "management, --port plus 1")
        claim(port + 2, "metrics, --port plus 2")
        usual = _DEFAULT_GRPC_PORT if port == DEFAULT_PORT else None
        try:
            if first := grpc_port or usual:
                return [claim(first + offset, "--grpc-port") for offset in (0, 1)]
        except TsvllmError:
            if grpc_port:
                raise
        return [claim(0, "gRPC"), claim(0, "gRPC")]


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
    """For servers on socket files, several of which can run with no --port."""
    for port in range(DEFAULT_PORT, DEFAULT_PORT + 1000, 10):
        with suppress(TsvllmError):
            try_ports(None, port, None)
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
