"""Which of vLLM's options hold a path, and where in their values it is."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

# Each names a file or a folder that is read, or else a hub id or a template's text.
PATH_OPTIONS = ["model", "tokenizer", "chat_template", "hf_config_path", "generation_config"]
PATH_OPTIONS += ["spec_model", "tool_parser_plugin", "reasoning_parser_plugin", "log_config_file"]
PATH_OPTIONS += ["mm_encoder_fp8_scale_path"]
INPUTS = [*PATH_OPTIONS, "speculative_config.model", "lora_modules.path", "default_mm_loras.*"]
INPUTS += ["logging_config.pylogging_config_file"]
# Each names a place that the server writes to or watches. It need not exist, and is never copied.
PLACES = ["download_dir", "allowed_local_media_path", "mm_encoder_fp8_scale_save_path"]
PLACES += ["compilation_config.cache_dir", "compilation_config.debug_dump_path"]
_NOT_PATHS = [("generation_config", "auto"), ("generation_config", "vllm")]


def map_options(
    options: dict[str, Any], names: list[str], function: Callable[[str], str]
) -> dict[str, Any]:
    def within(value: Any, key: str) -> Any:
        if isinstance(value, list):
            return [within(item, key) for item in value]
        if isinstance(value, dict):
            return {k: within(v, "") if key in (k, "*") else v for k, v in value.items()}
        if not isinstance(value, str) or not value:
            return value
        if key and value.lstrip().startswith("{"):  # JSON, as it is typed on a command line
            with suppress(ValueError):
                return within(json.loads(value), key)
        name, _, path = value.partition("=")  # an adapter may be given as NAME=PATH
        return function(value) if not key else f"{name}={function(path)}" if path else value

    mapped = dict(options)
    for option, _, key in (name.partition(".") for name in names):
        if option in options and (option, options[option]) not in _NOT_PATHS:
            mapped[option] = within(options[option], key)
    return mapped


def follow_links(path: Path) -> Path:
    """The real path. A file keeps its name, since vLLM goes by endings such as .py and .gguf."""
    if path.is_dir():
        return path.resolve()
    while path.is_symlink() and path.readlink().name == path.name:
        path = path.parent / path.readlink()
    return path.parent.resolve() / path.name
