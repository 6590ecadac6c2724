"""`tsvllm check`, with a stand-in for nvidia-smi and folders made to look compiled."""

import json
import os
import shutil

import pytest

from models import LLAMA_3_8B, make_compiled_folder
from servers import ROOT, tsvllm, write_config
from tsvllm import cli
from tsvllm.config import Config
from tsvllm.deploy.check import placement
from tsvllm.errors import ConfigError
from tsvllm.system import machine
from tsvllm.worker.torchserve import devices

H100, A10, T4 = "81559, 81000, 9.0, H100", "23028, 22700, 8.6, A10", "15360, 15000, 7.5, T4"


@pytest.fixture
def cards(tmp_path, monkeypatch):
    def install(*rows):
        tool = tmp_path / "bin" / "nvidia-smi"
        tool.parent.mkdir(exist_ok=True)
        lines = [f"echo '{index}, GPU-{index}abc, {row}'" for index, row in enumerate(rows)]
        tool.write_text("\n".join(["#!/bin/sh", *lines]))
        tool.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tool.parent}:{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return install


@pytest.fixture
def check(tmp_path, capsys):
    def check(config=None, adapters=None, **engine):
        if config is None:
            config = tmp_path / "c.yaml"
            options = {"model": "model", "load_format": "dummy"} | engine
            handler = {"vllm_engine_config": options, "adapters": adapters or {}}
            config.write_text(json.dumps({"handler": handler}, indent=1))
        code = cli.main(["check", str(config), "--json"])
        output = capsys.readouterr().out
        report = json.loads(output[output.index('{\n  "format_version"') :])
        assert code == (0 if report["ok"] else 2)
        return report

    return check


@pytest.fixture
def llama(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text(json.dumps(LLAMA_3_8B))
    return tmp_path / "model"


def test_the_shipped_config_passes_on_this_machine():
    result = tsvllm("check", ROOT / "model_config.yaml", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["errors"]) == (0, [])
    assert report["memory"]["kv_bytes_per_token"] == 2 * 30 * 3 * 64 * 2


def test_llamas_sizes(check, cards, llama):
    cards(H100, H100)
    memory = check()["memory"]
    assert memory["weights_bytes"] == pytest.approx(2 * 8_030_261_248, rel=1e-4)
    assert memory["kv_bytes_per_token"] == 128 * 1024
    assert memory["full_length_requests"] == 56
    assert check(tensor_parallel_size=2)["memory"]["kv_bytes_per_token"] == 64 * 1024
    assert check(max_model_len="4K")["memory"]["full_length_requests"] == 113


def test_what_does_not_fit_names_the_setting_to_change(check, cards, llama):
    cards(A10)
    assert "set max_model_len to" in check(gpu_memory_utilization=0.75)["errors"][0]
    assert "needs 2 GPUs" in check(tensor_parallel_size=2)["errors"][0]
    cards(T4)
    report = check(dtype="bfloat16")
    assert "tensor_parallel_size" in report["errors"][0]
    assert "set dtype to half" in report["warnings"][0]


def test_vllms_parser_judges_keys_and_values(check, llama):
    assert "c.yaml:6: unknown vLLM option 'max_num_seq'" in check(max_num_seq=1)["errors"][0]
    assert "c.yaml:6: bad value for 'max_num_seqs'" in check(max_num_seqs="many")["errors"][0]
    assert "tool-call-parser" in check(enable_auto_tool_choice=True)["errors"][0]


def test_a_missing_shard_or_an_lfs_pointer(check, tmp_path, tiny_model):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "Git LFS" in check(write_config(tmp_path / "c.yaml", model))["errors"][0]
    (model / "model.safetensors.index.json").write_text('{"weight_map": {"w": "two.safetensors"}}')
    assert "lacks two.safetensors" in check(tmp_path / "c.yaml")["errors"][0]


def test_the_llama_examples(check, cards, llama, tmp_path):
    examples = shutil.copytree(ROOT / "examples" / "llama3", tmp_path / "examples")
    make_compiled_folder(examples / "rbln_model" / "Meta-Llama-3-8B-Instruct")
    assert check(examples / "npu.yaml")["errors"] == []
    cards(A10)
    weights = shutil.copytree(llama, examples / "meta-llama" / "Meta-Llama-3-8B-Instruct")
    (weights / "pytorch_model.bin").touch()
    report = check(examples / "gpu.yaml")
    assert (report["errors"], report["memory"]["full_length_requests"]) == ([], 3)


@pytest.mark.parametrize("decoder", ["decoder_batch_4", "decoder"])
def test_a_compiled_folder_in_either_form_and_its_missing_files(check, tmp_path, decoder):
    folder = make_compiled_folder(tmp_path / "model", ("prefill", decoder))
    assert check()["errors"] == []
    (folder / f"{decoder}.rbln").unlink()
    assert check()["errors"] == [f"the compiled model lacks {folder / decoder}.rbln"]


@pytest.mark.parametrize(
    ("engine", "compiled", "kind", "said"),
    [
        (
            {"max_num_seqs": 8},
            {},
            "warnings",
            "max_num_seqs: 8 is overridden; the compiled model has 4",
        ),
        ({"max_model_len": 99}, {}, "warnings", "max_model_len: 99 is overridden"),
        ({"block_size": 16, "enable_prefix_caching": False}, {}, "warnings", "has 8192"),
        ({"dtype": "half"}, {"dtype": "float32"}, "warnings", "dtype: half is overridden"),
        ({}, {"kvcache_num_blocks": 2}, "warnings", "only 2 full-length"),
        ({"max_num_batched_tokens": 8192}, {}, "errors", "prefill_chunk_size, 128"),
        ({"tensor_parallel_size": 4}, {}, "errors", "tensor_parallel_size must be 1"),
        ({"speculative_config": {"method": "ngram"}}, {}, "errors", "speculative_config"),
        ({"additional_config": {"sub_block_size": 192}}, {}, "errors", "192, must be a multiple"),
        ({"enable_lora": True}, {}, "errors", "and none were"),
        ({}, {"lora_config": {"adapters": []}}, "errors", "and some were"),
        ({}, {"kvcache_partition_len": 4096}, "errors", "must equal"),
        ({}, {"batch_size": None}, "errors", "lacks 'batch_size'"),
        ({}, {"batch_size": "4"}, "errors", "whole number"),
        ({}, {"use_inputs_embeds": True}, "errors", "torch_artifacts.pth"),
        ({}, {"_meta": {}}, "errors", "compile again"),
    ],
)
def test_what_a_compiled_model_overrides_or_forbids(check, tmp_path, engine, compiled, kind, said):
    make_compiled_folder(tmp_path / "model", **compiled)
    assert said in "\n".join(check(**engine)[kind])


def config(name="m", top=None, **engine):
    return Config({"model": name} | engine, top or {})


def test_workers_spread_over_the_cards_and_share_one_only_if_they_fit(cards):
    cards(H100, H100)
    chat = config("chat", {"minWorkers": 2}, gpu_memory_utilization=0.7)
    small = config("embed", gpu_memory_utilization=0.2)
    placed = placement.place([chat, small], machine.gpus())
    assert [c.torchserve["deviceIds"] for c in placed] == [[0, 1], [0]]
    with pytest.raises(ConfigError, match=r"GPU 0 \(H100\) add up to 1.63"):
        placement.place([chat, config("embed")], machine.gpus())


def test_an_outer_device_list_is_respected(cards, monkeypatch):
    cards(T4, A10, H100)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-2a,1")
    assert [gpu.name for gpu in machine.gpus()] == ["H100", "A10"]
    split = config(top={"parallelType": "custom", "parallelLevel": 2}, tensor_parallel_size=2)
    assert devices.choose(split, 0, "0,1", "2,3") == "2,3"
    assert devices.choose(split, 2, "2,3", None) == "2,3"
    assert devices.choose(config(), 1, "5,GPU-x", "5,GPU-x") == "GPU-x"
    assert devices.choose(config(tensor_parallel_size=2), 1, "2,3", "2,3") == "2,3"
    assert devices.choose(config(), 0, "", "") == ""
    assert devices.choose(config(), None, None, None) is None
