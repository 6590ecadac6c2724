"""`tsvllm triton import` and `export`, through the command line and vLLM's own parser."""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from huggingface_hub import constants

from tsvllm.cli import main
from tsvllm.config import load_config
from tsvllm.triton.repository import pbtxt

VLLM = 'backend: "vllm"\ninstance_group [{ count: 1, kind: KIND_MODEL }]\n'
MODEL = {"model": "org/base"}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)  # the models' names are made up


@pytest.fixture
def triton(capsys):
    def run(*words, code=0):
        exit_code = main(["triton", *words])
        output = "".join(capsys.readouterr())
        assert exit_code == code, output
        return output

    return run


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, (str, bytes)) else json.dumps(content)
        Path(name).write_bytes(text.encode() if isinstance(text, str) else text)


def write_config(engine=None, top=None, **handler):
    engine = {"model": "org/base", "served_model_name": "m"} | (engine or {})
    document = (top or {}) | {"handler": {"vllm_engine_config": engine, **handler}}
    write({"in.yaml": yaml.safe_dump(document)})


def snapshot(folder="repo"):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_import_carries_engine_adapters_and_instances(triton):
    engine = MODEL | {"max_num_seqs": 64.0, "enable_lora": "true", "revision": "1.10"}
    write(
        {
            "repo/chat/config.pbtxt": 'name: "chat" backend: "vllm" # a comment\n'
            "instance_group { count: 2 kind: KIND_GPU gpus: [1, 3] }",
            "repo/chat/1/model.json": engine,
            "repo/chat/1/multi_lora.json": {"sql": "org/sql"},
        }
    )
    assert triton("import", "repo").endswith("chat: wrote chat.yaml\n")  # and no notes
    config = load_config(Path("chat.yaml"))
    assert config.engine == engine | {"enable_lora": True, "served_model_name": ["chat"]}
    assert config.adapters == {"sql": "org/sql"}
    assert config.torchserve == {"minWorkers": 4, "maxWorkers": 4, "deviceIds": [1, 3]}


def test_import_names_all_that_it_leaves_out(triton):
    write(
        {
            "repo/chat/config.pbtxt": """backend: "vllm"
                instance_group { kind: KIND_GPU rate_limiter { priority: 2 } }
                response_cache { enable: true }
                input { name: "mood" data_type: TYPE_STRING dims: 1 }
                parameters { key: "REPORT_CUSTOM_METRICS" value { string_value: "true" } }""",
            "repo/chat/2/model.json": {"model": "org/old"},
            "repo/chat/10/model.json": '{"model": "org/new", "use_v2_block_manager": true, '
            '"seed": 1, "seed": 2, "quantization": null, "tokenizer": "/no/such/tokenizer"}',
            "repo/chat/10/multi_lora.json": {"unused": "x"},
            "repo/chat/10/notes.txt": "",
            "repo/resnet/config.pbtxt": 'platform: "onnxruntime_onnx"',
            "repo/pipeline/config.pbtxt": 'platform: "ensemble"',
            "repo/bare/1/model.onnx": "",
        }
    )
    output = triton("import", "repo", "--out", "out")
    saved = Path("out/chat.yaml").read_text()
    for lost in (
        *("rate_limiter", "on every GPU", "response_cache", "'mood'", "REPORT_CUSTOM_METRICS"),
        *("2: this version is not imported", "'use_v2_block_manager': true", "'seed' is set twice"),
        *("'quantization' is null", "/no/such/tokenizer does not exist"),
        *("10/multi_lora.json: not imported", "10/notes.txt: not imported"),
    ):
        assert lost in output
        assert lost in saved
    assert "resnet: not imported: its backend is onnxruntime_onnx" in output
    assert "pipeline: not imported: it is an ensemble" in output
    assert "bare: not imported: it has no config.pbtxt" in output
    engine = load_config(Path("out/chat.yaml")).engine
    assert (engine["model"], engine["seed"]) == ("org/new", 2)


def test_import_takes_the_version_that_triton_serves_and_finds_its_files(triton):
    write(
        {
            "repo/m/config.pbtxt": VLLM + "version_policy { specific { versions: [1] } }",
            "repo/m/1/model.json": {"model": "weights"},
            "repo/m/1/weights/config.json": {},
            "repo/m/2/model.json": MODEL,
        }
    )
    assert "weights: not imported" not in triton("import", "repo", "--out", "elsewhere")
    assert load_config(Path("elsewhere/m.yaml")).model == str(Path("repo/m/1/weights").resolve())


