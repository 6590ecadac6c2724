"""A Hugging Face hub on loopback, which has one folder as the model `org/m`."""

import hashlib
import http.server
import json
import threading
from urllib.parse import urlsplit

COMMIT = "a" * 40


class Hub(http.server.ThreadingHTTPServer):
    """It sends the last byte of the file `stalls` only once `goes_on` is set."""

    def __init__(self, folder, stalls, lists_files=True):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = {file.name: file.read_bytes() for file in folder.iterdir()}
        self.stalls, self.lists_files, self.goes_on = stalls, lists_files, threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.goes_on.set()
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        path, hub = urlsplit(self.path).path, self.server
        listed = [_entry(*each) for each in hub.files.items()]
        if path.startswith("/org/m/resolve/"):
            body = hub.files.get(path.rpartition("/")[2])
        elif path.startswith("/api/models/org/m") and hub.lists_files:
            whole = {"id": "org/m", "sha": COMMIT, "siblings": listed}
            body = json.dumps(listed if "/tree/" in path else whole).encode()
        else:
            body = None
        self.send_response(404 if body is None else 200)
        self.send_header("x-error-code", "EntryNotFound" if body is None else "")
        self.send_header("x-repo-commit", COMMIT)
        self.send_header("etag", hashlib.sha256(body or b"").hexdigest())
        self.send_header("content-length", str(len(body or b"")))
        self.end_headers()
        return body or b""

    def do_GET(self):
        body = self.do_HEAD()
        self.wfile.write(body[:-1])
        if self.path.endswith(self.server.stalls) and "range" not in self.headers:
            self.server.goes_on.wait()
        self.wfile.write(body[-1:])

    def log_message(self, *_):
        pass


def _entry(name, data):
    digest, size = hashlib.sha256(data).hexdigest(), len(data)
    lfs = {"sha256": digest, "oid": digest, "size": size, "pointerSize": 1}
    return {
        "type": "file",
        "path": name,
        "rfilename": name,
        "oid": digest,
        "size": size,
        "lfs": lfs,
    }
