"""`tsvllm check`, with a stand-in for nvidia-smi, and folders made to look like large models."""

import json
import shutil
from functools import partial

import pytest

from machines import A10, H100, T4, stand_in_cards, write_header
from models import LLAMA_3_8B, make_compiled_folder
from servers import ROOT, tsvllm, write_config
from tsvllm import cli
from tsvllm.deploy.check import memory
from tsvllm.system import machine
from tsvllm.system.machine import GIB, Device

pytestmark = pytest.mark.imports_vllm


@pytest.fixture
def cards(tmp_path, monkeypatch):
    return partial(stand_in_cards, tmp_path, monkeypatch)


@pytest.fixture
def check(tmp_path, capsys):
    def check(config=None, *more, handler=None, **engine):
        if config is None:
            config = tmp_path / "c.yaml"
            options = {"model": "model", "load_format": "dummy"} | engine
            handler = {"vllm_engine_config": options} | (handler or {})
            config.write_text(json.dumps({"handler": handler}, indent=1))
        code = cli.main(["check", str(config), *map(str, more), "--json"])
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
    assert report["memory"]["weights_bytes"] == pytest.approx(2 * 134_515_008, rel=1e-3)


def test_llamas_sizes(check, cards, llama):
    cards(H100, H100)
    memory = check(gpu_memory_utilization=0.92)["memory"]
    assert memory["weights_bytes"] == pytest.approx(2 * 8_030_261_248, rel=1e-4)
    assert memory["kv_bytes_per_token"] == 128 * 1024
    assert memory["full_length_requests"] == 56
    assert check(tensor_parallel_size=2)["memory"]["kv_bytes_per_token"] == 64 * 1024
    short = check(max_model_len="4K", device_memory_utilization=0.92)
    assert short["memory"]["full_length_requests"] == 113


def test_it_names_the_flag_for_a_checkpoints_mtp_heads(check, llama):
    assert "MTP" not in str(check()["notes"])
    (llama / "config.json").write_text(json.dumps(LLAMA_3_8B | {"num_nextn_predict_layers": 1}))
    assert '{"method": "mtp"' in " ".join(check()["notes"])


def test_an_estimate_warns_and_says_what_to_change(check, cards, llama):
    cards(A10)
    write_header(llama / "model.safetensors", BF16=15 * GIB)
    report = check(gpu_memory_utilization=0.75)
    assert report["errors"] == []
    assert "set max_model_len to" in report["warnings"][0]
    assert "This is an estimate" in report["warnings"][0]
    cards(T4)
    report = check(dtype="bfloat16")
    assert report["errors"] == []
    assert "set dtype to half" in report["warnings"][0]
    assert "may not fit" in report["warnings"][1]


def test_what_is_certain_to_fail_is_an_error(check, cards, llama):
    cards(T4)
    assert "needs 2 GPUs" in check(tensor_parallel_size=2)["errors"][0]
    assert "vLLM refuses the model" in check(max_model_len=9000)["errors"][0]
    write_header(llama / "model.safetensors", BF16=18 * GIB)
    assert "weights (18.0 GiB) are larger than T4" in check()["errors"][0]
    for lighter in ({"cpu_offload_gb": 8}, {"quantization": "fp8"}):
        assert check(**lighter)["errors"] == []
    assert check(cpu_offload_gb=8)["memory"]["weights_bytes"] == 10 * GIB


def test_float32_weights_are_counted_as_they_will_be_loaded(check, cards, llama):
    cards(A10)
    write_header(llama / "model.safetensors", F32=30 * GIB)
    assert check()["memory"]["weights_bytes"] == 15 * GIB


W4A16 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4}}},
}
GPT_OSS_120B = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "torch_dtype": "bfloat16",
    "quantization_config": {"quant_method": "mxfp4"},
}
QWEN_HYBRID = {"architectures": ["Qwen3NextForCausalLM"], "model_type": "qwen3_next"}
NEMOTRON_H = {
    "architectures": ["NemotronHForCausalLM"],
    "model_type": "nemotron_h",
    "num_hidden_layers": 8,
    "hybrid_override_pattern": "M-M*M-M-",
}


