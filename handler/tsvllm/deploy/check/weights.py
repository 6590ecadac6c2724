"""Finds the files that vLLM would load, and reads their sizes from their headers."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from tsvllm.config import Config
from tsvllm.config.text import read_json_object
from tsvllm.errors import ConfigError

_MAX_HEADER_BYTES = 100_000_000
_FLOAT_BYTES = {"F16": 2, "BF16": 2, "F32": 4, "F64": 8}


def safetensors_files(folder: Path, load_format: str) -> list[Path]:
    """By the rules of vLLM's default loader. Raises ConfigError for a missing shard."""
    files, index = sorted(folder.glob("[!.]*.safetensors")), "model.safetensors.index.json"
    mistral = [file for file in files if file.name.startswith("consolidated")]
    if mistral and load_format in ("auto", "mistral"):
        files, index = mistral, "consolidated.safetensors.index.json"
    if not (folder / index).is_file() or (not files and any(folder.glob("*.bin"))):
        return files
    shards = sorted(set(map(str, read_json_object(folder / index).get("weight_map", {}).values())))
    if missing := [name for name in shards if not (folder / name).is_file()]:
        raise ConfigError(f"{folder} lacks {', '.join(missing[:3])}; fetch the model again")
    return [folder / name for name in shards]


def tensors(file: Path) -> list[dict[str, Any]]:
    """What a safetensors file's header lists. Raises ConfigError if the file is not whole."""
    try:
        with file.open("rb") as stream:
            start = stream.read(8)
            if start == b"version ":
                raise ConfigError(f"{file} is a Git LFS pointer, not weights; run `git lfs pull`")
            length = int.from_bytes(start, "little")
            header = json.loads(stream.read(min(length, _MAX_HEADER_BYTES)))
        listed = [tensor for name, tensor in header.items() if name != "__metadata__"]
        needed = 8 + length + max((tensor["data_offsets"][1] for tensor in listed), default=0)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        raise ConfigError(f"{file} is truncated or unreadable; fetch it again") from None
    if (size := file.stat().st_size) < needed:
        raise ConfigError(f"{file} is truncated: {size} of {needed} bytes; fetch it again")
    return listed


def loaded_bytes(config: Config, bytes_per_float: int) -> int:
    """The size of the weights once their floats are converted. 0 if no header can be read."""
    # A hub may be out of reach, and dummy weights need no whole files.
    with suppress(Exception):
        return sum(
            (end - start) * bytes_per_float // _FLOAT_BYTES.get(dtype, bytes_per_float)
            for dtype, (start, end) in _stored_tensors(config)
        )
    return 0


def _stored_tensors(config: Config) -> list[tuple[str, tuple[int, int]]]:
    """Each tensor's type, and where in its file it starts and ends."""
    engine = config.engine
    if folder := config.find(engine["model"]):
        files = safetensors_files(folder, engine.get("load_format", "auto"))
        return [(each["dtype"], each["data_offsets"]) for f in files for each in tensors(f)]
    from huggingface_hub import get_safetensors_metadata

    revision, token = engine.get("revision"), engine.get("hf_token")
    listing = get_safetensors_metadata(engine["model"], revision=revision, token=token)
    headers = listing.files_metadata.values()
    return [(each.dtype, each.data_offsets) for h in headers for each in h.tensors.values()]
