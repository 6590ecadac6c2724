"""`scripts/setup` on machines that this one is not. pip has no index, so nothing is downloaded."""

import os
import subprocess
import sys

import pytest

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
