"""Which of vLLM's options hold a path, and where in their values it is."""

import json
import os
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
# Each names a path that the server writes to or watches. It need not exist, and is never copied.
PLACES = ["download_dir", "allowed_local_media_path", "mm_encoder_fp8_scale_save_path"]
PLACES += ["compilation_config.cache_dir", "compilation_config.debug_dump_path"]
_WEIGHTS = (".safetensors", ".bin", ".pt", ".gguf", ".rbln")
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


def lasting_path(path: Path) -> Path:
    """The absolute path under which later loads of a model should look for a file or folder.

    Links to weights are resolved, so that a running model keeps its weights when a link such as
    `current` moves. Other links stay: Kubernetes updates a ConfigMap by moving one, and then
    deletes the folder that it led to.
    """
    if path.is_dir() and any(each.suffix in _WEIGHTS for each in path.glob("*")):
        return path.resolve()
    # A package's links have the names of their targets. Any other name is kept, since vLLM goes by
    # endings such as .py, and the hub's cache links each file to a name with no ending.
    if path.is_symlink() and path.readlink().is_absolute() and path.readlink().name == path.name:
        return lasting_path(path.readlink())
    plain = Path(os.path.normpath(path.absolute()))
    return plain if plain.exists() and plain.samefile(path) else path.resolve()  # `..` after a link
