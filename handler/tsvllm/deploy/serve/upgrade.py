"""`tsvllm upgrade`: replaces a running model with a new version, and drops no request."""

import re
import time
from contextlib import suppress
from pathlib import Path

from tsvllm.config import Config
from tsvllm.deploy.check import model_folder, placement
from tsvllm.deploy.package import packaging
from tsvllm.deploy.serve.admin import Admin, LoadFailed, ModelStatus, has_loaded, open_requests
from tsvllm.deploy.serve.progress import Progress
from tsvllm.errors import ConfigError, TsvllmError
from tsvllm.system import machine


def upgrade(config: Config, admin: Admin, name: str, version: str | None) -> str:
    """Returns the new version. If it does not load, the old one goes on serving."""
    status = admin.status()
    versions = {model["version"]: model for model in status["models"] if model["name"] == name}
    if not versions:
        served = ", ".join(sorted({model["name"] for model in status["models"]}))
        raise ConfigError(f"the server has no model '{name}'; pass --name with one of: {served}")
    old = next(model for model in versions.values() if model["default"])
    numbers = [int(match[0]) for each in versions if (match := re.match(r"\d+", each))]
    version = version or f"{max(numbers, default=1) + 1}.0"
    if version in versions:
        raise ConfigError(f"{name} has a version {version} already")
    model_folder.check_files(config)
    [config] = placement.place([config], machine.gpus())

    store = Path(status["model_store"])
    progress = Progress(store.parent / "logs" / "tsvllm.log", verbose=False)
    folder = store / f"{name}-{packaging.check_name('version', version)}"
    packaging.package(config, folder, name, version)
    try:
        progress.step(f"loading {name} {version} beside {old['version']}")
        admin.register(folder.name)
        try:
            while not has_loaded(admin.model(name, version), config):
                time.sleep(0.2)
                progress.follow(loading=True)
        except LoadFailed as error:
            raise progress.explain(name, error) from None
    except BaseException:
        with suppress(TsvllmError):
            admin.call("DELETE", f"/models/{name}/{version}")
        packaging.remove(folder)
        progress.step(f"{old['version']} is still serving")
        raise
    admin.call("PUT", f"/models/{name}/{version}/set-default")
    progress.step(f"switched to {version}; draining {old['version']}")
    _retire(admin, old)
    if old["url"] == f"{name}-{old['version']}":  # an earlier upgrade made it
        with suppress(ConfigError):
            packaging.remove(store / old["url"])
    return version


def _retire(admin: Admin, old: ModelStatus) -> None:
    deadline = time.monotonic() + old["drain_timeout_s"]
    time.sleep(0.3)  # a request that was routed just before the switch may not be counted yet
    while time.monotonic() < deadline and open_requests(admin.model(old["name"], old["version"])):
        time.sleep(0.1)
    admin.call("DELETE", f"/models/{old['name']}/{old['version']}")