@pytest.mark.parametrize(
    ("model", "stored", "engine", "weights_gib", "kv_bytes"),
    [
        (LLAMA_3_8B | {"quantization_config": W4A16}, {"I32": 4, "BF16": 2}, {}, 6, 128 * 1024),
        # Half of its 36 layers keep only a window.
        (GPT_OSS_120B, {"U8": 57, "BF16": 4}, {}, 61, 2 * 18 * 8 * 64 * 2),
        (
            GPT_OSS_120B | {"quantization_config": None},
            {"BF16": 120},
            {"data_parallel_size": 2, "enable_expert_parallel": True},
            60,
            2 * 18 * 8 * 64 * 2,
        ),
        # One layer in four, and one in eight, has attention.
        (QWEN_HYBRID, {"BF16": 18}, {}, 18, 2 * 12 * 2 * 256 * 2),
        (NEMOTRON_H, {"BF16": 16}, {}, 16, 2 * 1 * 8 * 128 * 2),
    ],
    ids=["w4a16", "gpt-oss", "expert-parallel", "qwen3-next", "nemotron-h"],
)
def test_models_unlike_llama_fit(check, cards, llama, model, stored, engine, weights_gib, kv_bytes):
    cards(H100, H100)
    (llama / "config.json").write_text(json.dumps({k: v for k, v in model.items() if v}))
    write_header(llama / "model.safetensors", **{kind: gib * GIB for kind, gib in stored.items()})
    report = check(load_format="auto", **engine)
    assert (report["errors"], report["warnings"]) == ([], [])
    assert report["memory"]["weights_bytes"] == weights_gib * GIB
    assert report["memory"]["kv_bytes_per_token"] == kv_bytes


@pytest.mark.parametrize("model", ["s3://bucket/llama", "org/llama-GGUF:Q4_K_M"])
def test_a_model_that_only_the_engine_can_fetch_is_no_error(check, model):
    report = check(model=model, kv_cache_memory_bytes="1G")
    assert (report["errors"], report["warnings"]) == ([], [])


def test_a_model_with_a_config_file_of_options_alone(check, llama, tmp_path):
    (tmp_path / "f.yaml").write_text("max-model-len: 512\n")
    report = check(llama, "--config", tmp_path / "f.yaml", "--load-format", "dummy")
    assert (report["errors"], report["memory"]["max_model_len"]) == ([], 512)


def test_several_configs_are_checked_together(check, cards, llama, tmp_path):
    options = {"load_format": "dummy", "kv_cache_memory_bytes": None, "gpu_memory_utilization": 1}
    a, b = (write_config(tmp_path / f"{name}.yaml", llama, name, **options) for name in "ab")
    cards("81559, 81559, 9.0, H100")
    assert "add up to 2.00 (a: 1.00, b: 1.00)" in check(a, b)["errors"][0]
    report = check(a, b, "--on-demand")
    assert (report["errors"], list(report["memory_by_model"])) == ([], ["a", "b"])
    assert "two models are named 'a'" in check(a, a, "--on-demand")["errors"][0]


def test_a_standbys_memory_is_counted(check, cards, llama, monkeypatch):
    write_header(llama / "model.safetensors", BF16=15 * GIB)
    one_engine = 17 * GIB + memory.OVERHEAD_BYTES
    monkeypatch.setattr(machine, "cpu", lambda: Device("RAM", 32 * GIB, 30 * GIB))
    assert check()["warnings"] == []
    [warning] = check(handler={"standby": True})["warnings"]
    assert f"take about {2 * one_engine / GIB:.1f} GiB" in warning
    cards(H100)
    report = check(handler={"standby": True}, gpu_memory_utilization=0.9)
    assert "keeps 1 to 3 GiB of H100 and 15.0 GiB of RAM" in report["notes"][-1]
    assert report["warnings"] == []
    [warning] = check(handler={"standby": True}, gpu_memory_utilization=0.98)["warnings"]
    assert "a sleeping standby" in warning


def test_each_data_parallel_rank_has_its_own_cache(check, llama, monkeypatch):
    write_header(llama / "model.safetensors", BF16=GIB)
    monkeypatch.setattr(machine, "cpu", lambda: Device("RAM", 24 * GIB, 22 * GIB))
    assert check(kv_cache_memory_bytes="10G")["warnings"] == []
    [warning] = check(kv_cache_memory_bytes="10G", data_parallel_size=4)["warnings"]
    assert "each of 4 ranks has its own KV cache, 40.0 GiB together" in warning


def test_a_servers_file(check, llama, tmp_path):
    def check_with(flags, *more):
        models = "models: [model, {model: model, served_model_name: other}]"
        (tmp_path / "s.yaml").write_text(f"{models}\nserver:\n  load_format: dummy\n  {flags}\n")
        return check(tmp_path / "s.yaml", *more)

    report = check_with("port: 9000", "--max-model-len", "512")
    assert (report["errors"], report["memory_by_model"]["other"]["max_model_len"]) == ([], 512)
    assert "s.yaml:2: anyone who can reach" in check_with("host: 0.0.0.0")["errors"][0]
    assert "The nearest valid key is 'on_demand'" in check_with("on_demnad: true")["errors"][0]
    assert "s.yaml:4: bad value for 'seed'" in check_with("seed: any")["errors"][0]
    assert "need at least 2" in check_with("max_loaded: 1")["errors"][0]


def test_vllms_parser_judges_keys_and_values(check, llama):
    assert "c.yaml:6: unknown vLLM option 'max_num_seq'" in check(max_num_seq=1)["errors"][0]
    assert "c.yaml:6: bad value for 'max_num_seqs'" in check(max_num_seqs="many")["errors"][0]
    assert "tool-call-parser" in check(enable_auto_tool_choice=True)["errors"][0]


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
