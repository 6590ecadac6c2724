"""The files of each form of export, by their path in the repository."""

import json
from dataclasses import dataclass
from typing import Any

from tsvllm.triton.protocol import tensors
from tsvllm.triton.protocol.tensors import SETTINGS_FILE, model_config
from tsvllm.triton.repository import pbtxt
from tsvllm.triton.repository.placement import Group

# The parameter in which the `vllm` form carries our settings that its backend has no place for.
KEPT_SETTINGS = "TSVLLM_SETTINGS"
_DECOUPLED = {"decoupled": True}
_MODEL_PY = '''\
"""Written by `tsvllm triton export`. Triton's Python must have tsvllm and vLLM installed."""


class TritonPythonModel:
    def initialize(self, args):
        # Not at the top: Triton first reads this file in a process that it then throws away.
        from tsvllm.triton.backend.{module} import {cls}

        self.model = {cls}(args)

    def execute(self, requests):
        return self.model.execute(requests)

    def finalize(self):
        self.model.close()
'''


@dataclass(frozen=True)
class Model:
    name: str
    groups: list[Group]
    settings: str  # our YAML


def vllm_files(model: Model, engine: dict[str, Any], adapters: dict[str, str]) -> dict[str, str]:
    config = {
        "name": model.name,
        "backend": "vllm",
        "instance_group": model.groups,
        "parameters": {KEPT_SETTINGS: {"string_value": model.settings}},
    }
    files = {"config.pbtxt": pbtxt.dump(config), "1/model.json": _json(engine)}
    if engine.get("enable_lora"):
        files["1/multi_lora.json"] = _json(adapters)
    return {f"{model.name}/{path}": text for path, text in files.items()}


def _json(value: Any) -> str:
    return json.dumps(value, indent=2) + "\n"


def _python_model(config: dict[str, Any], module: str, cls: str) -> dict[str, str]:
    return {
        f"{config['name']}/config.pbtxt": pbtxt.dump(config | {"backend": "python"}),
        f"{config['name']}/1/model.py": _MODEL_PY.format(module=module, cls=cls),
    }


def python_files(model: Model) -> dict[str, str]:
    config = model_config(
        model.name, instance_group=model.groups, model_transaction_policy=_DECOUPLED
    )
    settings = {f"{model.name}/1/{SETTINGS_FILE}": model.settings}
    return _python_model(config, "engine", "TextEngine") | settings


def ensemble_files(model: Model) -> dict[str, str]:
    name, tokens = model.name, (tensors.OUTPUT_IDS, tensors.PROGRESS)
    parameters = {"SETTINGS": f"../../{name}/1/{SETTINGS_FILE}", tensors.PROBES: "true"}
    shared = {"parameters": {key: {"string_value": text} for key, text in parameters.items()}}
    # Postprocessing remembers each stream, so all of a stream must reach the same instance.
    on_cpu = shared | {"instance_group": [{"count": 1, "kind": "KIND_CPU"}]}
    prompt = (tensors.TEXT_INPUT, tensors.MESSAGES)
    first = model_config(f"{name}_preprocess", prompt, (tensors.INPUT_IDS,), **on_cpu)
    engine = model_config(
        f"{name}_engine",
        (tensors.INPUT_IDS, *tensors.INPUTS),
        tokens,
        instance_group=model.groups,
        model_transaction_policy=_DECOUPLED,
        **shared,
    )
    last = model_config(
        f"{name}_postprocess",
        tokens,
        tensors.OUTPUTS,
        model_transaction_policy=_DECOUPLED,
        **on_cpu,
    )
    schedule = {"step": [_step(config) for config in (first, engine, last)]}
    ensemble = model_config(name, platform="ensemble", ensemble_scheduling=schedule)
    return {
        f"{name}/config.pbtxt": pbtxt.dump(ensemble),
        f"{name}/1/{SETTINGS_FILE}": model.settings,
        **_python_model(first, "steps", "Preprocess"),
        **_python_model(engine, "engine", "TokenEngine"),
        **_python_model(last, "steps", "Postprocess"),
    }


def _step(config: dict[str, Any]) -> dict[str, Any]:
    maps = {
        f"{side}_map": {tensor["name"]: tensor["name"] for tensor in config[side]}
        for side in ("input", "output")
    }
    return {"model_name": config["name"], "model_version": -1, **maps}
