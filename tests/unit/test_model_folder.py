"""A folder is refused only if vLLM's loader would fail on it."""

import json

import pytest

from machines import write_header
from tsvllm.config import Config
from tsvllm.deploy.check import weights
from tsvllm.deploy.check.model_folder import check_files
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
