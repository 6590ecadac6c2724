"""A Ray cluster whose machines are namespaces of this one, on a network with no way out.

It needs `ip`, and the right to make namespaces. Without root, run the tests under `unshare -Urn`.
"""

import ctypes
import os
import secrets
import shlex
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from servers import BIN, START_TIMEOUT_S, alive, environment, wait_for

HEAD_IP = "10.77.0.1"
ADDRESS = f"{HEAD_IP}:6379"
GIB = 1024**3
_APART = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
_NEW_NETWORK = 0x40000000
_LIBC = ctypes.CDLL(None, use_errno=True)


def ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


@contextmanager
def own_network():
    """Moves this thread, and whatever it starts, to a new network that has only a bridge."""
    with Path("/proc/thread-self/ns/net").open() as usual:
        assert _LIBC.unshare(_NEW_NETWORK) == 0, os.strerror(ctypes.get_errno())
        try:
            ip(
                "link set lo up",
                "link add hub type bridge",
                "link set hub address 02:00:00:00:00:01",
            )
            ip(f"addr add {HEAD_IP}/24 dev hub", "link set hub up")
            yield
        finally:
            assert _LIBC.setns(usual.fileno(), _NEW_NETWORK) == 0


class Machine:
    """Its own network, name, mounts and processes. Killing the first process ends them all."""

    def __init__(self, cluster, name, number, flags, hidden=None, env=None):
        self.name, self.ip = name, f"10.77.0.{number}"
        self._link, self._output = f"to{number}", cluster.folder / f"{name}.txt"
        is_head = self.ip == HEAD_IP
        ray = [BIN / "ray", "start", "--block", "--disable-usage-stats", "--num-cpus=0", *flags]
        ray += [f"--node-ip-address={self.ip}", "--object-store-memory=80000000"]
        # The head shares our processes, since Ray follows a driver by its id.
        apart, steps = ([], []) if is_head else (_APART, self._set_up(cluster.folder, hidden))
        steps += [f"exec {shlex.join(map(str, ray))}"]
        own = {"VLLM_HOST_IP": self.ip, "GLOO_SOCKET_IFNAME": "lo"}
        with self._output.open("w") as output:
            self._process = psutil.Popen(
                [*apart, "sh", "-ec", "\n".join(steps)],
                env=environment(cluster.env | own | (env or {})),
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
            )
        if not is_head:
            wait_for(self._process.children)
            ip(f"link add {self._link} type veth peer name eth0 netns {self._process.pid}")
            ip(f"link set {self._link} master hub up")
            self._process.stdin.write(b"\n")
        self._process.stdin.close()

    def _set_up(self, folder, hidden):
        (folder / self.name).mkdir()
        (folder / f"{self.name}.hosts").write_text(f"127.0.0.1 localhost\n{self.ip} {self.name}\n")
        return [
            "read linked",
            f"hostname {self.name}",
            f"ip addr add {self.ip}/24 dev eth0; ip link set eth0 up; ip link set lo up",
            f"mount --bind {folder / self.name}.hosts /etc/hosts",
            f"mount --bind {folder / self.name} {folder}",
            *([f"mount -t tmpfs none {shlex.quote(str(hidden))}"] if hidden else []),
        ]

    def wait_until_joined(self):
        def has_joined():
            assert self._process.poll() is None, self._output.read_text()
            return "Ray runtime started" in self._output.read_text()

        wait_for(has_joined, START_TIMEOUT_S, self._output.read_text)
        return self

    def processes(self):
        with suppress(psutil.NoSuchProcess):
            return [self._process, *self._process.children(recursive=True)]
        return []

    @property
    def engines(self):
        found = []
        for process in filter(alive, self.processes()):
            with suppress(psutil.Error):
                found += [process] if "VLLM::EngineCore" in " ".join(process.cmdline()) else []
        return found

    def _signal_all(self, action):
        for process in self.processes():
            with suppress(psutil.Error):
                getattr(process, action)()

    def kill(self):
        self._signal_all("kill")
        self._process.wait()

    def freeze(self):
        self._signal_all("suspend")

    def thaw(self):
        self._signal_all("resume")

    def cut_off(self):
        ip(f"link set {self._link} nomaster")  # packets vanish, and neither end sees a link go down

    def reconnect(self):
        ip(f"link set {self._link} master hub")


class Cluster(ExitStack):
    """Inside the `with`, we are on the head, which has no room for an engine."""

    def __enter__(self):
        # Ray's sockets need a short path.
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="ray")))
        self.env = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_TMPDIR": str(self.folder),
            "RAY_memory_monitor_refresh_ms": "0",  # it would judge by the memory of other tests
            "PYTHONUNBUFFERED": "1",
            "VLLM_HOST_IP": HEAD_IP,
        }
        self.machines = {}
        self.enter_context(own_network())
        flags = ["--head", "--include-dashboard=false", "--memory=1"]
        self.head = Machine(self, "head", 1, flags)
        self.callback(self.head.kill)
        try:
            self.head.wait_until_joined()
        except BaseException:
            self.close()
            raise
        return self

    def add(self, *flags, engines=1, **options):
        """Starts a machine with room for so many engines of the tiny model."""
        number = len(self.machines) + 2
        flags = [f"--address={ADDRESS}", f"--memory={int(engines * 1.5 * GIB)}", *flags]
        machine = Machine(self, f"machine{number}", number, flags, **options)
        self.machines[machine.name] = machine
        self.callback(machine.kill)
        return machine
