"""Starts TorchServe's front end as our child, and ends it with all that it started."""

import locale
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from tsvllm import keys
from tsvllm.deploy import java
from tsvllm.frontend import jar
from tsvllm.system.processes import kill_all, wait_until_gone
from tsvllm.worker.process.fork_server import ForkServer

PROPERTIES = jar.SOURCES.parent / "config.properties"
LOG_CONFIG = jar.SOURCES.parent / "log4j2.xml"
# A worker's socket lies in the JVM's temporary folder, and such a path ends at 107 bytes.
_MAX_TEMP_PATH = 85
_STOP_TIMEOUT_S = 5
_LAST_LINES = 20


def properties_text(settings: Mapping[str, object]) -> str:
    """Our shipped settings with these after them. Java reads the file as Latin-1."""

    def escape(match: re.Match[str]) -> str:
        units = match[0].encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
        return "".join(f"\\u{unit}" for unit in units)

    special = re.compile(r"[^!-\[\]-~]")
    lines = [f"{key}={special.sub(escape, str(value))}\n" for key, value in settings.items()]
    return PROPERTIES.read_text() + "\n" + "".join(lines)


class TorchServe:
    """Runs the JVM as our direct child. The `torchserve` command would put a process in between."""

    def __init__(
        self, state: Path, settings: Mapping[str, object], extra: Mapping[str, str]
    ) -> None:
        runtime, plugins = java.find_java(), java.plugin_folder()
        self._started: set[psutil.Process] = set()
        self._is_stopped = False
        self.output = state / "logs" / "java.log"
        # The JVM looks for a model in its working folder before the store, so that stays empty.
        for name in ("logs", "model_store", "run"):
            (state / name).mkdir(exist_ok=True)
        near = len(os.fsencode(state)) + len("/tmp-12345678") <= _MAX_TEMP_PATH
        self._temp = tempfile.mkdtemp(
            prefix="tmp-" if near else "tsvllm-", dir=state if near else "/tmp"
        )
        environment = _environment(state) | dict(extra)
        self.output.write_bytes(b"")
        # First, so that it imports vLLM while the JVM starts.
        self.forks = ForkServer(Path(self._temp), environment, self.output)
        # TorchServe must listen somewhere, even where the plugin opens the port for it.
        settings = {"inference_address": f"unix:{self._temp}/unused", **settings}
        self._address = str(settings["inference_address"])
        config_file = state / "config.properties"
        config_file.write_text(properties_text(settings))
        [vm_arguments] = re.findall(r"^vmargs=(.*)", PROPERTIES.read_text(), re.MULTILINE)
        command = [runtime, *vm_arguments.split(), f"-Dmodel_server_home={jar.torchserve_home()}"]
        command += [f"-Dlog4j.configurationFile={LOG_CONFIG.as_uri()}", "-Dtsvllm.console=off"]
        command += [f"-Djava.io.tmpdir={self._temp}", "-cp", f"{jar.server_jar()}:{plugins}/*"]
        command += ["org.pytorch.serve.ModelServer", "-ncs"]
        python = self.forks.write_stand_in()
        self.needed_for_workers = [state, Path(self._temp), Path(python)]
        command += ["--python", python]
        command += ["-f", str(config_file), "-s", str(state / "model_store")]
        command += ["--disable-token-auth", "--enable-model-api"]
        with self.output.open("ab") as output:
            # A session of its own, so that Ctrl-C reaches only us. It exits when its input closes.
            self.process = subprocess.Popen(
                command,
                cwd=state / "run",
                env=environment | _numbered_devices(),
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._jvm = psutil.Process(self.process.pid)

    def note_descendants(self) -> None:
        """Once a process is dead, its descendants can no longer be found from it."""
        with suppress(psutil.Error):
            alive = {process for process in self._started if process.is_running()}
            self._started = alive | {
                *self._jvm.children(recursive=True),
                *self.forks.descendants(),
            }

    def describe_exit(self) -> str:
        tail = self.output.read_text(errors="replace").splitlines()[-_LAST_LINES:]
        said = f"The end of {self.output}:" if tail else "It said nothing."
        return "\n".join([f"TorchServe exited with code {self.process.returncode}. {said}", *tail])

    def end_workers(self) -> None:
        """Each worker dies with its stand-in, and each engine with its worker."""
        self.note_descendants()
        with suppress(psutil.Error):
            kill_all(self._jvm.children())

    def stop(self) -> None:
        if self._is_stopped:
            return
        self._is_stopped = True
        self.note_descendants()
        self.process.kill()
        self.process.wait()
        self.forks.stop()
        kill_all(wait_until_gone(self._started, _STOP_TIMEOUT_S))
        shutil.rmtree(self._temp, ignore_errors=True)
        if self._address.startswith("unix:"):
            Path(self._address.removeprefix("unix:")).unlink(missing_ok=True)


def _environment(state: Path) -> dict[str, str]:
    dropped = (keys.KEYS_VARIABLE, "TS_CONFIG_FILE")
    environment = {name: value for name, value in os.environ.items() if name not in dropped}
    environment |= {"LOG_LOCATION": str(state / "logs"), "TSVLLM_SUPERVISED": "1"}
    environment |= {"PYTHONUNBUFFERED": "1"}
    if "PYTHONPATH" in environment:  # the workers run in other folders
        folders = filter(None, environment["PYTHONPATH"].split(":"))
        environment["PYTHONPATH"] = ":".join(str(Path(folder).absolute()) for folder in folders)
    if "utf" not in locale.setlocale(locale.LC_CTYPE).lower() or "LANG" not in environment:
        environment["LC_ALL"] = "C.UTF-8"  # or Java cannot open a path that is not ASCII
    return environment


def _numbered_devices() -> dict[str, str]:
    """Numbers the visible devices from 0, since TorchServe cannot start on UUIDs.

    It only counts them, and each worker maps its number back to the real device.
    """
    if not (outer := os.environ.get("CUDA_VISIBLE_DEVICES")):
        return {}
    numbers = ",".join(map(str, range(outer.count(",") + 1)))
    return {"TSVLLM_VISIBLE_DEVICES": outer, "CUDA_VISIBLE_DEVICES": numbers}