def test_a_hub_id_is_not_taken_for_the_model_folder_of_that_name(triton, monkeypatch):
    write({"repo/gpt2/config.pbtxt": VLLM, "repo/gpt2/1/model.json": {"model": "gpt2"}})
    monkeypatch.chdir("repo")
    triton("import", ".", "--out", "../out")
    assert load_config(Path("../out/gpt2.yaml")).model == "gpt2"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_import_reads_files_saved_on_windows(triton, encoding):
    files = {"config.pbtxt": VLLM, "1/model.json": '{\n"model": "org/모델"\n}\n'}
    write({f"repo/m/{k}": v.replace("\n", "\r\n").encode(encoding) for k, v in files.items()})
    triton("import", "repo")
    assert load_config(Path("m.yaml")).model == "org/모델"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"config.pbtxt": VLLM + "bakend: 1"}, "config.pbtxt:3: "),
        ({"config.pbtxt": 'backend: "vllm'}, "config.pbtxt:1: "),
        ({"config.pbtxt": VLLM + 'name: "other"'}, "config.pbtxt: name is 'other'"),
        ({"config.pbtxt": ""}, "config.pbtxt names no backend"),
        ({"config.pbtxt": VLLM + "version_policy { specific { versions: 7 } }"}, "version_policy"),
        ({"2/readme": ""}, "cannot read repo/bad/2/model.json"),
        ({"1/model.json": '{\n"model": "a"\n"seed": 1}'}, "model.json:3: not valid JSON"),
        ({"1/model.json": "[" * 100_000}, "model.json: not valid JSON"),
        ({"1/model.json": []}, "model.json: expected a JSON object"),
        ({"1/model.json": {"seed": 1}}, "model.json: 'model' must be"),
        ({"1/model.json": MODEL | {"dtype": "huge"}}, "model.json: bad value for 'dtype'"),
        ({"1/model.json": MODEL | {"enable_lora": True}}, "multi_lora.json is missing"),
        (
            {"1/model.json": MODEL | {"enable_lora": True}, "1/multi_lora.json": {"a": 1}},
            "multi_lora.json: adapter 'a'",
        ),
        (
            {
                "config.pbtxt": 'backend: "vllm" instance_group { kind: KIND_GPU gpus: 0 }',
                "1/model.json": MODEL | {"tensor_parallel_size": 2},
            },
            "config.pbtxt: instance_group",
        ),
    ],
)
def test_a_malformed_model_is_named_and_the_others_are_imported(triton, files, message):
    sound = {"config.pbtxt": VLLM, "1/model.json": MODEL}
    write({f"repo/good/{name}": content for name, content in sound.items()})
    write({f"repo/bad/{name}": content for name, content in (sound | files).items()})
    assert message in triton("import", "repo", code=2)
    assert [path.name for path in Path().glob("*.yaml")] == ["good.yaml"]


def test_import_refuses_what_is_no_repository_of_vllm_models(triton):
    write({"repo/m/config.pbtxt": 'backend: "python"'})
    assert "cannot read absent" in triton("import", "absent", code=2)
    assert "is one model" in triton("import", "repo/m", code=2)
    assert "holds no model of Triton's vLLM backend" in triton("import", "repo", code=2)


def test_import_replaces_a_yaml_only_when_told(triton):
    write({"repo/m/config.pbtxt": VLLM, "repo/m/1/model.json": MODEL, "m.yaml": "mine"})
    assert "m.yaml exists" in triton("import", "repo", code=2)
    assert Path("m.yaml").read_text() == "mine"
    triton("import", "repo", "--force")
    assert load_config(Path("m.yaml")).model == "org/base"


def test_a_key_in_a_note_cannot_become_a_setting(triton):
    key = "x\nresponseTimeout: 1\u2028startupTimeout: 1\n#"
    write({"repo/m/config.pbtxt": VLLM, "repo/m/1/model.json": MODEL | {key: 1}})
    assert "responseTimeout" in triton("import", "repo")
    assert set(load_config(Path("m.yaml")).torchserve) == {"minWorkers", "maxWorkers"}


