import codecs
import random

import pytest

from servers import ROOT
from tsvllm.config import Config, dump_config, load_config, load_target
from tsvllm.config.options import parse_options
from tsvllm.deploy.packaging import check_name
from tsvllm.errors import ConfigError

CLEAN = """\
minWorkers: 1
maxWorkers: 2
asyncCommunication: true
handler:
  limits:
    max_in_flight: 8
  vllm_engine_config:
    model: 내 모델/v 1
    served_model_name: [one]
    max_model_len: 4096
    gpu_memory_utilization: 0.5
    enforce_eager: true
"""
HABITS = [
    ("\n", "\r\n"),
    ("4096", '"4096"'),
    ("0.5", "'0.5'"),
    (": 8", ': "8"'),
    ("Communication: true", "Communication: yes"),
    ("eager: true", 'eager: "True"'),
    ("[one]", "one"),
    ("max_model_len", "max-model-len"),
    ("max_in_flight", "max-in-flight"),
    ("vllm_engine_config", "vllm-engine-config"),
    ("minWorkers", "---\n# a comment\nminWorkers"),
]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]


@pytest.fixture
def load(tmp_path):
    def load(text, **options):
        (tmp_path / "c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(tmp_path / "c.yaml", **options)

    return load


@pytest.mark.parametrize("seed", range(50))
def test_any_mix_of_habits_gives_the_clean_files_config(load, seed):
    rng, text = random.Random(seed), CLEAN
    for old, new in rng.sample(HABITS, rng.randint(1, len(HABITS))):
        text = text.replace(old, new)
    assert load(text.encode(rng.choice(ENCODINGS))) == load(CLEAN)


@pytest.mark.parametrize("seed", range(200))
def test_a_damaged_file_is_refused_clearly_or_survives_a_round_trip(load, seed):
    rng, data = random.Random(seed), bytearray(CLEAN.encode())
    junk = [b"\t", b"[", b"{", b": ", b"\n", b"&a ", b"*a", b"!!", b"\xff", b"'", b"- ", b"~", b""]
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data))
        data[at : at + rng.randrange(4)] = rng.choice([*junk, codecs.BOM_UTF8])
    try:
        config = load(bytes(data))
    except ConfigError as error:
        assert "c.yaml" in str(error)
    else:
        assert load(dump_config(config)) == config


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        (
            "minWorkers",
            "minWorker",
            "c.yaml:1: unknown key 'minWorker'. The nearest valid key is 'minWorkers'",
        ),
        ("max_in_flight", "max_inflight", "c.yaml:6: .*'max_in_flight'"),
        ("maxWorkers: 2", "maxWorkers: two", "c.yaml:2: 'maxWorkers' must be a whole number"),
        ("minWorkers: 1", "minWorkers:\u00a01", "c.yaml:1: .*no-break space"),
        ("    enforce", "\tenforce", "c.yaml:12: YAML does not allow a tab"),
        ("enforce_eager: true", "max-model-len: 5", "c.yaml:12: .* is set twice; line 10"),
        ("    enforce", "  enforce", "c.yaml:12: .*belongs under 'handler.vllm_engine_config'"),
        ("enforce_eager: true", "maxWorkers: 1", "c.yaml:12: .*belongs at the top level"),
        ("enforce_eager: true", "port: 8000", "c.yaml:12: .*inference_address"),
        ("enforce_eager: true", "api_key: k", "c.yaml:12: .*VLLM_API_KEY"),
        (
            "Communication: true",
            "Communication: false",
            "c.yaml:3: asyncCommunication must be true",
        ),
        ("maxWorkers: 2", "batchSize: 4", "c.yaml:2: batchSize must be 1"),
        ("    model: 내 모델/v 1\n", "", "no model"),
        ("  limits:", "  format_version: 2\n  limits:", "c.yaml:5: .*format_version 1"),
    ],
)
def test_a_mistake_is_named_with_its_line(load, old, new, said):
    with pytest.raises(ConfigError, match=said):
        load(CLEAN.replace(old, new))


def test_paths_are_tried_beside_the_file_and_under_home(load, tmp_path, monkeypatch):
    assert load(CLEAN).model == "내 모델/v 1"
    (tmp_path / "내 모델" / "v 1").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path))
    for text in (CLEAN, CLEAN.replace("model: ", "model: ~/")):
        assert load(text).model == str(tmp_path / "내 모델" / "v 1")


def test_names_under_custom_and_adapters_are_the_users_own(load):
    config = load(CLEAN + "  custom: {a-b: 1, a_b: '2', deep: {--x: 1, x: 2}}\n")
    assert config.custom == {"a-b": 1, "a_b": "2", "deep": {"--x": 1, "x": 2}}
    assert load(dump_config(config)) == config
    assert list(load(CLEAN + "  adapters: {a-b: x, a_b: y}\n").adapters) == ["a-b", "a_b"]
    with pytest.raises(ConfigError, match="'a' is set twice"):
        load(CLEAN + "  custom: {a: 1, a: 2}\n")


