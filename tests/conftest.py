import http.server
import os
import signal
import threading
from pathlib import Path

import pytest

from models import make_tiny_model
from servers import Server, write_config


def pytest_configure():
    # Under nohup or in the background these are ignored, and each server would inherit that.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    folders = [str(Path(__file__).parent / "support" / "quick_start"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")  # fewer faults in each import


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return make_tiny_model(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def long_model(tmp_path_factory):
    """The tiny model with room for a request that outlasts a test."""
    return make_tiny_model(tmp_path_factory.mktemp("models") / "long", max_length=32768)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, long_model):
    folder = tmp_path_factory.mktemp("tiny")
    with Server(folder, write_config(folder / "tiny.yaml", long_model)) as server:
        yield server.wait_ready()


@pytest.fixture
def website():
    """A server of our own that notes each visit."""
    visits = []

    class Note(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            visits.append(self.path)
            self.send_error(404)

        do_CONNECT = do_POST = do_GET  # so that it notes what is sent to it as a proxy, too

    with http.server.HTTPServer(("127.0.0.1", 0), Note) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{site.server_port}", visits
        site.shutdown()
