"""A command line of `vllm serve`, read without vLLM. test_vllm_options.py holds the two equal."""

import argparse
import subprocess
import sys

import pytest

from servers import ROOT
from tsvllm.config import treatments
from tsvllm.deploy import arguments
from tsvllm.errors import ConfigError


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(arguments.probe, "flags", lambda: pytest.fail("vLLM was asked"))

    def load(line, targets=(), flagged=()):
        words = {"vllm_options": line.split(), "targets": list(targets), "flagged": list(flagged)}
        [config], server = arguments.load_all(
            argparse.Namespace(**words, extra_files=[], handler=None)
        )
        return config, server

    return load


def test_the_model_may_stand_among_the_options(load):
    config, _ = load("--enforce-eager --seed 1 org/m --served-model-name a b")
    assert (config.engine["model"], config.served_names) == ("org/m", ["a", "b"])


def test_the_named_model_and_the_flags_win_over_the_file(load, tmp_path):
    (tmp_path / "f.yaml").write_text("model: a/b\nseed: 1\ndtype: half\nport: 1\nuds: s\n")
    config, server = load("--seed 2 --port 2", ["org/m"], ["f.yaml"])
    assert config.engine == {"model": "org/m", "seed": 2, "dtype": "half"}
    assert server == {"port": "2", "uds": "s"}


def test_a_path_in_vllms_file_counts_from_here_or_else_from_the_file(load, tmp_path):
    for name in ("settings/draft", "generation", "settings/generation"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "settings/f.yaml").write_text("generation-config: generation\nspec-model: draft")
    engine = load("org/m", flagged=["settings/f.yaml"])[0].with_full_paths().engine
    assert engine["generation_config"] == str(tmp_path / "generation")
    assert engine["spec_model"] == str(tmp_path / "settings/draft")


def test_a_path_on_the_command_line_counts_from_here(load, tmp_path):
    (tmp_path / "draft").mkdir()
    config, _ = load('--spec-model draft -sc {"model":"draft"}', [str(ROOT / "model_config.yaml")])
    assert config.engine["spec_model"] == str(tmp_path / "draft")
    assert config.engine["speculative_config"] == {"model": str(tmp_path / "draft")}


def test_options_that_become_keys_of_ours(load, tmp_path):
    config, _ = load("org/m --shutdown-timeout 7 --no-disable-uvicorn-access-log")
    assert (config.limits.drain_timeout_s, config.access_log) == (7, True)
    assert config.engine == {"model": "org/m"}
    (tmp_path / "c.yaml").write_text(
        "handler:\n limits: {drain_timeout_s: 3}\n"
        " vllm_engine_config: {model: m, shutdown_timeout: 9}"
    )
    assert load("c.yaml")[0].limits.drain_timeout_s == 3
    assert load("c.yaml --shutdown-timeout 0")[0].limits.drain_timeout_s == 0


def test_an_option_that_acts_differently_gets_a_note(load, capsys):
    config, _ = load("org/m --api-server-count 4 --enable-sleep-mode")
    assert config.engine == {"model": "org/m", "enable_sleep_mode": True}
    said = capsys.readouterr().err
    assert "note: api_server_count: each replica has one front end" in said
    assert "/sleep and /wake_up are not served" in said


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("--profiler-config.profiler torch", "/start_profile .* Use `vllm serve`"),
        ("--headless", "`vllm serve --headless` on the other machines"),
        ("--api-server-count 0", "`vllm serve --headless`"),
        ("--grpc", "--grpc-port"),
        ("--shutdown-timeout soon", "must be a number"),
    ],
)
def test_a_refusal_gives_the_reason_and_the_alternative(load, line, said):
    with pytest.raises(ConfigError, match=said):
        load(f"org/m {line}")


def test_the_manual_states_every_treatment():
    page = (ROOT / "docs" / "configuration.md").read_text()
    for table in ("SERVER", "TRANSLATED", "UNUSED", "NOTED", "REFUSED", "NEEDS_ROUTES"):
        for option in getattr(treatments, table):
            assert f"`--{option.replace('_', '-')}`" in page


@pytest.mark.parametrize("command", ["", "serve", "check", "package", "bench", "triton"])
def test_help_imports_neither_torch_nor_vllm(command):
    words = [sys.executable, "-X", "importtime", "-m", "tsvllm", *command.split(), "--help"]
    result = subprocess.run(words, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "usage: tsvllm" in result.stdout
    assert imported & {"tsvllm.cli", "torch", "vllm"} == {"tsvllm.cli"}
