"""Makes a `no-archive` model folder, with links in place of weights."""

import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from model_archiver import ModelArchiverConfig
from model_archiver.model_packaging_utils import ModelExportUtils

import tsvllm
from tsvllm.config import ENGINE, Config, dump_config, secrets
from tsvllm.config.text import read_json_object
from tsvllm.errors import ConfigError

MARKER = "tsvllm-package.json"
FORMAT_VERSION = 1
_CONFIG_FILE = "model_config.yaml"
_LEGAL_NAME = re.compile(r"[A-Za-z0-9](?!.*\.\.)[\w.-]{0,199}", re.ASCII)
_STOCK_ENTRY = Path(tsvllm.__file__).parent.parent / "openai_handler.py"
# TorchServe cannot load a file with a name such as handler.py or vllm_handler.py, so a user's
# handler file is given this name.
USER_MODULE = "tsvllm_hooks"
_LOADER = f'''"""Written by tsvllm. Your own handler is {USER_MODULE}.py."""

from tsvllm.entry import load_handler


class Handler(load_handler("{USER_MODULE}")):
    pass
'''


def check_name(what: str, name: str) -> str:
    if not _LEGAL_NAME.fullmatch(name):
        rule = "a letter or digit, then letters, digits, '_', '-' or single dots"
        raise ConfigError(f"the {what} {name!r} is not legal in TorchServe: use {rule}")
    return name


def with_torchserve_keys(config: Config) -> Config:
    """Fills in what TorchServe needs and a user may leave out."""
    keys = {"asyncCommunication": True, "minWorkers": 1, "startupTimeout": 1200} | config.torchserve
    keys.setdefault("maxWorkers", keys["minWorkers"])
    tries_s = keys["startupTimeout"] * (config.limits.engine_retries + 1)
    keys.setdefault("maxRetryTimeoutInSec", min(tries_s, 2_000_000))  # or Java's ms overflow
    devices = config.devices_per_worker
    if keys.get("parallelLevel", devices) != devices and not config.chooses_own_devices:
        problem = f"the engine takes {devices} devices; remove parallelLevel, and it is derived"
        raise config.error(problem, "parallelLevel")
    if devices > 1 and not config.chooses_own_devices:
        keys |= {"parallelType": "custom", "parallelLevel": devices}
    return replace(config, torchserve=keys)


def package(
    config: Config,
    target: Path,
    name: str,
    version: str = "1.0",
    *,
    copy: bool = False,
    marks: Sequence[str] = (),
    secrets_in: Path | None = None,
) -> list[str]:
    """Writes the folder `target`, with an empty file for each of `marks`.

    Until the new folder is complete, an earlier one stays as it is. The config's secrets go to the
    folder `secrets_in`, and the result names the variables that can stand in for them.
    """
    check_name("name", name)
    check_name("version", version)
    _check_replaceable(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".tsvllm-", dir=target.parent) as scratch_name:
        scratch = Path(scratch_name).resolve()
        built = scratch / "built"
        (built / "MAR-INF").mkdir(parents=True)
        portable, sources = _with_own_files(with_torchserve_keys(config), copy)
        secrets_file = secrets_in and secrets.file_for(target, secrets_in)
        portable, variables = secrets.set_aside(portable, secrets_file)
        (built / _CONFIG_FILE).write_text(dump_config(portable), encoding="utf-8")
        archive = ModelArchiverConfig(
            name, _entry(config, built), version, config_file=_CONFIG_FILE
        )
        manifest = ModelExportUtils.generate_manifest_json(archive)
        (built / "MAR-INF" / "MANIFEST.json").write_text(manifest)
        for mark in marks:
            (built / mark).touch()
        for inside, source in sources.items():
            if (built / inside).exists() or inside in (MARKER, "files"):
                raise ConfigError(f"the extra file {source} clashes with the package's {inside}")
            (built / inside).parent.mkdir(parents=True, exist_ok=True)
            if copy:
                _copy(source, built / inside, config)
            elif source.resolve().is_relative_to(target.resolve()):
                raise ConfigError(f"{source} lies in the folder being replaced; pass --copy")
            else:
                (built / inside).symlink_to(source)
        marker = {"format_version": FORMAT_VERSION, "files": sorted(_contents(built))}
        (built / MARKER).write_text(json.dumps(marker, indent=1))
        earlier = scratch / "earlier"
        try:
            if target.exists():
                target.rename(earlier)
            built.rename(target)
        finally:
            if earlier.exists() and not target.exists():
                earlier.rename(target)
    return variables


