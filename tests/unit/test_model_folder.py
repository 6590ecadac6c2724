"""A folder is refused only if vLLM's loader would fail on it."""

import http.server
import json
import threading

import pytest
from huggingface_hub import constants

from machines import write_header
from tsvllm.config import Config
from tsvllm.deploy.check import weights
from tsvllm.deploy.check.model_folder import check_adapter, check_files
from tsvllm.deploy.check.model_source import check_model
from tsvllm.errors import ConfigError


@pytest.fixture
def config(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    return Config({"model": str(tmp_path)})


def write_index(folder, *shards):
    weight_map = {f"w{number}": shard for number, shard in enumerate(shards)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def loaded(config):
    check_files(config)
    return weights.loaded_bytes(config, 2)


def test_what_macos_leaves_beside_a_file_is_no_weights(config, tmp_path):
    write_header(tmp_path / "model.safetensors", BF16=100)
    (tmp_path / "._model.safetensors").write_bytes(b"\0\5\26\7 Mac OS X")
    assert loaded(config) == 100


def test_mistrals_file_wins_over_an_index_that_is_left_over(config, tmp_path):
    write_header(tmp_path / "consolidated.safetensors", BF16=100)
    write_index(tmp_path, "model-1-of-2.safetensors", "model-2-of-2.safetensors")
    assert loaded(config) == 100


def test_the_index_says_which_files_count(config, tmp_path):
    write_header(tmp_path / "shards" / "one.safetensors", BF16=100, I32=8)
    (tmp_path / "unfinished.safetensors").touch()
    write_index(tmp_path, "shards/one.safetensors")
    assert loaded(config) == 108
    write_index(tmp_path, "shards/one.safetensors", "two.safetensors")
    with pytest.raises(ConfigError, match=r"lacks two\.safetensors"):
        check_files(config)


def test_no_weights_or_a_pointer_in_place_of_them(config, tmp_path):
    with pytest.raises(ConfigError, match="holds no weights"):
        check_files(config)
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ConfigError, match="Git LFS"):
        check_files(config)


def test_an_adapter_of_too_high_a_rank(config, tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"r": 32}')
    with pytest.raises(ConfigError, match="has rank 32, and the model's max_lora_rank is 16"):
        check_adapter(config, "sql", str(tmp_path))
    check_adapter(config.with_engine(max_lora_rank=32), "sql", str(tmp_path))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub of our own that answers as each model's name says, and a cache with one model."""
    asked = []
    answers = {"gated": (403, "GatedRepo"), "busy": (503, ""), "mistral": (404, "EntryNotFound")}

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            status, code = answers.get(self.path.split("/")[2], (401, "RepoNotFound"))
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    (tmp_path / "models--meta-llama--Llama-3.2-3B" / "snapshots" / "abc").mkdir(parents=True)
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as site:
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{site.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        yield asked
        site.shutdown()


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("llama3.2:3b", "a name of Ollama's.* is 'meta-llama/Llama-3.2-3B'"),
        ("meta-lama/Llama-3.2-3B", "no such model.* is 'meta-llama/Llama-3.2-3B'"),
        ("qwen3:8b", r"search=qwen3-8b$"),
        ("wieghts", "is 'weights'"),
        ("org/gated", "accept its terms"),
        ("org/a--b", "no hub id is spelt that way"),
    ],
)
def test_a_name_that_cannot_load_is_refused_with_the_nearest(hub, tmp_path, name, said):
    (tmp_path / "weights").mkdir()
    (tmp_path / "weights" / "config.json").touch()
    with pytest.raises(ConfigError, match=said):
        check_model(Config({"model": name}, folder=tmp_path))


def test_a_name_that_may_load_is_let_through(hub):
    for name in ("meta-llama/Llama-3.2-3B", "s3://bucket/x", "org/x-GGUF:Q4_K_M"):
        check_model(Config({"model": name}))
    assert hub == []
    for name in ("org/busy", "org/mistral"):
        check_model(Config({"model": name}))
    assert len(hub) == 2
