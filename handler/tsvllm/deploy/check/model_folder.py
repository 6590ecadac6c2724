"""Checks that a config's local files are there and whole, without reading any weights."""

from pathlib import Path

from tsvllm.config import ENGINE, Config
from tsvllm.config.rbln import CONFIG_FILE
from tsvllm.config.text import read_json_object
from tsvllm.deploy.check import weights
from tsvllm.errors import ConfigError

_WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.gguf", "*.tensors")


def check_files(config: Config) -> None:
    """Raises ConfigError for the first fault."""
    for name, path in config.adapters.items():
        folder = _local(config, path, "handler", "adapters", name.replace("-", "_"))
        if folder and not (folder / "adapter_config.json").is_file():
            raise ConfigError(f"the adapter folder {folder} has no adapter_config.json")
    folder = _local(config, config.engine["model"], *ENGINE, "model")
    if folder is None or not folder.is_dir():
        return
    is_elsewhere = {"hf_config_path", "config_format"} & config.engine.keys()
    if not is_elsewhere and not (folder / "params.json").is_file():
        if not (folder / "config.json").is_file():
            raise config.error(f"the model folder {folder} has no config.json", *ENGINE, "model")
        read_json_object(folder / "config.json")
    load_format = config.engine.get("load_format", "auto")
    if not (folder / CONFIG_FILE).exists() and load_format in ("auto", "hf", "safetensors"):
        for file in weights.safetensors_files(folder, load_format):
            weights.tensors(file)
        if not any(file for pattern in _WEIGHTS for file in folder.rglob(pattern)):
            raise ConfigError(f"{folder} holds no weights (no .safetensors or .bin file)")


def is_remote(path: str) -> bool:
    """Whether this is a URL such as s3://..., or a hub id with a quantization, as `repo:Q4_K_M`."""
    return "://" in path or ":" in path.rpartition("/")[2]


def _local(config: Config, path: str, *key: str) -> Path | None:
    """None for what may be a hub id."""
    found = config.find(path)
    could_be_id = path.count("/") <= 1 and path[:1] not in "./~" and path.isascii()
    if found is None and not (could_be_id and " " not in path) and not is_remote(path):
        raise config.error(f"there is no '{path}' (looked in {config.folder})", *key)
    return found