def test_damaged_files_are_imported_or_refused_by_name(capsys):
    chance = random.Random(0)
    sound = {
        "config.pbtxt": VLLM + 'parameters { key: "a" value { string_value: "b" } }',
        "1/model.json": json.dumps(MODEL | {"enable_lora": True, "hf_overrides": {"a": [1]}}),
        "1/multi_lora.json": json.dumps({"sql": "org/sql"}),
    }
    codes = set()
    for _ in range(300):
        name = chance.choice(list(sound))
        data, at = sound[name].encode(), chance.randrange(len(sound[name]))
        piece = chance.choice([b"", b"\xff", b"\0", b"\\", b'"', b"{", b"]", b"-9", b"\\ud800"])
        damaged = {name: data[:at] + piece + data[at + chance.randrange(4) :]}
        write({f"repo/m/{file}": content for file, content in (sound | damaged).items()})
        codes.add(code := main(["triton", "import", "repo", "--force"]))
        if code:
            assert "repo" in capsys.readouterr().err
        else:
            assert load_config(Path("m.yaml")).served_names[0] == "m"
    assert codes == {0, 2}


def test_the_vllm_form_holds_final_values_that_vllm_takes(triton):
    from vllm import AsyncEngineArgs

    write({"weights/config.json": {}, "질의/adapter_config.json": {}})
    options = {"model": "weights", "max-model-len": "4k", "no_enable_prefix_caching": True}
    write_config(options | {"tool_call_parser": "hermes"}, adapters={"sql": "질의"})
    output = triton("export", "in.yaml", "repo", "--as", "vllm")
    engine = json.loads(Path("repo/m/1/model.json").read_text())
    assert engine == {
        "model": str(Path("weights").resolve()),
        "served_model_name": ["m"],
        "max_model_len": 4000,
        "enable_prefix_caching": False,
        "enable_lora": True,
    }
    assert AsyncEngineArgs(**engine).max_model_len == 4000
    adapters = json.loads(Path("repo/m/1/multi_lora.json").read_text())
    assert adapters == {"sql": str(Path("질의").resolve())}
    assert pbtxt.read(Path("repo/m/config.pbtxt"))["backend"] == "vllm"
    assert "tool_call_parser has no equivalent" in output
    assert "weights is not copied" in output
    assert "질의 is not ASCII" in output


def test_import_after_export_gives_the_same_settings(triton):
    chance = random.Random(0)
    text = 'a "b"\n\\ {{ c }} # 한글 😀 \' } backend: "x"'
    engine = {
        "max_model_len": 512,
        "dtype": "float16",
        "gpu_memory_utilization": 0.5,
        "enable_prefix_caching": False,
        "enable_lora": True,
        "tensor_parallel_size": 2,
        "served_model_name": ["org/alias", "1.10"],
        "hf_overrides": {"a": {"b": "1e3", "c": [1, None, text]}},
        "compilation_config": {"cudagraph_capture_sizes": [1, 2]},
        "chat_template": text,
        "tool_call_parser": "hermes",
    }
    top = {"minWorkers": 3, "deviceIds": [4, 2], "startupTimeout": 9, "asyncCommunication": True}
    handler = {"adapters": {text: "org/sql"}, "limits": {"max_n": 2}, "custom": {"a": text}}

    def some(values):
        return {key: value for key, value in values.items() if chance.random() < 0.5}

    for number in range(40):
        document = {"handler": {"vllm_engine_config": MODEL | some(engine), **some(handler)}}
        write({"in.yaml": yaml.safe_dump(some(top) | document)})
        triton("export", "in.yaml", f"repo{number}", "--as", "vllm")
        triton("import", f"repo{number}", "--out", f"out{number}")
        (back,) = Path(f"out{number}").iterdir()
        assert load_config(back) == load_config(Path("in.yaml"))


def test_edits_made_in_the_repository_win_on_the_way_back(triton):
    write_config({"seed": 1}, top={"minWorkers": 2, "startupTimeout": 9})
    triton("export", "in.yaml", "repo", "--as", "vllm")
    fields = Path("repo/m/config.pbtxt").read_text().replace("count: 2", "count: 3")
    write({"repo/m/config.pbtxt": fields, "repo/m/1/model.json": {"model": "org/new"}})
    triton("import", "repo")
    config = load_config(Path("m.yaml"))
    assert config.engine == {"model": "org/new", "served_model_name": ["m"]}
    assert config.torchserve == {"minWorkers": 3, "maxWorkers": 3, "startupTimeout": 9}


