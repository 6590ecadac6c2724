"""A config's relative paths hold beside its file, so a copy elsewhere needs them absolute."""

from dataclasses import replace
from typing import Any

from tsvllm.config import Config
from tsvllm.engine.vllm_args import PATH_OPTIONS

_PATH_OPTIONS = (*PATH_OPTIONS, "download_dir", "allowed_local_media_path")


def anchored(config: Config) -> Config:
    def found(path: str) -> str:
        return str(config.find(path) or path)

    def within(value: Any, key: str) -> Any:
        if isinstance(value, dict) and isinstance(value.get(key), str):
            return value | {key: found(value[key])}
        if isinstance(value, str) and "=" in value:  # an adapter as NAME=PATH
            name, _, path = value.partition("=")
            return f"{name}={found(path)}"
        return value

    engine = dict(config.engine)
    for key, value in config.engine.items():
        if key in _PATH_OPTIONS and isinstance(value, str):
            engine[key] = found(value)
        elif key == "speculative_config":
            engine[key] = within(value, "model")
        elif key == "lora_modules":
            engine[key] = [within(item, "path") for item in value]
    if engine["model"] != config.engine["model"]:
        engine["served_model_name"] = config.served_names
    return replace(
        config,
        engine=engine,
        adapters={name: found(path) for name, path in config.adapters.items()},
        entry=config.entry and found(config.entry),
        extra_files=tuple(map(found, config.extra_files)),
    )
