"""Takes our YAML to a Triton model repository, and says what has no equivalent there."""

import argparse
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from tsvllm.config import ENGINE, Config, dump_config, secrets
from tsvllm.engine.bare import engine_keyword
from tsvllm.engine.options import vllm_args
from tsvllm.errors import ConfigError
from tsvllm.triton.repository import forms, placement
from tsvllm.triton.repository.owned import write_owned

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,199}")
# What our Python-backend models honour, besides the engine's own options.
_OUR_OPTIONS = {"lora_modules", "chat_template", "chat_template_content_format"}
_OUR_OPTIONS |= {"default_chat_template_kwargs"}
_OUR_LIMITS = {"max_in_flight", "request_timeout_s", "drain_timeout_s", "max_n"}
_OUR_LIMITS |= {"max_json_depth", "max_json_objects", "max_json_values"}
# These have one legal value, which only says how TorchServe must run the handler.
_FIXED_KEYS = ("asyncCommunication", "batchSize")


def export(config: Config, root: Path, form: str, name: str) -> list[str]:
    """Writes the model into the repository at `root`, and returns the notes for the user."""
    if not _NAME.fullmatch(name):
        raise ConfigError(f"--name {name!r} must be a letter or digit, and then those or '_.-'")
    args = vllm_args.parse(config)
    groups, notes = placement.instance_groups(config)
    secrets_file = secrets.file_for(root / name, secrets.state_home())
    portable, variables = secrets.set_aside(config.with_full_paths(), secrets_file)
    notes += secrets.advice(variables)
    if form == "vllm":
        portable = _without_engine_secrets(config.with_full_paths(), portable)
        if secrets.HUB_VARIABLE in variables:
            notes.append("hf_token is left out; start Triton with HF_TOKEN set")
        engine, others = _model_json(portable, args)
        # Besides what model.json cannot hold, an import needs two options: `model`, without which
        # no config loads, and `enable_lora`, to tell whether the user set it or adapters did.
        kept = {k: v for k, v in portable.engine.items() if k in {*others, "model", "enable_lora"}}
        settings = dump_config(replace(portable, engine=kept, adapters={}))
        adapters = {module.name: module.path for module in args.lora_modules or ()}
        files = forms.vllm_files(name, groups, settings, engine, adapters)
        notes += _without_equivalent(config, options={"lora_modules"}, limits=())
    else:
        make = forms.python_files if form == "python" else forms.ensemble_files
        files = make(name, groups, dump_config(portable))
        notes += _without_equivalent(config, _OUR_OPTIONS, _OUR_LIMITS)
    if others := [alias for alias in config.engine.get("served_model_name", ()) if alias != name]:
        notes.append(f"served_model_name: Triton answers to {name}, not to {', '.join(others)}")
    for path in filter(config.find, _paths_in(portable)):
        notes.append(f"{path} is not copied; Triton must find it at that path")
        if not path.isascii():
            notes.append(f"{path} is not ASCII, and Triton 2.51 cannot open such a path")
    write_owned(root, name, files)
    return notes


def _without_engine_secrets(config: Config, portable: Config) -> Config:
    """Triton's own backend cannot fill a secret in, but the hub's token also works as HF_TOKEN."""
    engine = {key: value for key, value in portable.engine.items() if key != "hf_token"}
    for option in engine:
        if engine[option] != config.engine[option] and engine_keyword(option):
            problem = f"'{option}' holds a secret, which model.json would show. Use --as python."
            raise config.error(problem, *ENGINE, option)
    return replace(portable, engine=engine)


def _paths_in(config: Config) -> list[str]:
    """The files and folders of a config that the exported models would read."""
    found: dict[str, str] = {}
    replace(config, entry=None, extra_files=()).map_paths(lambda path: found.setdefault(path, path))
    return list(found)


def _model_json(config: Config, args: argparse.Namespace) -> tuple[dict[str, Any], list[str]]:
    """The engine's keywords for model.json, and the options that only an API server takes."""
    engine, others = {}, []
    for option, value in config.engine.items():
        if keyword := engine_keyword(option):
            # Triton passes these to vLLM unparsed, so they must be as parsed: 4000, and not "4k".
            # What is parsed into an object of vLLM's stays as it was written.
            parsed = getattr(args, keyword)
            is_plain = isinstance(parsed, str | int | float | list | None)
            engine[keyword] = parsed if is_plain and not isinstance(value, dict) else value
        elif option != "lora_modules":
            others.append(option)
    if args.lora_modules:
        engine["enable_lora"] = True
    return engine, others


def _without_equivalent(
    config: Config, options: Collection[str], limits: Collection[str]
) -> list[str]:
    keys = [key for key in config.torchserve if key not in (*placement.KEYS, *_FIXED_KEYS)]
    unused = [x for x in config.engine if not engine_keyword(x) and x not in options]
    keys += [f"handler.vllm_engine_config.{option}" for option in unused]
    handler = config.document()["handler"]  # which leaves out whatever has its default value
    keys += [f"handler.limits.{key}" for key in handler.get("limits", ()) if key not in limits]
    carried = ("format_version", "vllm_engine_config", "adapters", "limits")
    keys += [f"handler.{key}" for key in handler if key not in carried]
    return [f"{key} has no equivalent in Triton, and has no effect there" for key in keys]
