"""`scripts/setup` on machines that this one is not. pip has no index, so nothing is downloaded."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from models import LLAMA_3_8B
from servers import ROOT


def setup(folder, python, **variables):
    offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "", "PIP_CONFIG_FILE": os.devnull}
    ours = {"PYTHON": str(python), "TSVLLM_VENV": str(folder / "venv"), "PYTHONPATH": ""}
    return subprocess.run(
        [ROOT / "scripts" / "setup"],
        env=os.environ | offline | ours | variables,
        cwd=folder,
        capture_output=True,
        text=True,
        check=False,
    )


def program(path, script):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def bare_python(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    return tmp_path / "bare" / "bin" / "python"


def test_a_vendors_editable_vllm_is_kept(tmp_path, bare_python):
    (tmp_path / "source" / "vllm").mkdir(parents=True)
    (tmp_path / "source" / "vllm" / "__init__.py").write_text("print('the vendors')")
    [site] = (tmp_path / "bare").glob("lib/python*/site-packages")
    (site / "__editable__.vllm.pth").write_text(str(tmp_path / "source"))
    said = setup(tmp_path, bare_python).stderr
    assert "keeping the vLLM" in said
    assert "installing vllm" not in said.lower()
    command = [tmp_path / "venv" / "bin" / "python", "-I", "-c", "import vllm"]
    assert subprocess.check_output(command, text=True) == "the vendors\n"


@pytest.mark.imports_vllm
def test_what_set_up_made_runs_vision_models_and_vllms_own_command():
    resize = "import torch, torchvision.transforms.v2 as t; print(t.Resize(2)(torch.ones(1, 4, 4)))"
    subprocess.run([sys.executable, "-c", resize], check=True)
    command = [Path(sys.executable).with_name("vllm"), "--version"]
    said = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": ""}, text=True)
    assert re.search(r"^0\.\d+\.\d+", said, re.M)


@pytest.mark.imports_vllm
def test_our_plugin_leaves_vllm_serve_its_choice_of_front_end():
    code = """
from argparse import Namespace
from vllm.entrypoints.launchers.frontend_selection import ModelFacts, outside_rollout_scope
from vllm.plugins import load_general_plugins
question = Namespace(api_server_count=1), ModelFacts("generate", False, False, False)
before = outside_rollout_scope(*question)
load_general_plugins()
print(before, "|", outside_rollout_scope(*question))"""
    [*_, newest] = sorted(ROOT.glob(".venv-vllm-*"))
    env = {"PYTHONPATH": f"{newest}:{ROOT / 'handler'}", "VLLM_PLUGINS": "tsvllm"}
    said = subprocess.check_output([sys.executable, "-c", code], env=os.environ | env, text=True)
    assert said.endswith("general-plugin: tsvllm | None\n")


@pytest.mark.imports_vllm
def test_a_model_whose_code_does_not_import_names_the_import(tmp_path, monkeypatch):
    from vllm import ModelRegistry

    from tsvllm.config import load_target
    from tsvllm.engine.options import build, vllm_args
    from tsvllm.errors import TsvllmError

    (tmp_path / "seeing.py").write_text("import absent_vision_library")
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_3_8B | {"architectures": ["Seeing"]}))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(ModelRegistry, "models", dict(ModelRegistry.models))
    ModelRegistry.register_model("Seeing", "seeing:Seeing")
    # vLLM's child process takes many seconds to import vLLM, and then fails likewise.
    monkeypatch.setattr("vllm.model_executor.models.registry._SUBPROCESS_COMMAND", ["false"])
    args = vllm_args.parse(load_target(str(tmp_path), {"model_impl": "vllm"}, {}))
    with pytest.raises(TsvllmError, match=r"Seeing: importing seeing .*'absent_vision_library'"):
        build.engine_config(args)


def test_an_old_driver_is_named_before_anything_is_made(tmp_path, bare_python):
    folder = program(tmp_path / "bin" / "nvidia-smi", "echo 535.104.05").parent
    result = setup(tmp_path, bare_python, PATH=f"{folder}:{os.environ['PATH']}")
    assert result.returncode == 1
    assert "driver 580 or newer, not 535.104.05" in result.stderr
    assert not (tmp_path / "venv").exists()


@pytest.mark.parametrize("minor", [10, 15])
def test_a_python_with_no_wheel_is_named_before_anything_is_made(tmp_path, bare_python, minor):
    pretend = f"import sys; sys.version_info = (3, {minor}, 0)"
    script = f'[ "$1" = -V ] && echo Python 3.{minor} || exec {bare_python} -c "{pretend}; $2"'
    result = setup(tmp_path, program(tmp_path / "bin" / "python", script))
    assert result.returncode == 1
    assert f"no wheel for Python 3.{minor}" in result.stderr
    assert not (tmp_path / "venv").exists()
