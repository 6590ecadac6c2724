"""Checks that a config's local files are there and whole, without reading any weights."""

import json
import math
import os
from pathlib import Path
from typing import Any

from tsvllm.config import ENGINE, Config
from tsvllm.config.rbln import CONFIG_FILE
from tsvllm.config.text import read_json_object
from tsvllm.errors import ConfigError

_WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.gguf", "*.tensors")
_MAX_HEADER_BYTES = 100_000_000


def check_files(config: Config) -> None:
    """Raises ConfigError for the first fault."""
    for name, path in config.adapters.items():
        folder = _local(config, path, "handler", "adapters", name.replace("-", "_"))
        if folder and not (folder / "adapter_config.json").is_file():
            raise ConfigError(f"the adapter folder {folder} has no adapter_config.json")
    folder = _local(config, config.engine["model"], *ENGINE, "model")
    if folder is None or not folder.is_dir():
        return
    if "hf_config_path" not in config.engine and not (folder / "params.json").is_file():
        if not (folder / "config.json").is_file():
            raise config.error(f"the model folder {folder} has no config.json", *ENGINE, "model")
        read_json_object(folder / "config.json")
    is_compiled = (folder / CONFIG_FILE).exists()
    if not is_compiled and config.engine.get("load_format", "auto") in ("auto", "safetensors"):
        _check_weights(folder)


def _local(config: Config, path: str, *key: str) -> Path | None:
    """None for what may be a hub id."""
    found = config.find(path)
    could_be_id = path.count("/") <= 1 and path[:1] not in "./~" and path.isascii()
    is_remote = "://" in path or ":" in path.rpartition("/")[2]
    if found is None and not (could_be_id and " " not in path) and not is_remote:
        raise config.error(f"there is no '{path}' (looked in {config.folder})", *key)
    return found


def _check_weights(folder: Path) -> None:
    index = folder / "model.safetensors.index.json"
    shards = set(read_json_object(index).get("weight_map", {}).values()) if index.is_file() else ()
    if missing := sorted(str(name) for name in shards if not (folder / str(name)).is_file()):
        raise ConfigError(f"{folder} lacks {', '.join(missing[:3])}; fetch the model again")
    if not any(file for pattern in _WEIGHTS for file in folder.glob(pattern)):
        raise ConfigError(f"{folder} holds no weights (no .safetensors or .bin file)")
    for file in folder.glob("*.safetensors"):
        tensors(file)


def tensors(file: Path) -> list[dict[str, Any]]:
    """What a safetensors file's header lists. Raises ConfigError if the file is not whole."""
    try:
        with file.open("rb") as stream:
            size = os.fstat(stream.fileno()).st_size
            start = stream.read(8)
            if start == b"version ":
                raise ConfigError(f"{file} is a Git LFS pointer, not weights; run `git lfs pull`")
            length = int.from_bytes(start, "little")
            header = json.loads(stream.read(min(length, _MAX_HEADER_BYTES)))
        listed = [tensor for name, tensor in header.items() if name != "__metadata__"]
        needed = 8 + length + max((tensor["data_offsets"][1] for tensor in listed), default=0)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        raise ConfigError(f"{file} is truncated or unreadable; fetch it again") from None
    if size < needed:
        raise ConfigError(f"{file} is truncated: {size} of {needed} bytes; fetch it again")
    return listed


def stored_size(folder: Path) -> tuple[int, int]:
    """How many parameters the folder's safetensors hold, and in how many bytes."""
    # Mistral's folders hold the weights twice.
    files = list(folder.glob("model*.safetensors")) or list(folder.glob("*.safetensors"))
    count = sum(math.prod(tensor["shape"]) for file in files for tensor in tensors(file))
    return count, sum(file.stat().st_size for file in files)
