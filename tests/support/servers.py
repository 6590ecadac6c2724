"""Starts real servers for the tests, and looks at their processes."""

import itertools
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import openai
import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tsvllm.measure.servers.usage import ProcessTree

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
# Only a failing test waits this long, so neither may come near what a slow, busy machine takes.
PATIENCE_S = 180
START_TIMEOUT_S = 900
# One engine process with one thread: it starts sooner, and many can share two cores.
LEAN = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "TORCH_COMPILE_DISABLE": "1",  # or the first logprobs would wait for a C++ compiler
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_WORKER_MULTIPROC_METHOD": None,  # a test that has imported vLLM has set it
    "TSVLLM_TEST_HIDE": "av scipy",  # for quick_start/sitecustomize.py: no audio extra
}
AUDIO = {"TSVLLM_TEST_HIDE": ""}
SMALL_CACHE = {"kv_cache_memory_bytes": 256 * 1024**2, "gpu_memory_utilization": 0.05}


def wait_for(condition, timeout_s=PATIENCE_S, what=None):
    """Returns the first true value."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < timeout_s, what() if what else "gave up waiting"
        time.sleep(0.05 if waited < 5 else 0.3)  # a long wait is for a start, which needs the CPU
    return value


def _port_blocks():
    """A server binds its ports late, so pytest's workers share no block and repeat none soon."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    blocks = range(10000, 20000, 10)[worker::workers]  # below the ports that clients are given
    return itertools.cycle(random.SystemRandom().sample(blocks, len(blocks)))


_PORT_BLOCKS = _port_blocks()


def free_ports(count=5):
    """The first of `count` free ports in a row."""
    for first in _PORT_BLOCKS:
        with suppress(OSError):
            for port in range(first, first + count):
                socket.create_server(("127.0.0.1", port)).close()
            return first


def write_config(path, model, name="tiny", top=None, handler=None, **engine):
    options = {"model": str(model), "served_model_name": name, "dtype": "float32"}
    handler = {"vllm_engine_config": options | SMALL_CACHE | engine} | (handler or {})
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.safe_dump((top or {}) | {"handler": handler}))
    return path


def environment(changes):
    """Ours, made lean. A change to None unsets the variable."""
    return {k: v for k, v in (os.environ | LEAN | (changes or {})).items() if v is not None}


def tsvllm(*words, env=None, **options):
    command = [BIN / "tsvllm", *map(str, words)]
    return subprocess.run(
        command, env=environment(env), capture_output=True, text=True, check=False, **options
    )


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def assert_all_end(processes):
    wait_for(lambda: not any(map(alive, processes)), what=lambda: list(filter(alive, processes)))


def assert_sigkill_leaves_no_orphan(server, victim):
    """This ends the server, so it closes tests that have one of their own, and saves a start."""
    family = server.family()
    victim.kill()
    assert_all_end(family)
    assert server.process.wait(PATIENCE_S) != 0


def events(response):
    """The `data` of each event of a stream, parsed unless it is [DONE]."""
    for line in response.iter_lines():
        if line.startswith("data: "):
            yield "[DONE]" if line == "data: [DONE]" else json.loads(line[6:])


def endless(**fields):
    """A completion that outlasts the rest of its test."""
    return {"prompt": "Once", "max_tokens": 30000, "ignore_eos": True, "temperature": 0} | fields


class Endpoint:
    """Anything that speaks the OpenAI API at `url`."""

    def __init__(self, url, key=None, verify=True):
        self.url, self.key = url, key
        self.auth = {"authorization": f"Bearer {key}"} if key else {}
        limits = httpx.Limits(max_connections=None)
        self.http = httpx.Client(
            base_url=url, headers=self.auth, timeout=PATIENCE_S, verify=verify, limits=limits
        )

    @property
    def openai(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key or "none", max_retries=0)

    def get(self, path, **options):
        return self.http.get(self.url + path, **options)

    def post(self, path, body=None, **options):
        return self.http.post(self.url + path, json=body, **options)

    def stream(self, path, body):
        return self.http.stream("POST", self.url + path, json=body | {"stream": True})

    def complete(self, **fields):
        body = {"prompt": "Once", "max_tokens": 4, "temperature": 0} | fields
        return self.post("/v1/completions", body)

    def health(self):
        try:
            return self.get("/health", timeout=10).status_code
        except httpx.TransportError:
            return None

    def samples(self, prefix=""):
        """The parser is slow, so it is given only the lines that are wanted."""
        lines = [x for x in self.get("/metrics").text.split("\n") if x.startswith(prefix)]
        families = text_string_to_metric_families("\n".join(lines))
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        return sum(
            sample.value
            for sample in self.samples(name)
            if sample.name == name and labels.items() <= sample.labels.items()
        )


