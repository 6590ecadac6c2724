import pytest

from tsvllm.config import load_config
from tsvllm.config.document import read_document
from tsvllm.config.server_file import load_server
from tsvllm.measure.tune.config_file import write_tuned
from tsvllm.measure.tune.levels import Level, Setting, Targets

CHOICE = Level(Setting(12, 512), 20, Targets(1, 1))
CHOSEN = {"max_num_seqs": 12, "max_num_batched_tokens": 512}


def tuned(folder, text, output="out.yaml", **options):
    source = folder / "in.yaml"
    source.write_bytes(text.encode() if isinstance(text, str) else text)
    write_tuned(load_config(source, options, {}), CHOICE, folder / output)
    config = load_config(folder / output)
    assert config.engine.items() >= CHOSEN.items()
    assert config.limits.max_in_flight == 20
    return config, (folder / output).read_text()


def test_only_the_tuned_lines_change(tmp_path):
    before = """\
# 우리 모델
handler:
    vllm_engine_config:  # as for vllm serve
        model: "m"
        max-num-seqs: "8"  # a guess
        served_model_name:
            - a

    # for the audit
    access_log: yes
minWorkers: 1
"""
    after = before.replace('"8"  #', "12  #")
    after = after.replace("yes\n", "yes\n    limits:\n      max_in_flight: 20\n")
    after = after.replace("- a\n", "- a\n        max_num_batched_tokens: 512\n")
    assert tuned(tmp_path, before)[1] == after
    assert tuned(tmp_path, before.replace("\n", "\r\n").encode("utf-16"))[1] == after


@pytest.mark.parametrize(
    "text",
    [
        "handler: {vllm_engine_config: {model: m}, limits: {}}  # kept",
        "handler:\n  model_path: m  # kept\n  limits:\n  vllm_engine_config:\n",
        "---\nhandler:  # kept\n  limits: {max_in_flight: 3}\n  model_path: m\n",
        "handler:  # kept\n  model_path: m\n  chat_template: |\n    a\n\n",
        "handler:\n  vllm_engine_config:\n    max_num_seqs:  # kept\n    model: m\n",
        "---\n# kept\nmodel: m\nmax-num-seqs: 4\n",
    ],
)
def test_comments_stay_in_every_form_of_file(tmp_path, text):
    config, written = tuned(tmp_path, text, dtype="half")
    assert "# kept" in written
    assert (config.engine["model"], config.engine["dtype"]) == ("m", "half")


def test_the_copy_of_a_file_for_vllm_serve_keeps_its_port_its_key_and_its_readers(tmp_path):
    source, output = tmp_path / "in.yaml", tmp_path / "out.yaml"
    source.write_text("model: m  # kept\nport: 8000\napi-key: sk-secret\n")
    source.chmod(0o600)
    write_tuned(load_config(source, {}, {}), CHOICE, output)
    file = load_server(read_document(output))
    assert (file.server["port"], file.server["api_key"]) == (8000, ["sk-secret"])
    assert file.configs[0].engine.items() >= CHOSEN.items()
    assert "# kept" in output.read_text()
    assert output.stat().st_mode == source.stat().st_mode


def test_an_anchor_does_not_spread_the_new_value(tmp_path, capsys):
    text = "handler:\n  vllm_engine_config:\n    model: m\n    max_num_seqs: &n 4\n    seed: *n\n"
    assert tuned(tmp_path, text)[0].engine["seed"] == 4
    shared = "handler:\n  vllm_engine_config: &e {model: m}\n  custom: *e\n"
    assert tuned(tmp_path, shared)[0].custom == {"model": "m"}
    assert "comments are not kept" in capsys.readouterr().err


def test_a_copy_in_another_folder_still_finds_the_model_by_its_old_name(tmp_path):
    (tmp_path / "m").mkdir()
    config, written = tuned(tmp_path, "handler:\n  model_path: m  # kept\n", "deep/out.yaml")
    assert (config.model, config.served_names) == (str(tmp_path / "m"), ["m"])
    assert "# kept" in written
