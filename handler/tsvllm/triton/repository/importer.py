"""Turns one model of Triton's vLLM backend into our config, and says what has no equivalent."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from tsvllm.config import Config, dump_config
from tsvllm.config.document import parse_document, plain_key
from tsvllm.config.loader import load_document, option_value
from tsvllm.config.paths import PATH_OPTIONS
from tsvllm.config.text import read_json_object
from tsvllm.config.treatments import SERVER
from tsvllm.engine.options import vllm_args
from tsvllm.errors import ConfigError
from tsvllm.triton.protocol import tensors
from tsvllm.triton.repository import pbtxt, placement
from tsvllm.triton.repository.forms import KEPT_SETTINGS

_CONFIG = "config.pbtxt"
_READ_FIELDS = {"name", "backend", "instance_group", "parameters", "version_policy"}
_READ_FIELDS |= {"input", "output", "model_transaction_policy"}
_ALWAYS_ON = {
    "ENABLE_VLLM_HEALTH_CHECK": "tsvllm always watches its engine",
    "REPORT_CUSTOM_METRICS": "tsvllm always reports vLLM's metrics, under vLLM's names",
}


class OtherBackend(Exception):
    """The folder holds no model of the vLLM backend. The message says what it holds."""


def model_folders(repository: Path) -> list[Path]:
    if (repository / _CONFIG).exists():
        raise ConfigError(f"{repository} is one model; name the repository, the folder above it")
    folders = [path for path in _entries(repository) if path.is_dir()]
    if not folders:
        raise ConfigError(f"{repository} holds no model folders")
    return folders


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise ConfigError(f"cannot read {folder}: {error.strerror}") from None


class Importer:
    """`run` gives one model's config, and leaves what the user should know in `notes`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder / _CONFIG
        self.fields = pbtxt.read(self.path) if self.path.exists() else {}
        self.notes: list[str] = []
        self.used = {self.path}

    def note(self, path: Path, text: str) -> None:
        self.notes.append(f"{path.relative_to(self.folder)}: {text}")

    def run(self) -> Config:
        """Raises OtherBackend or ConfigError."""
        self.check_backend()
        version = self.version()
        engine = self.engine(version / "model.json")
        adapters = self.adapters(version / "multi_lora.json", engine.get("enable_lora") is True)
        # If we exported this model, a parameter has the settings that Triton had no place for.
        kept = self.fields.get("parameters", {}).get(KEPT_SETTINGS, {}).get("string_value")
        config = Config(engine, adapters=adapters)
        config = self.with_workers(self.with_kept(config, kept) if kept else config, bool(kept))
        name = self.folder.name
        if name not in config.served_names and not (kept and name == config.name):
            names = [name, *engine.get("served_model_name", ())]
            config = config.with_engine(served_model_name=names)
        self.note_unused_fields()
        for path in (*_entries(self.folder), *_entries(version)):
            if path not in self.used and path.name != "__pycache__":
                self.note(path, "not imported")
        return _load(dump_config(config), str(version / "model.json"))

    def check_backend(self) -> None:
        backend = self.fields.get("backend") or self.fields.get("platform")
        if backend == "ensemble":
            raise OtherBackend("it is an ensemble")
        if backend and backend != "vllm":
            raise OtherBackend(f"its backend is {backend}")
        # Triton also takes the backend from the end of a model's name.
        if not backend and self.folder.suffix != ".vllm":
            lack = f"{_CONFIG} names no backend" if self.path.exists() else f"it has no {_CONFIG}"
            if any(self.folder.glob("*/model.json")):
                problem = f'{lack}; a vLLM model needs the line backend: "vllm" in {_CONFIG}'
                raise ConfigError(problem, where=str(self.folder))
            raise OtherBackend(lack)
        if (name := self.fields.get("name", self.folder.name)) != self.folder.name:
            problem = f"name is '{name}', but Triton needs the folder's name, '{self.folder.name}'"
            raise ConfigError(problem, where=str(self.path))

    def version(self) -> Path:
        """The newest version that Triton would serve."""
        versions = {
            int(path.name): path
            for path in _entries(self.folder)
            if path.is_dir() and path.name.isdecimal() and not path.name.startswith("0")
        }
        self.used |= set(versions.values())
        listed = self.fields.get("version_policy", {}).get("specific", {}).get("versions")
        served = [number for number in versions if not listed or str(number) in listed]
        if not served:
            wanted = "that version_policy names" if listed else "such as 1/model.json"
            raise ConfigError(f"there is no version folder {wanted}", where=str(self.folder))
        newest = max(served)
        for number in sorted(versions.keys() - {newest}):
            self.note(versions[number], f"this version is not imported, only version {newest}")
        if newest != 1:
            self.note(versions[newest], f"tsvllm calls it version 1, unless packaged as {newest}")
        return versions[newest]

    def read_object(self, path: Path) -> dict[str, Any]:
        def as_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            # Raises ValueError for NaN and for half a surrogate pair, which Python's parser allows.
            json.dumps(pairs, allow_nan=False, ensure_ascii=False).encode()
            for key, count in Counter(key for key, _ in pairs).items():
                if count > 1:
                    self.note(path, f"'{key}' is set twice; as in Triton, the last value counts")
            return dict(pairs)

        self.used.add(path)
        return read_json_object(path, object_pairs_hook=as_object)

    def engine(self, path: Path) -> dict[str, Any]:
        values = self.read_object(path)
        if not isinstance(values.get("model"), str) or not values["model"]:
            raise ConfigError("'model' must be a model's id or folder", where=str(path))
        known = vllm_args.option_names() - {*SERVER, "config"}
        engine: dict[str, Any] = {}
        for spelling, value in values.items():
            key = plain_key(spelling)
            if value is None:
                self.note(path, f"'{spelling}' is null, so it is left to vLLM's default")
            elif key not in known:
                setting = f"'{spelling}': {json.dumps(value)}"
                self.note(path, f"{setting} is left out; this vLLM's engine has no such option")
            elif key in engine:
                raise ConfigError(f"'{key}' is set twice, in two spellings", where=str(path))
            elif key in PATH_OPTIONS and isinstance(value, str):
                engine[key] = self.locate(value, path)
            elif isinstance(value, float) and value.is_integer():
                engine[key] = int(value)  # vLLM takes 2048.0 as a keyword, but not as an option
            else:
                engine[key] = option_value(key, value)
        return engine

    def locate(self, name: str, source: Path) -> str:
        """Triton reads a relative path from wherever it was started, which nothing records."""
        bases = (Path.cwd(), source.parent, self.folder)
        found = next(filter(None, (Config({}, folder=base).find(name) for base in bases)), None)
        # A Triton model is often named after its hub id.
        if found is None or found == self.folder.resolve():
            if name.startswith(("/", ".")):
                self.note(source, f"{name} does not exist on this machine")
            return name
        if not Path(name).is_absolute():
            self.note(source, f"the relative path {name} is taken to be {found}")
        inside = (*_entries(self.folder), *_entries(source.parent))
        self.used |= {path for path in inside if found.is_relative_to(path.resolve())}
        return name if Path(name).is_absolute() else str(found)

    def adapters(self, path: Path, enabled: bool) -> dict[str, str]:
        if not enabled:
            if path.exists():
                self.used.add(path)
                self.note(path, "not imported; Triton ignores it too, as enable_lora is not true")
            return {}
        if not path.exists():
            raise ConfigError(f"{path} is missing, though model.json sets enable_lora")
        adapters = self.read_object(path)
        for name, folder in adapters.items():
            if not name or not isinstance(folder, str) or not folder:
                raise ConfigError(f"adapter '{name}' needs a name and a path", where=str(path))
        return {name: self.locate(folder, path) for name, folder in adapters.items()}

    def with_kept(self, config: Config, text: str) -> Config:
        """Triton's own files win, since they may have been edited after the export."""
        kept = _load(text, f"{self.path}: parameter {KEPT_SETTINGS}")
        options = {k: v for k, v in kept.engine.items() if k != "enable_lora"} | config.engine
        if config.adapters and "enable_lora" not in kept.engine:
            del options["enable_lora"]  # adapters imply it
        return replace(kept, engine=options, adapters=config.adapters)

    def with_workers(self, config: Config, exported: bool) -> Config:
        groups = self.fields.get("instance_group", [])
        if exported and groups == placement.instance_groups(config)[0]:
            return config
        workers, notes = placement.worker_settings(groups)
        if "deviceIds" in workers and config.devices_per_worker > 1:
            problem = "instance_group: a model that needs several GPUs must have KIND_MODEL"
            raise ConfigError(problem, where=str(self.path))
        for note in notes:
            self.note(self.path, note)
        others = {k: v for k, v in config.torchserve.items() if k not in placement.KEYS}
        return replace(config, torchserve=workers | others)

    def note_unused_fields(self) -> None:
        for field in sorted(self.fields.keys() - _READ_FIELDS):
            self.note(self.path, f"{field} has no equivalent")
        for side, ours in (("input", tensors.INPUTS), ("output", tensors.OUTPUTS)):
            for tensor in self.fields.get(side, ()):
                if tensor.get("name") not in {known.name for known in ours}:
                    self.note(self.path, f"{side} '{tensor.get('name', '')}' has no equivalent")
        for key in sorted(self.fields.get("parameters", {}).keys() - {KEPT_SETTINGS}):
            reason = f"; {_ALWAYS_ON[key]}" if key in _ALWAYS_ON else ""
            self.note(self.path, f"parameter {key} has no equivalent{reason}")


def _load(text: str, origin: str) -> Config:
    """Checks YAML as `serve` would, with `origin` as the place of any fault."""
    try:
        config = load_document(parse_document(Path("config.yaml").absolute(), text))
        vllm_args.command_line(config)
    except ConfigError as error:
        raise ConfigError(error.problem, where=origin) from None
    return config
