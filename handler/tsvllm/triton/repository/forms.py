"""The files of each form of export, by their path in the repository."""

import json
from typing import Any

from tsvllm.triton.protocol import tensors
from tsvllm.triton.protocol.tensors import SETTINGS_FILE, model_config
from tsvllm.triton.repository import pbtxt
from tsvllm.triton.repository.placement import Group

# The parameter in which the `vllm` form carries our settings that its backend has no place for.
KEPT_SETTINGS = "TSVLLM_SETTINGS"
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


def vllm_files(
    name: str, groups: list[Group], settings: str, engine: dict[str, Any], adapters: dict[str, str]
) -> dict[str, str]:
    """For Triton's own vLLM backend. `settings` is our YAML, here and in the other forms."""
    config = {"name": name, "backend": "vllm", "instance_group": groups}
    files = {
        f"{name}/config.pbtxt": pbtxt.dump(config | _parameters({KEPT_SETTINGS: settings})),
        f"{name}/1/model.json": _json(engine),
    }
    if engine.get("enable_lora"):
        files[f"{name}/1/multi_lora.json"] = _json(adapters)
    return files


def _parameters(texts: dict[str, str]) -> dict[str, Any]:
    return {"parameters": {key: {"string_value": text} for key, text in texts.items()}}


def _json(value: Any) -> str:
    return json.dumps(value, indent=2) + "\n"


def _python_model(config: dict[str, Any], module: str, cls: str) -> dict[str, str]:
    return {
        f"{config['name']}/config.pbtxt": pbtxt.dump(config | {"backend": "python"}),
        f"{config['name']}/1/model.py": _MODEL_PY.format(module=module, cls=cls),
    }


def python_files(name: str, groups: list[Group], settings: str) -> dict[str, str]:
    config = model_config(name, is_decoupled=True, instance_group=groups)
    return _python_model(config, "engine", "TextEngine") | {f"{name}/1/{SETTINGS_FILE}": settings}


def ensemble_files(name: str, groups: list[Group], settings: str) -> dict[str, str]:
    shared = _parameters({"SETTINGS": f"../../{name}/1/{SETTINGS_FILE}", tensors.PROBES: "true"})
    # Postprocessing remembers each stream, so all of a stream must reach the same instance.
    on_cpu: dict[str, Any] = shared | {"instance_group": [{"count": 1, "kind": "KIND_CPU"}]}
    on_devices = shared | {"instance_group": groups}
    prompt, request = (tensors.TEXT_INPUT, tensors.MESSAGES), (tensors.INPUT_IDS, *tensors.INPUTS)
    tokens = (tensors.OUTPUT_IDS, tensors.PROGRESS)
    first = model_config(f"{name}_preprocess", prompt, (tensors.INPUT_IDS,), **on_cpu)
    engine = model_config(f"{name}_engine", request, tokens, is_decoupled=True, **on_devices)
    last = model_config(f"{name}_postprocess", tokens, is_decoupled=True, **on_cpu)
    schedule = {"step": [_step(config) for config in (first, engine, last)]}
    ensemble = model_config(name, platform="ensemble", ensemble_scheduling=schedule)
    return {
        f"{name}/config.pbtxt": pbtxt.dump(ensemble),
        f"{name}/1/{SETTINGS_FILE}": settings,
        **_python_model(first, "steps", "Preprocess"),
        **_python_model(engine, "engine", "TokenEngine"),
        **_python_model(last, "steps", "Postprocess"),
    }


def _step(config: dict[str, Any]) -> dict[str, Any]:
    """A step of the ensemble, in which each tensor keeps its name."""
    inputs, outputs = ({x["name"]: x["name"] for x in config[side]} for side in ("input", "output"))
    step = {"model_name": config["name"], "model_version": -1}
    return step | {"input_map": inputs, "output_map": outputs}
