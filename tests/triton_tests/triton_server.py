"""Starts the real Triton that scripts/setup-triton installs."""

import os
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

ROOT = Path(__file__).resolve().parents[2]
TRITON_VENV = Path(os.environ.get("TSVLLM_TRITON_VENV", ROOT / ".venv-triton"))


@dataclass
class Triton:
    url: str
    grpc: str
    log: Path
    process: psutil.Popen

    def processes_of(self, model: str) -> list[psutil.Process]:
        """The Python process of one model, then those that it started."""
        (stub,) = (x for x in self.process.children() if f"/{model}/1/model.py" in x.cmdline()[1])
        return [stub, *stub.children(recursive=True)]


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [x.getsockname()[1] for x in sockets]


@contextmanager
def run_triton(repository: Path, log: Path, *options: str, timeout_s: float = 900):
    server = TRITON_VENV / "bin/tritonserver"
    if not server.exists():
        raise FileNotFoundError(f"{server} is missing; run scripts/setup-triton")
    http, grpc = _free_ports(2)
    command = [server, f"--model-repository={repository}", "--allow-metrics=false", *options]
    command += ["--http-address=127.0.0.1", f"--http-port={http}"]
    command += ["--grpc-address=127.0.0.1", f"--grpc-port={grpc}"]
    with log.open("w") as output:
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT)
    triton = Triton(f"http://127.0.0.1:{http}", f"127.0.0.1:{grpc}", log, process)
    try:
        _wait_until_ready(triton, timeout_s)
        yield triton
    finally:
        _stop(process)


def _wait_until_ready(triton: Triton, timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while triton.process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if httpx.get(f"{triton.url}/v2/health/ready").status_code == 200:
                return
        time.sleep(0.5)
    lines = [x for x in triton.log.read_text(errors="replace").splitlines() if x[:1] not in "|+"]
    raise RuntimeError("Triton did not get ready:\n" + "\n".join(lines[-60:]))


def _stop(process: psutil.Popen) -> None:
    if process.poll() is not None:
        return
    family = [process, *process.children(recursive=True)]
    process.terminate()
    with suppress(psutil.TimeoutExpired):
        process.wait(60)
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
