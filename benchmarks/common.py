"""What the benchmarks share: their options, their model, and the one way that they start servers.

Each takes `--config FILE`, whose servers run as a user's would. Without it, the model is the
tests' one-layer Llama, and each engine has one thread.
"""

import argparse
import inspect
import json
import re
import shutil
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from models import make_tiny_model
from servers import LEAN, START_TIMEOUT_S, Peer, Server, write_config
from tsvllm.config import dump_config, load_config
from tsvllm.measure.interrupts import stops_as_interrupts

CHAT = "/v1/chat/completions"


class Lab(ExitStack):
    """A model's config, a scratch folder, and the servers, which end when the lab does."""

    def __init__(self, folder, file):
        super().__init__()
        self.folder, self.is_tiny = folder, not file
        self.env = dict.fromkeys(LEAN) if file else {}
        if not file:
            model = make_tiny_model(folder / "model", max_length=32768)
            file = write_config(folder / "tiny.yaml", model)
        self.config = load_config(Path(file)).with_full_paths()

    def serve(self, *configs, flags=(), env=None, key=None):
        """Starts `tsvllm serve`, and waits until it is ready. A second call finds its state."""
        folder = self.folder / re.sub(r"\W+", "-", " ".join(["tsvllm", *map(str, flags)]))
        files = [write(folder, config) for config in configs or [self.config]]
        command, env = (sys.executable, "-m", "tsvllm", "serve"), self.env | (env or {})
        return self._ready(Server(folder, *files, *flags, command=command, env=env, key=key))

    def vllm_serve(self, config=None):
        folder = self.folder / "vllm"
        return self._ready(Peer(folder, write(folder, config or self.config), self.env))

    def _ready(self, server):
        self.enter_context(server).http.timeout = START_TIMEOUT_S
        return server.wait_ready()


def write(folder, config):
    folder.mkdir(exist_ok=True)
    (file := folder / f"{config.name}.yaml").write_text(dump_config(config))
    return file


def seconds_of(function, *arguments, **options):
    began = time.monotonic()
    function(*arguments, **options)
    return time.monotonic() - began


def submit_batch(server, bodies, url=CHAT):
    """Returns the batch's id. Each line's `custom_id` is its number."""
    file = server.openai.files.create(file=batch_file(bodies, url).encode(), purpose="batch")
    options = {"endpoint": url, "completion_window": "24h"}
    return server.openai.batches.create(input_file_id=file.id, **options).id


def batch_file(bodies, url=CHAT):
    line = {"method": "POST", "url": url}
    return "\n".join(
        json.dumps(line | {"custom_id": str(n), "body": b}) for n, b in enumerate(bodies)
    )


@stops_as_interrupts()
def run(main):
    """Calls `main` with a lab. Its other parameters are the program's options."""
    about = sys.modules[main.__module__].__doc__
    parser = argparse.ArgumentParser(epilog=about, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--config", help="default: the tests' one-layer model")
    for name, option in list(inspect.signature(main).parameters.items())[1:]:
        kind = (
            {"action": "store_true"} if option.default is False else {"type": type(option.default)}
        )
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, default=option.default, help="default: %(default)r", **kind)
    options = vars(parser.parse_args())
    folder = Path(tempfile.mkdtemp(prefix="tsvllm-benchmark-"))
    print(f"If this fails, the logs stay in {folder}")
    with Lab(folder, options.pop("config")) as lab:
        main(lab, **options)
    shutil.rmtree(folder)
