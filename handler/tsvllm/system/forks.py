"""A fork server: a process that has done the slow imports, and runs each call in a fork of itself.

A request is one datagram with open files in it. Whoever asks for a fork holds one end of a pipe,
and the kernel kills the fork when that end closes, so no SIGKILL leaves an orphan.
This module uses the standard library alone, since a worker's stand-in must start at once.
"""

import fcntl
import os
import pickle
import pkgutil
import select
import signal
import socket
import stat
import struct
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import IO, Any, NoReturn

_NUMBER = struct.Struct("i")
_MAX_FILES = 250  # what the kernel takes in one message


class NoFork(Exception):
    """The fork server is gone, or did not answer in time."""


class Fork:
    """Runs `function`, named as "module:name", with `arguments` and then a list of `files`.

    The fork writes to `output`, or else where we do. Its exit code is what the function returns.
    """

    def __init__(
        self,
        server: socket.socket,
        function: str,
        *arguments: Any,
        files: Sequence[int] = (),
        output: int | None = None,
        timeout_s: float | None = None,
    ) -> None:
        self._exit_code: int | None = None
        self._connection, theirs = socket.socketpair()
        watched, held = os.pipe()
        self._lifeline = os.fdopen(held, "wb", buffering=0)
        try:
            with theirs, os.fdopen(watched, "rb", buffering=0):
                sent = [theirs.fileno(), watched, output or 1, output or 2, *files]
                socket.send_fds(server, [b"f"], sent)
            self._connection.settimeout(timeout_s)
            self._connection.sendall(pickle.dumps((function, arguments)))
            if (pid := self._read_number()) is None:
                raise ConnectionError("it has ended")
        except OSError as error:
            self.close()
            raise NoFork(f"the fork server did not answer: {error}") from error
        self.pid = pid

    def fileno(self) -> int:
        """Readable once the fork has ended."""
        return self._connection.fileno()

    def exit_code(self, timeout_s: float | None = None) -> int | None:
        """None while it runs. A fork that outlived its server counts as killed when it ends."""
        if self._exit_code is None and _is_readable(self.fileno(), timeout_s):
            # Only a peek, so that the connection stays readable for all who wait on it.
            code = self._read_number(socket.MSG_PEEK)
            self._exit_code = -signal.SIGKILL if code is None else code
        return self._exit_code

    def close(self) -> None:
        """Kills the fork, if it still runs."""
        self._lifeline.close()
        self._connection.close()

    def _read_number(self, flags: int = 0) -> int | None:
        data = self._connection.recv(_NUMBER.size, flags)
        return _NUMBER.unpack(data)[0] if data else None


def fork_a_server() -> socket.socket:
    """Makes a fork server of this process as it is now, and returns the socket to it.

    The server ends when we do. Call this only while no other thread may hold a lock.
    """
    ours, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
    watched, _ = os.pipe()  # we keep the other end open for as long as we live

    def become_server() -> NoReturn:
        _let_go_of_pipes_and_sockets(keep={theirs.fileno(), watched})
        die_with_writer(watched)
        serve(theirs)

    _fork(become_server)
    theirs.close()
    os.close(watched)
    return ours


def serve(requests: socket.socket) -> NoReturn:
    connections: dict[int, socket.socket] = {}
    signals, wake_up = socket.socketpair()
    wake_up.setblocking(False)
    signal.set_wakeup_fd(wake_up.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    poll = select.poll()
    for each in (requests, signals):
        poll.register(each, select.POLLIN)
    while True:
        if signals.fileno() in dict(poll.poll()):
            signals.recv(4096)
            _tell_exit_codes(connections)
            continue
        _, (first, *files), _, _ = socket.recv_fds(requests, 1, _MAX_FILES)
        connection = socket.socket(fileno=first)
        others = [requests, signals, wake_up, *connections.values()]
        connections[_fork(partial(_answer, connection, files, others))] = connection
        for file in files:
            os.close(file)


def _tell_exit_codes(connections: dict[int, socket.socket]) -> None:
    for pid in list(connections):
        has_ended, status = os.waitpid(pid, os.WNOHANG)
        if has_ended:
            with connections.pop(pid) as connection, suppress(OSError):
                connection.send(_NUMBER.pack(os.waitstatus_to_exitcode(status)))


def _answer(connection: socket.socket, files: list[int], others: list[socket.socket]) -> int:
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for each in others:
        each.close()
    for file in (connection.fileno(), *files):
        os.set_inheritable(file, False)
    die_with_writer(files.pop(0))
    for number in (1, 2):
        os.dup2(files[0], number)
        os.close(files.pop(0))
    with connection.makefile("rb") as request:
        function, arguments = pickle.load(request)
    connection.send(_NUMBER.pack(os.getpid()))
    return pkgutil.resolve_name(function)(*arguments, files)


def die_with_writer(pipe: int) -> None:
    """Has the kernel kill this process, even a frozen one, when the pipe's other end closes."""
    fcntl.fcntl(pipe, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
    if _is_readable(pipe, 0):
        os._exit(1)


def _fork(function: Callable[[], int | None]) -> int:
    _flush()
    if pid := os.fork():
        return pid
    code: object = 1
    try:
        code = function()
    except SystemExit as asked:
        code = asked.code
    except BaseException:
        traceback.print_exc()
    finally:
        _flush()
        os._exit(code if isinstance(code, int) else int(code is not None))


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()


def _let_go_of_pipes_and_sockets(keep: set[int]) -> None:
    """Replaces each inherited pipe and socket with /dev/null.

    Their other ends must see them close when our parent ends. The descriptors are not just closed,
    since Python objects still own those numbers.
    """
    nothing = os.open(os.devnull, os.O_RDWR)
    for file in set(map(int, os.listdir("/proc/self/fd"))) - keep:  # noqa: PTH208
        with suppress(OSError):
            if stat.S_IFMT(os.fstat(file).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK):
                os.dup2(nothing, file, inheritable=file <= 2)
    os.close(nothing)


def _is_readable(file: int, timeout_s: float | None) -> bool:
    poll = select.poll()  # `select` cannot take a file whose number is over 1023
    poll.register(file, select.POLLIN)
    return bool(poll.poll(None if timeout_s is None else max(timeout_s, 0) * 1000))


def call(server: socket.socket, pickled: bytes, output: int | None = None) -> Any:
    """Runs a pickled function in a fork. Returns its result, or raises its exception."""
    ours, theirs = socket.socketpair()
    with ours, ours.makefile("rb") as answer:
        with theirs:
            fork = Fork(
                server, f"{__name__}:write_outcome", pickled, files=[theirs.fileno()], output=output
            )
        with closing(fork):
            if not answer.peek(1):
                raise ChildProcessError(f"the process ended with code {fork.exit_code()}")
            return read_outcome(answer)


def read_outcome(answer: IO[bytes]) -> Any:
    """Returns the result that `write_outcome` wrote, or raises the exception."""
    result, error = pickle.load(answer)
    if error:
        raise error
    return result


def write_outcome(pickled: bytes, files: list[int]) -> None:
    outcome: tuple[Any, Exception | None]
    try:
        outcome = pickle.loads(pickled)(), None
    except Exception as error:
        outcome = None, error
    with os.fdopen(files[0], "wb") as answer:
        answer.write(pickle.dumps(outcome))
