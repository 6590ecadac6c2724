"""Starts the real Triton that scripts/setup-triton installs."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx

from servers import ROOT, START_TIMEOUT_S, Process, free_ports

TRITON_VENV = Path(os.environ.get("TSVLLM_TRITON_VENV", ROOT / ".venv-triton"))


class Triton(Process):
    """`tritonserver` on the repository in `folder`."""

    def __init__(self, folder):
        server = TRITON_VENV / "bin/tritonserver"
        assert server.exists(), f"{server} is missing; run scripts/setup-triton"
        port = free_ports(2)
        self.grpc = f"127.0.0.1:{port + 1}"
        command = [server, f"--model-repository={folder / 'repository'}", "--allow-metrics=false"]
        command += ["--http-address=127.0.0.1", f"--http-port={port}"]
        command += ["--grpc-address=127.0.0.1", f"--grpc-port={port + 1}"]
        command += ["--model-control-mode=explicit", "--load-model=*"]
        command += ["--exit-timeout-secs=150"]  # a busy machine may need more than the default 30
        super().__init__(command, folder, port)

    def health(self):
        try:
            # On a connection of its own: Triton does not stop while one is open.
            return httpx.get(f"{self.url}/v2/health/ready", timeout=10).status_code
        except httpx.TransportError:
            return None

    def load_again(self, model):
        url = f"{self.url}/v2/repository/models/{model}"
        httpx.post(f"{url}/load", timeout=START_TIMEOUT_S).raise_for_status()

    def __exit__(self, *details):
        # Killed in mid-exit, Triton would leave its shared memory behind.
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(90)
        super().__exit__(*details)