@pytest.mark.parametrize("form", ["vllm", "python", "ensemble"])
def test_export_names_what_has_no_effect_on_triton(triton, form):
    write_config(
        {"served_model_name": ["m", "alias"], "response_role": "bot", "seed": 3},
        top={"minWorkers": 2, "maxWorkers": 4, "jobQueueSize": 5},
        limits={"max_in_flight": 3, "engine_retries": 1},
        chat_template="{{ messages }}",
        access_log=True,
    )
    output = triton("export", "in.yaml", "repo", "--as", form)
    for key in ("alias", "response_role", "maxWorkers", "jobQueueSize", "engine_retries"):
        assert key in output
    assert "access_log" in output
    assert "seed" not in output
    assert ("max_in_flight" in output) == ("chat_template" in output) == (form == "vllm")


def test_export_refuses_a_bad_option_or_name_and_writes_nothing(triton):
    write_config({"max_model_lenn": 5})
    assert "in.yaml:3: unknown vLLM option" in triton("export", "in.yaml", "repo", code=2)
    write_config()
    assert "--name" in triton("export", "in.yaml", "repo", "--name", "../m", code=2)
    assert [path.name for path in Path().iterdir()] == ["in.yaml"]


def test_a_second_export_replaces_the_first_and_keeps_the_users_files(triton):
    write_config()
    triton("export", "in.yaml", "fresh", "--as", "vllm")
    triton("export", "in.yaml", "repo", "--as", "ensemble")
    mine = {"repo/m/notes.txt": b"mine", "repo/other/config.pbtxt": b"mine"}
    write(mine | {"repo/m_engine/1/__pycache__/model.cpython-311.pyc": ""})
    triton("export", "in.yaml", "repo", "--as", "vllm")
    fresh = {path.replace("fresh", "repo"): data for path, data in snapshot("fresh").items()}
    assert snapshot() == fresh | mine
    assert sorted(path.name for path in Path("repo").iterdir()) == ["m", "other"]


@pytest.mark.parametrize(
    ("earlier", "file", "message"),
    [
        (None, "m/config.pbtxt", "repo/m exists"),
        (None, "m/2/model.onnx", "repo/m exists"),
        ("python", "m_postprocess/config.pbtxt", "repo/m_postprocess exists"),
        ("ensemble", "m_engine/1/model.py", "model.py was edited"),
        ("python", "m/1/model.py", "model.py was edited"),
        ("vllm", "m/1/model_config.yaml", "model_config.yaml is not ours"),
        ("ensemble", "m/.tsvllm-export.json", "is damaged"),
    ],
)
def test_export_never_writes_over_the_users_files(triton, earlier, file, message):
    write_config()
    if earlier:
        triton("export", "in.yaml", "repo", "--as", earlier)
    write({f"repo/{file}": "mine"})
    before = snapshot()
    assert message in triton("export", "in.yaml", "repo", "--as", "ensemble", code=2)
    assert snapshot() == before


def test_export_stays_inside_the_repository(triton):
    write_config()
    triton("export", "in.yaml", "repo")
    manifest = Path("repo/m/.tsvllm-export.json")
    record = json.loads(manifest.read_text())
    write({"copy.py": Path("repo/m/1/model.py").read_bytes()})
    outside = {"m/../../copy.py": record["files"]["m/1/model.py"]}
    manifest.write_text(json.dumps(record | {"files": record["files"] | outside}))
    assert "is damaged" in triton("export", "in.yaml", "repo", code=2)
    manifest.write_text(json.dumps(record))
    Path("repo/m/1/model.py").unlink()
    Path("repo/m/1/model.py").symlink_to(Path("absent.py").absolute())
    assert "is a link" in triton("export", "in.yaml", "repo", code=2)
    assert Path("copy.py").exists()
    assert not Path("absent.py").exists()


def test_without_the_extra_help_works_and_import_says_what_to_install():
    hide = "import sys; sys.modules.update(tritonclient=None, vllm=None, torch=None); "
    command = [sys.executable, "-c", hide + "from tsvllm.cli import main; sys.exit(main())"]
    assert "--as" in subprocess.check_output([*command, "triton", "export", "--help"], text=True)
    result = subprocess.run([*command, "triton", "import", "."], capture_output=True, check=False)
    assert result.returncode == 1
    assert b"needs the `triton` extra" in result.stderr
