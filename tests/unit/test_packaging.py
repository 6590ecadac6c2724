import json
import shutil
from pathlib import Path

import pytest
import yaml

from config_map import update_config_map
from servers import tsvllm, write_config
from tsvllm.config import load_config
from tsvllm.errors import ConfigError


@pytest.fixture
def package(tmp_path, tiny_model):
    shutil.copytree(tiny_model, tmp_path / "my model")

    def package(*options, name="org/tiny", expect=0, **settings):
        write_config(tmp_path / "c.yaml", "my model", name, **settings)
        env = {"TMPDIR": str(tmp_path), "XDG_STATE_HOME": str(tmp_path / "home")}
        result = tsvllm("package", "c.yaml", *options, cwd=tmp_path, env=env)
        assert result.returncode == expect, result.stderr
        return result.stderr if expect else tmp_path / result.stdout.strip()

    return package


def listing(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*")}


def test_weights_are_linked_however_large(package, tmp_path):
    with (tmp_path / "my model" / "more.bin").open("wb") as sparse:
        sparse.truncate(16 << 30)
    folder = package("--version", "2.0")
    assert folder == tmp_path / "model_store" / "org-tiny"
    assert load_config(folder / "model_config.yaml").model == str(tmp_path / "my model")
    assert sum(path.lstat().st_size for path in folder.rglob("*")) < 100_000
    manifest = json.loads((folder / "MAR-INF" / "MANIFEST.json").read_text())["model"]
    assert (manifest["modelVersion"], manifest["handler"]) == ("2.0", "openai_handler.py")


def test_a_copy_stands_alone(package, tmp_path):
    moved = package("--copy").rename(tmp_path / "elsewhere")
    shutil.rmtree(tmp_path / "my model")
    config = load_config(moved / "model_config.yaml")
    assert (config.find(config.engine["model"]) / "model.safetensors").is_file()


def test_torchserves_keys_are_filled_in(package):
    folder = package(top={"minWorkers": 2}, tensor_parallel_size=2, pipeline_parallel_size=2)
    keys = yaml.safe_load((folder / "model_config.yaml").read_text())
    expected = {
        "asyncCommunication": True,
        "maxWorkers": 2,
        "parallelType": "custom",
        "parallelLevel": 4,
    }
    assert keys.items() >= expected.items()


def test_packaging_again_leaves_no_stale_file_and_spares_what_is_linked(package, tmp_path):
    (tmp_path / "extra.py").touch()
    before = listing(tmp_path / "my model")
    assert "extra.py" in listing(package("--extra-files", "extra.py"))
    assert "extra.py" not in listing(package())
    assert listing(tmp_path / "my model") == before
    assert [path.name for path in (tmp_path / "model_store").iterdir()] == ["org-tiny"]


def test_a_failure_leaves_the_earlier_folder_whole(package, tmp_path):
    folder = package()
    before = listing(folder.parent)
    (tmp_path / "model_config.yaml").touch()
    assert "clashes" in package("--extra-files", "model_config.yaml", expect=2)
    assert listing(folder.parent) == before


def test_it_deletes_nothing_that_it_did_not_make(package, tmp_path):
    (tmp_path / "org-tiny").mkdir()  # where the archiver would stage, and empty unasked
    (tmp_path / "org-tiny" / "mine").touch()
    folder = package()
    assert (tmp_path / "org-tiny" / "mine").exists()
    (folder / "notes.txt").touch()
    assert "notes.txt" in package(expect=2)
    (tmp_path / "model_store" / "theirs").mkdir()
    assert "did not make it" in package("--name", "theirs", expect=2)


@pytest.mark.parametrize("option", ["--name=../up", "--name=a..b", "--version=a/b", "--name=한"])
def test_an_illegal_name_is_refused(package, option):
    assert "not legal" in package(option, expect=2)


def test_torchserves_word_for_the_store(package, tmp_path):
    assert package("--model-store", "out") == tmp_path / "out" / "org-tiny"


def test_a_snapshot_in_the_hubs_cache_is_named_after_its_repository(tmp_path, tiny_model):
    shutil.copytree(tiny_model, tmp_path / "models--org--tiny" / "snapshots" / "0e9e39f2")
    (tmp_path / "c.yaml").write_text("handler: {model_path: models--org--tiny/snapshots/0e9e39f2/}")
    assert tsvllm("package", "c.yaml", cwd=tmp_path).stdout == "model_store/org-tiny\n"


def test_no_secret_is_written_to_a_package(package, tmp_path, monkeypatch):
    remote = {"url": "redis://ann:SECRET-2@cache", "s3_secret_access_key": "SECRET-3"}
    engine = {"hf_token": "SECRET-1", "additional_config": remote}
    engine["hf_overrides"] = {"eos_token_id": 2, "pad_token": "<pad>"}
    custom = {"services": [{"api_key": "SECRET-4"}]}
    (tmp_path / "my model" / "c.yaml").symlink_to(tmp_path / "c.yaml")
    folder = package("--copy", handler={"custom": custom}, **engine)
    assert not any(b"SECRET-" in path.read_bytes() for path in folder.rglob("*.yaml"))
    config = load_config(folder / "model_config.yaml")
    assert (config.engine.items() >= engine.items(), config.custom) == (True, custom)
    secrets = tmp_path / "home" / "tsvllm" / "secrets"
    assert secrets.stat().st_mode & 0o077 == 0
    shutil.rmtree(secrets)  # as on another machine
    for variable in ("ADDITIONAL_CONFIG_URL", "ADDITIONAL_CONFIG_S3_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(f"TSVLLM_{variable}", "given")
    with pytest.raises(ConfigError, match="set the variable TSVLLM_CUSTOM_SERVICES_0_API_KEY"):
        load_config(folder / "model_config.yaml")
    monkeypatch.setenv("TSVLLM_CUSTOM_SERVICES_0_API_KEY", "given")
    config = load_config(folder / "model_config.yaml")
    assert config.custom == {"services": [{"api_key": "given"}]}
    assert ("hf_token" in config.engine, config.engine["hf_overrides"]["eos_token_id"]) == (
        False,
        2,
    )


def test_a_package_outlasts_an_update_of_its_config_map(tmp_path, tiny_model):
    mount = tmp_path / "mount"
    (tmp_path / "current").symlink_to(tiny_model)
    settings = {"chat_template": "chat.jinja", "extra_files": ["code"]}
    update_config_map(mount, 1, {"chat.jinja": "one", "code/words.py": "one"})
    write_config(mount / "c.yaml", tmp_path / "current", handler=settings)
    folder = tmp_path / tsvllm("package", mount / "c.yaml", cwd=tmp_path).stdout.strip()
    config = load_config(folder / "model_config.yaml").with_full_paths()
    update_config_map(mount, 2, {"chat.jinja": "two", "code/words.py": "two"})
    (tmp_path / "current").unlink()
    assert Path(config.engine["chat_template"]).read_text() == "two"
    assert (folder / "words.py").read_text() == "two"
    assert load_config(folder / "model_config.yaml").model == str(tiny_model)