class Process(Endpoint):
    """A server that is our child, as a context manager that ends it."""

    def __init__(self, command, folder, port, env=None, key=None, scheme="http", verify=True):
        super().__init__(f"{scheme}://127.0.0.1:{port}", key, verify)
        self.port, self.folder = port, folder
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "output.txt").open("w") as output:
            self.process = subprocess.Popen(
                list(map(str, command)),
                cwd=folder,
                env=environment(env),
                stdout=output,
                stderr=output,
            )

    @property
    def output(self):
        return (self.folder / "output.txt").read_text()

    def wait_ready(self):
        def ready():
            assert self.process.poll() is None, self.output[-3000:]
            return self.health() == 200

        wait_for(ready, START_TIMEOUT_S, lambda: self.output[-3000:])
        return self

    def family(self):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self.process.pid).children(recursive=True)
        return []

    def cpu_s(self):
        return sum(ProcessTree(psutil.Process(self.process.pid), "").cpu_seconds().values())

    def memory_mb(self):
        return round(sum(ProcessTree(psutil.Process(self.process.pid), "").memory_mb().values()))

    def named(self, fragment):
        found = []
        for process in self.family():
            with suppress(psutil.Error):
                found += [process] if fragment in " ".join(process.cmdline()) else []
        return found

    @property
    def engines(self):
        return self.named("VLLM::EngineCore")

    @property
    def engine(self):
        [engine] = self.engines
        return engine

    @property
    def worker(self):
        [worker] = self.workers
        return worker

    @property
    def workers(self):
        """A worker leads a process group, which its stand-in and its children do not."""
        found = []
        for process in self.named("model_service_worker.py"):
            with suppress(ProcessLookupError):
                found += [process] if os.getpgid(process.pid) == process.pid else []
        return found

    def __enter__(self):
        return self

    def __exit__(self, *_):
        family = self.family() if self.process.poll() is None else []
        self.process.send_signal(signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        self.process.kill()
        self.process.wait()
        for process in family:
            with suppress(psutil.Error):
                process.kill()
        self.http.close()


class Server(Process):
    """`tsvllm serve`."""

    def __init__(self, folder, *arguments, command=(BIN / "tsvllm", "serve"), **options):
        port = free_ports()
        self.config, self.state, self.grpc_port = arguments[0], folder / "state", port + 3
        words = [*arguments, "--port", port, "--grpc-port", port + 3, "--state-dir", self.state]
        super().__init__([*command, *words], folder, port, **options)
        self.admin = Endpoint(f"http://127.0.0.1:{port + 1}", self.key)

    @property
    def log(self):
        return (self.state / "logs" / "tsvllm.log").read_text()

    def status(self):
        return self.admin.get("/tsvllm/status").json()

    def describe(self, name):
        return self.admin.get(f"/models/{name}?customized=true").json()[0]["customizedMetadata"]


_PEER = """
import runpy, sys
from pathlib import Path
from tsvllm.config import load_config
from tsvllm.engine.options import vllm_args
sys.argv[1:2] = vllm_args.command_line(load_config(Path(sys.argv[1])))
runpy.run_module("vllm.entrypoints.launchers.api_server.entry", run_name="__main__")
"""


class Peer(Process):
    """`vllm serve` on the same config."""

    def __init__(self, folder, config, env=None):
        port = free_ports(1)
        command = [sys.executable, "-c", _PEER, config, "--host", "127.0.0.1", "--port", port]
        super().__init__(command, folder, port, env)


_FOLLOWER = """
import sys
from pathlib import Path
from tsvllm.config import load_config
from tsvllm.engine.options import vllm_args
from vllm.entrypoints.cli.serve import run_headless
args = vllm_args.parse(load_config(Path(sys.argv[1]), {"node_rank": 1}))
args.headless, args.api_server_count = True, 0
run_headless(args)
"""


class Follower(Process):
    """`vllm serve --headless --node-rank 1`. That command itself fails in the CPU build."""

    def __init__(self, folder, config, env):
        super().__init__([sys.executable, "-c", _FOLLOWER, config], folder, 0, env)


class Stock(Process):
    """`torchserve --start`, run in `folder`, on ports of its own."""

    def __init__(self, folder, *flags, properties="", env=None, prefix="", key=None):
        port = free_ports()
        self.grpc_port = port + 3
        folder.mkdir(parents=True, exist_ok=True)
        ports = [
            f"{name}_address=http://127.0.0.1:{port + offset}"
            for offset, name in enumerate(["inference", "management", "metrics"])
        ]
        ports += [f"grpc_inference_port={port + 3}", f"grpc_management_port={port + 4}"]
        (folder / "config.properties").write_text("\n".join([properties, *ports]))
        # The pid file and the sockets need a folder of their own, with a short path.
        self.temp = tempfile.TemporaryDirectory()
        self.env = {"TMPDIR": self.temp.name, "TEMP": self.temp.name} | (env or {})
        command = [BIN / "torchserve", "--start", "--foreground", *flags]
        super().__init__(command, folder, port, self.env, key)
        self.root, self.url = self.url, self.url + prefix
        self.admin = Endpoint(f"http://127.0.0.1:{port + 1}")

    def stop(self):
        command = [BIN / "torchserve", "--stop"]
        subprocess.run(command, cwd=self.folder, env=os.environ | self.env, check=True)


def connect(server, body, path="/v1/completions", receive_buffer=None, held_back=0):
    """Sends a request on a bare socket, but for `held_back` bytes, and leaves the reply unread."""
    data = json.dumps(body).encode()
    client = socket.socket()
    if receive_buffer:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    client.settimeout(PATIENCE_S)
    client.connect(("127.0.0.1", server.port))
    if tls := getattr(server, "tls", None):
        client = tls.wrap_socket(client, server_hostname="127.0.0.1")
    headers = server.auth | {"host": "x", "content-length": len(data)}
    head = [f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
    client.sendall("\r\n".join([*head, "", ""]).encode() + data[: len(data) - held_back])
    return client


def wait_for_metric(server, name, value):
    wait_for(lambda: server.metric(name) == value, what=lambda: (name, server.metric(name)))


@contextmanager
def dropping_endless_requests(server):
    """The engine must be idle afterwards, and not because an endless request ran to its end."""

    def idle():
        server.complete(max_tokens=1)  # vLLM's gauges move only with a step
        return not any(server.metric(f"vllm:num_requests_{s}") for s in ("running", "waiting"))

    before = server.metric("vllm:request_generation_tokens_sum")
    yield
    wait_for_metric(server, "tsvllm_in_flight", 0)
    wait_for(idle)
    assert server.metric("vllm:request_generation_tokens_sum") < before + endless()["max_tokens"]


@contextmanager
def in_use(server):
    """Two clients, of which no request may fail. Yields how each of their replies began."""
    finished = threading.Event()

    def client(texts):
        last = False
        while not last:
            last = finished.wait(0.5)  # one request surely begins after the change
            with server.stream("/v1/completions", endless(model="tiny", max_tokens=50)) as reply:
                *chunks, done = events(reply)
            assert (reply.status_code, done) == (200, "[DONE]")
            texts.append(chunks[0]["choices"][0]["text"][:2])

    seen = [], []
    with ThreadPoolExecutor(2) as pool:
        clients = [pool.submit(client, texts) for texts in seen]
        try:
            yield seen
        finally:
            finished.set()
        for each in clients:
            each.result()
