"""The progress of a download, made by the hub's real client from a hub of our own."""

import hashlib
import http.server
import json
import os
import re
import subprocess
import sys
import threading

import huggingface_hub
import pytest

from servers import wait_for
from tsvllm.config import Config
from tsvllm.worker.download import Download

MB = 1_000_000
FILES = {
    "model-1-of-2.safetensors": b"1" * 10 * MB,
    "model-2-of-2.safetensors": b"2" * 30 * MB,
    "another-format.bin": b"3" * MB,
}
FETCH = """
from huggingface_hub import hf_hub_download
for shard in "12":
    hf_hub_download("org/m", f"model-{shard}-of-2.safetensors")
"""


class Hub(http.server.BaseHTTPRequestHandler):
    """It sends 20 MB of a file, and the rest once `goes_on` is set."""

    def do_HEAD(self):
        data = FILES[self.path.rpartition("/")[2]]
        self._head(len(data), etag=hashlib.sha256(data).hexdigest(), x_repo_commit="a" * 40)
        return data

    def do_GET(self):
        if "/resolve/" in self.path:
            data = self.do_HEAD()
            self.wfile.write(data[: 20 * MB])
            if data[20 * MB :]:
                self.server.goes_on.wait()
                self.wfile.write(data[20 * MB :])
        elif self.server.lists_files:
            body = json.dumps({"id": "org/m", "siblings": list(map(_entry, FILES))}).encode()
            self._head(len(body))
            self.wfile.write(body)
        else:
            self.send_error(404)

    def _head(self, length, **headers):
        self.send_response(200)
        for name, value in (headers | {"content-length": length}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()


def _entry(name):
    digest = hashlib.sha256(FILES[name]).hexdigest()
    return {
        "rfilename": name,
        "lfs": {"sha256": digest, "size": len(FILES[name]), "pointerSize": 1},
    }


@pytest.mark.parametrize(
    ("lists_files", "shown"), [(True, r"█{10,15}░+ [23]\d of 40 MB"), (False, r"[23]\d MB")]
)
def test_a_download_shows_its_bytes_until_it_ends(tmp_path, monkeypatch, lists_files, shown):
    blobs = tmp_path / "models--org--m" / "blobs"
    blobs.mkdir(parents=True)
    (blobs / "abandoned.incomplete").write_bytes(b"x" * 20 * MB)
    os.utime(blobs / "abandoned.incomplete", (0, 0))
    download = Download(Config({"model": "org/m", "download_dir": str(tmp_path)}))

    def progress():
        download.update()
        return download.progress

    assert not progress()
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.goes_on, hub.lists_files = threading.Event(), lists_files
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setattr(huggingface_hub, "model_info", huggingface_hub.HfApi(url).model_info)
        env = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
        with subprocess.Popen([sys.executable, "-c", FETCH], env=env) as fetching:
            try:
                wait_for(
                    lambda: re.fullmatch(f"downloading org/m: {shown}", progress()), what=progress
                )
            finally:
                hub.goes_on.set()
        hub.shutdown()
    assert (fetching.returncode, progress()) == (0, "")