def check_hooks(package: Path) -> None:
    """Imports the user's handler file as a worker would. Call it in a process of its own."""
    from tsvllm.entry import handler_in

    os.chdir(package)
    sys.path.insert(0, str(package))
    handler_in(USER_MODULE)


def remove(folder: Path) -> None:
    """Deletes a package, if it holds nothing but what `package` put there."""
    _check_replaceable(folder)
    shutil.rmtree(folder, ignore_errors=True)


def _contents(folder: Path) -> set[str]:
    """Every file and link, without following any."""
    files = (x.relative_to(folder) for x in folder.rglob("*") if x.is_symlink() or not x.is_dir())
    return {str(file) for file in files if "__pycache__" not in file.parts}


def _check_replaceable(target: Path) -> None:
    if not (target.exists() or target.is_symlink()):
        return
    if target.is_symlink() or not (target / MARKER).is_file():
        raise ConfigError(f"{target} exists and tsvllm did not make it. Remove it, or pass --name.")
    marker = read_json_object(target / MARKER)
    if marker.get("format_version") != FORMAT_VERSION:
        raise ConfigError(f"{target} was made by a newer tsvllm. Remove it, or pass --name.")
    if foreign := sorted(_contents(target) - {MARKER, *marker.get("files", ())}):
        listed = ", ".join(foreign[:5])
        raise ConfigError(f"{target} holds files that tsvllm did not make ({listed}). Move them.")


def _entry(config: Config, built: Path) -> str:
    """Puts the handler's files in place, and returns the name of the one that TorchServe loads."""
    if config.entry is None:
        shutil.copyfile(_STOCK_ENTRY, built / _STOCK_ENTRY.name)
        return _STOCK_ENTRY.name
    source = config.find(config.entry)
    if source is None or not source.is_file():
        raise config.error(f"there is no handler file '{config.entry}'", "handler", "entry")
    shutil.copyfile(source, built / f"{USER_MODULE}.py")
    (built / "tsvllm_entry.py").write_text(_LOADER)
    return "tsvllm_entry.py"


def _with_own_files(config: Config, copy: bool) -> tuple[Config, dict[str, Path]]:
    """The config with paths that lead into the package, and the local file that goes to each."""
    sources: dict[str, Path] = {}

    def take(path: str) -> str:
        if (source := config.find(path)) is None:
            return path  # a hub id, or a template's text
        taken = (inside for inside, earlier in sources.items() if earlier == source)
        inside = next(taken, f"files/{len(sources)}/{source.name}")
        sources[inside] = source
        return inside

    portable = config.with_engine(served_model_name=config.served_names)
    if copy and not (config.remote or config.find(config.engine["model"])):
        portable = portable.with_engine(model=_download(config))
    portable = replace(portable, entry=None, extra_files=()).map_paths(take)
    for path in config.extra_files:
        if (extra := config.find(path)) is None:
            raise config.error(f"there is no extra file '{path}'", "handler", "extra_files")
        # As with the archiver, what is inside an extra folder goes to the package's top.
        for item in sorted(extra.iterdir()) if extra.is_dir() else [extra]:
            # A model inside an extra folder is in the package already. Names that start with
            # two dots are Kubernetes' own, and change with each update of a ConfigMap.
            is_taken = item.resolve() in map(Path.resolve, sources.values())
            is_wanted = item == extra or not _is_file_of(config, item)
            if is_wanted and not (is_taken or item.name.startswith(("__pycache__", ".."))):
                sources[item.name] = item
    return portable, sources


def _download(config: Config) -> str:
    from huggingface_hub import snapshot_download

    others = ["onnx/*", "openvino/*", "original/*", "runs/*", "*.h5", "*.msgpack", "*.ot"]
    model, revision, token = map(config.engine.get, ("model", "revision", "hf_token"))
    try:
        return snapshot_download(model, revision=revision, token=token, ignore_patterns=others)
    except Exception as error:
        reason = str(error).strip().splitlines()[0]
        raise config.error(f"cannot fetch '{model}': {reason}", *ENGINE, "model") from None


def _copy(source: Path, destination: Path, config: Config) -> None:
    def left_out(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if name == ".git" or _is_file_of(config, Path(folder, name))]

    if destination.is_relative_to(source.resolve()):
        raise ConfigError(f"{source} holds the model store, so it cannot be copied into it")
    if source.is_dir():
        shutil.copytree(source, destination, ignore=left_out)
    else:
        shutil.copyfile(source, destination)


def _is_file_of(config: Config, path: Path) -> bool:
    """The user's own YAML may lie among the files to package, and holds the secrets."""
    return config.source is not None and path.resolve() == config.source.resolve()
