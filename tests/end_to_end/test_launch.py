"""`serve` exits non-zero with the real cause, and leaves nothing behind."""

import shutil
import socket

import pytest

from servers import (
    BIN,
    PATIENCE_S,
    START_TIMEOUT_S,
    Process,
    Server,
    assert_all_end,
    free_ports,
    tsvllm,
    wait_for,
    write_config,
)
from tsvllm.controller.launch.ports import find_management_port


def failure(folder, config, *options, **settings):
    with Server(folder, config, *options, **settings) as server:
        family = set()
        wait_for(
            lambda: family.update(server.family()) or server.process.poll() is not None,
            START_TIMEOUT_S,
        )
        assert server.process.returncode != 0
        assert_all_end(family)
        assert "Traceback" not in server.output
        return server.output[server.output.index("tsvllm: ") :]


def test_a_misspelt_vllm_key_is_named_with_its_line(tmp_path, tiny_model):
    config = tmp_path / "mine.yaml"
    config.write_text(
        f"handler:\n  vllm_engine_config:\n    model: {tiny_model}\n    max_modle_len: 9\n"
    )
    said = failure(tmp_path, config)
    assert "mine.yaml:4: unknown vLLM option 'max_modle_len'" in said
    assert "'max_model_len'" in said


def test_a_value_that_the_engine_refuses_is_named(tmp_path, tiny_model):
    config = write_config(tmp_path / "c.yaml", tiny_model, max_num_batched_tokens=-5)
    assert "max_num_batched_tokens: Input should be greater" in failure(tmp_path, config)


def test_too_little_memory(tmp_path, tiny_model):
    config = write_config(tmp_path / "c.yaml", tiny_model, kv_cache_memory_bytes=100_000)
    said = failure(tmp_path, config)
    assert "KV cache" in said
    assert len(said.splitlines()) == 2


def test_a_handler_that_does_not_import(tmp_path, tiny_model):
    (tmp_path / "mine.py").write_text("import a_missing_module\n")
    config = write_config(tmp_path / "c.yaml", tiny_model)
    assert "a_missing_module" in failure(tmp_path, config, "--handler", "mine.py")


def test_a_missing_or_truncated_model(tmp_path, tiny_model):
    config = write_config(tmp_path / "c.yaml", tmp_path / "model")
    assert "there is no" in failure(tmp_path, config)
    weights = shutil.copytree(tiny_model, tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    assert "model.safetensors is truncated" in failure(tmp_path, config)


def test_no_java(tmp_path, tiny_model):
    config = write_config(tmp_path / "c.yaml", tiny_model)
    hide_ours = "import sys; sys.prefix = '/none'; from tsvllm.cli import main; sys.exit(main())"
    command = [BIN / "python", "-c", hide_ours, "serve"]
    said = failure(tmp_path, config, command=command, env={"PATH": "", "JAVA_HOME": ""})
    assert "needs Java" in said
    assert "install -y openjdk-17" in said


@pytest.mark.parametrize("offset", [0, 3, 4])
def test_a_named_port_in_use(tiny_model, offset):
    port = free_ports()
    with socket.create_server(("127.0.0.1", port + offset)):
        result = tsvllm("serve", tiny_model, "--port", port, "--grpc-port", port + 3)
    assert result.returncode == 1
    assert f"127.0.0.1:{port + offset}" in result.stderr
    assert "Address already in use" in result.stderr


def test_the_next_two_ports_need_not_be_free(tiny_model, tmp_path):
    port = free_ports()
    command = [BIN / "tsvllm", "serve", tiny_model, "--on-demand", "--port", port]
    with (
        socket.create_server(("127.0.0.1", port + 1)),
        socket.create_server(("127.0.0.1", port + 2)),
        Process([*command, "--state-dir", tmp_path / "state"], tmp_path, port) as server,
    ):
        server.wait_ready()
        assert "unloaded" in tsvllm("status", "--port", port).stdout
    assert find_management_port(port) == port + 1


def test_another_host_needs_a_key(tiny_model):
    result = tsvllm(
        "serve", tiny_model, "--host", "0.0.0.0", "--port", free_ports(), timeout=PATIENCE_S
    )
    assert result.returncode == 2
    assert "--allow-no-key" in result.stderr


def test_shares_that_cannot_fit_are_refused(tmp_path, tiny_model):
    share = {"gpu_memory_utilization": 0.6, "kv_cache_memory_bytes": None}
    configs = [write_config(tmp_path / f"{name}.yaml", tiny_model, name, **share) for name in "ab"]
    assert "add up to 1.20 (a: 0.60, b: 0.60)" in failure(tmp_path, *configs)


def test_two_models_may_not_share_a_name(tmp_path, tiny_model):
    config = write_config(tmp_path / "c.yaml", tiny_model)
    assert "two models are named 'tiny'" in failure(tmp_path, config, config)
