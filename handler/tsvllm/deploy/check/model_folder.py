"""Checks that a config's local files are there and whole, without reading any weights."""

from pathlib import Path

from tsvllm.config import ENGINE, Config
from tsvllm.config.rbln import CONFIG_FILE
from tsvllm.config.text import read_json_object
from tsvllm.deploy.check import weights
from tsvllm.errors import ConfigError

_WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.gguf", "*.tensors")
_DEFAULT_MAX_LORA_RANK = 16


def check_files(config: Config) -> None:
    """Raises ConfigError for the first fault."""
    if config.remote:
        return
    for name, path in config.adapters.items():
        check_adapter(config, name, path)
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


def check_adapter(config: Config, name: str, path: str) -> None:
    """Raises ConfigError if the model of `config` is certain to refuse this adapter."""
    key = ("handler", "adapters", name.replace("-", "_"))
    if (folder := _local(config, path, *key)) is None:
        return
    if not (folder / "adapter_config.json").is_file():
        raise config.error(f"the adapter folder {folder} has no adapter_config.json", *key)
    values = read_json_object(folder / "adapter_config.json")
    ranks = [values.get("r"), *(values.get("rank_pattern") or {}).values()]
    rank = max((each for each in ranks if type(each) is int), default=0)
    most = config.engine.get("max_lora_rank", _DEFAULT_MAX_LORA_RANK)
    if type(most) is int and rank > most:
        problem = f"the adapter '{name}' has rank {rank}, and the model's max_lora_rank is {most}"
        raise config.error(problem, *key)


def is_remote(path: str) -> bool:
    """Whether this is a URL such as s3://..., or a hub id with a quantization, as `repo:Q4_K_M`."""
    return "://" in path or ":" in path.partition("/")[2]


def _local(config: Config, path: str, *key: str) -> Path | None:
    """None for what may be a hub id."""
    found = config.find(path)
    could_be_id = path.count("/") <= 1 and path[:1] not in "./~" and path.isascii()
    if found is None and not (could_be_id and " " not in path) and not is_remote(path):
        raise config.error(f"there is no '{path}' (looked in {config.folder})", *key)
    return found
