"""Moves vLLM's sockets between a worker and its engine onto the network, closed to strangers.

vLLM takes the engine for a local one, and names Unix sockets. Each becomes a TCP port that speaks
ZeroMQ's CURVE, with a key made for this engine. Only a peer that knows the key can connect, and the
key reaches the engine through Ray alone.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import zmq


@dataclass
class Routes:
    key: bytes
    # The port for each address by which vLLM may name a socket.
    ports: dict[str, str] = field(default_factory=dict)


@contextmanager
def listening_on(ip: str) -> Iterator[Routes]:
    """In the worker, turns each Unix socket that this thread binds into a TCP port."""
    key, secret = zmq.curve_keypair()
    routes, thread, bind = Routes(key), threading.current_thread(), zmq.Socket.bind

    def bind_port(socket: Any, address: str) -> Any:
        if threading.current_thread() is not thread or not address.startswith("ipc://"):
            return bind(socket, address)
        socket.curve_secretkey, socket.curve_server, socket.ipv6 = secret, True, ":" in ip
        bound = bind(socket, f"tcp://[{ip}]:0" if ":" in ip else f"tcp://{ip}:0")
        port = socket.last_endpoint.decode()
        routes.ports |= {address: port, port: port}
        return bound

    with mock.patch.object(zmq.Socket, "bind", bind_port):
        yield routes


def follow(routes: Routes) -> None:
    """Makes the engine connect to the worker's TCP ports in place of its Unix sockets."""
    connect = zmq.Socket.connect

    def connect_to_port(socket: Any, address: str) -> Any:
        if port := routes.ports.get(address):
            socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
            socket.curve_serverkey, socket.ipv6 = routes.key, "[" in port
        return connect(socket, port or address)

    zmq.Socket.connect = connect_to_port  # type: ignore[assignment]