def test_every_path_is_made_full_and_no_other_value(load, tmp_path):
    for name in ("m", "vllm", "draft", "lora", "generation"):
        (tmp_path / name).mkdir()
    (tmp_path / "blob").touch()
    (tmp_path / "parser.py").symlink_to("blob")
    text = """
        handler:
          adapters: {one: lora}
          entry: parser.py
          vllm_engine_config:
            model: @m
            served_model_name: m
            tokenizer: org/hub-id
            generation_config: @generation
            spec_model: @draft
            speculative_config: {model: @draft, method: draft}
            lora_modules: [two=@lora, {name: lora, path: @lora}]
            default_mm_loras: {image: @lora}
            tool_parser_plugin: @parser.py
            download_dir: @not-there-yet
    """
    config = load(text.replace("@", "")).with_full_paths()
    assert config.engine == load(text.replace("@", f"{tmp_path}/")).engine
    assert config.adapters == {"one": str(tmp_path / "lora")}
    assert config.entry == str(tmp_path / "parser.py")
    config = load("model: m\ngeneration_config: vllm").with_full_paths()
    assert (config.served_names, config.engine["generation_config"]) == (["m"], "vllm")


def test_a_vllm_serve_config_is_a_target(load):
    server = {}
    config = load("model: a/b\nport: 9000\nmax-model-len: 99\n", server=server)
    assert (config.engine, server) == ({"model": "a/b", "max_model_len": 99}, {"port": "9000"})


def test_the_keys_of_torchserves_stock_vllm_examples_load(load):
    config = load(
        """
        maxBatchDelay: 100
        deviceType: "gpu"
        handler:
            model_path: "weights/base"
            vllm_engine_config: {enable_lora: true, max_loras: 4, tensor_parallel_size: 4}
            adapters: {summary: "weights/adapter"}
        """
    )
    assert (config.model, config.adapters) == ("weights/base", {"summary": "weights/adapter"})
    assert config.devices_per_worker == 4


def test_vllms_options_go_on_top_of_the_file():
    words = "--dtype half --max-model-len=99 --no-enable-prefix-caching -tp 2 -cc.mode 0"
    config = load_target(str(ROOT / "model_config.yaml"), parse_options(words.split()))
    assert (
        config.engine.items()
        >= {
            "dtype": "half",
            "max_model_len": 99,
            "enable_prefix_caching": False,
            "tensor_parallel_size": 2,
        }.items()
    )
    assert config.engine["compilation_config"] == {"mode": 0}


def test_names_in_other_scripts_stay_apart():
    spellings = ["翻译", "助手", "翻译-7b", "助手-7b", "é" * 300, "7b"]
    names = [Config({"model": "m", "served_model_name": [each]}).name for each in spellings]
    assert len({check_name("name", name) for name in names}) == len(spellings)
    assert names[-1] == "7b"


def load_handler(tmp_path, lines):
    path = tmp_path / "c.yaml"
    path.write_text(f"handler:\n  model_path: m\n  {lines}\n")
    return load_config(path)


@pytest.mark.parametrize("for_ever", ["-1", "'-1'", ".inf", ".Inf"])
def test_a_model_may_be_kept_for_ever(tmp_path, for_ever):
    config = load_handler(tmp_path, f"keep_alive_s: {for_ever}")
    (tmp_path / "again.yaml").write_text(dump_config(config))
    assert config.keep_alive_s == load_config(tmp_path / "again.yaml").keep_alive_s == float("inf")


@pytest.mark.parametrize(
    ("lines", "problem"),
    [
        ("presets: {m: {seed: 1}}", "needs a name of its own"),
        ("presets: {p: {model: m}}", "'p' cannot set the field 'model'"),
        ("presets: {temperature: 0}", "'temperature' must be a section of keys"),
    ],
)
def test_a_wrong_preset_is_refused_at_its_line(tmp_path, lines, problem):
    with pytest.raises(ConfigError, match=f"c.yaml:3: .*{problem}"):
        load_handler(tmp_path, lines)


@pytest.mark.parametrize(
    ("key", "advice"),
    [("temprature", "'temperature'"), ("max_tokens", "'max_new_tokens'"), ("stop", "defaults")],
)
def test_a_generation_setting_that_vllm_does_not_read_gets_a_warning(tmp_path, key, advice):
    overrides = f"override_generation_config: {{top_p: 1, {key}: 1}}"
    [note] = load_handler(tmp_path, f"vllm_engine_config: {{{overrides}}}").notes
    assert f"'{key}'" in note
    assert advice in note
