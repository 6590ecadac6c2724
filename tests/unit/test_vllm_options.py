"""Our reading of options, held against the installed vLLM's own parser."""

import argparse
import json
import random
from pathlib import Path

import pytest
import yaml

from tsvllm import cli
from tsvllm.commands import deploy as commands
from tsvllm.config import Config, dump_config, load_config, treatments
from tsvllm.config.options import known_options, parse_command_line, parse_options
from tsvllm.deploy import arguments
from tsvllm.engine.options import vllm_args
from tsvllm.system import machine
from tsvllm.system.machine import GIB, Device

pytestmark = pytest.mark.imports_vllm
NOT_FOR_VLLM = {*treatments.SERVER, *treatments.TRANSLATED, *treatments.UNUSED, *treatments.REFUSED}


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m").mkdir()
    return tmp_path / "m"


def parsed(**options):
    return vllm_args._parser().parse_args(vllm_args.command_line(Config({"model": "m"} | options)))


def options_of_vllm():
    return {action.dest: action for action in vllm_args._actions().values()}


def test_every_option_of_vllm_has_a_treatment():
    """For a new one, see what it does, list it in vllm_options.yaml, and maybe in treatments.py."""
    sections = {0: ["switches"], "+": ["lists", "text_lists"]}
    assert len(options_of_vllm()) > 280
    for name, action in options_of_vllm().items():
        assert known_options().get(name) in sections.get(action.nargs, ["values", "texts"]), name


def test_an_option_that_goes_to_vllm_is_read_by_a_part_of_it_that_runs_here():
    import vllm

    not_run = ("cli_args.py", "launcher.py", "entry.py", "grpc_server.py", "serve.py")
    files = Path(vllm.__file__).with_name("entrypoints").rglob("*.py")
    files = [*(file for file in files if file.name not in not_run), Path(vllm_args.__file__)]
    source = "".join(file.read_text() for file in files)
    read_by_the_parser = {"config", "cohere_format"}
    passed_on = options_of_vllm().keys() - NOT_FOR_VLLM - read_by_the_parser
    for name in passed_on - vllm.AsyncEngineArgs.__dataclass_fields__.keys():
        assert name in source, name


@pytest.mark.parametrize("value", [True, False])
def test_no_switch_is_dropped_whichever_way_it_is_set(value):
    switches = {key: action for key, action in vllm_args._actions().items() if action.nargs == 0}
    assert len(switches) > 100
    for key, action in switches.items():
        by_flag = getattr(vllm_args._parser().parse_args(["--" + key]), action.dest)
        assert bool(getattr(parsed(**{key: value}), action.dest)) is (by_flag == value), key


def test_off_is_said_outright_where_the_default_depends_on_the_model():
    assert parsed().enable_prefix_caching is None
    assert parsed(enable_prefix_caching=False).enable_prefix_caching is False
    assert parsed(no_enable_prefix_caching=False).enable_prefix_caching is True


def test_a_vendors_switch_that_sets_a_key_of_another_option_can_be_off(monkeypatch):
    class IntoAdditionalConfig(argparse.BooleanOptionalAction):
        def __call__(self, parser, namespace, values, option_string=None):
            namespace.additional_config = {"fast": not option_string.startswith("--no-")}

    parser = vllm_args._parser.__wrapped__()
    parser.add_argument("--rbln-fast", action=IntoAdditionalConfig)
    monkeypatch.setattr(vllm_args, "_parser", lambda: parser)
    assert parsed(rbln_fast=False).additional_config == {"fast": False}
    assert vllm_args.flags()["no_rbln_fast"] == ("rbln_fast", 0, False)


def test_the_default_cache_on_a_cpu_holds_a_request_of_full_length(model, monkeypatch):
    qwen3 = {"num_hidden_layers": 28, "num_key_value_heads": 8, "head_dim": 128}
    qwen3 |= {"architectures": ["Qwen3ForCausalLM"], "max_position_embeddings": 40960}
    (model / "config.json").write_text(json.dumps(qwen3))
    monkeypatch.setattr(machine, "cpu", lambda: Device("RAM", 16 * GIB, 16 * GIB))
    assert 40960 * 114688 < parsed().kv_cache_memory_bytes < 5 * GIB
    assert parsed(max_model_len=4096).kv_cache_memory_bytes == 2 * GIB
    monkeypatch.setattr(machine, "cpu", lambda: Device("RAM", 6 * GIB, 6 * GIB))
    assert (parsed().kv_cache_memory_bytes, parsed().max_model_len) == (3 * GIB, -1)


WORDS = ["7", "0.50", "1.10", "007", "4k", "2M", "1e3", "-1", "on", "a b", "x=y", "모델", "0,1"]
JSON_FLAGS = [
    ["-cc.mode", "0", "-cc.cudagraph_capture_sizes", "[1, 2]"],
    ["-cc.custom_ops+", "+a,-b", "-cc.custom_ops+=+c"],
    ["--hf-overrides.rope.type=on", "--hf-overrides.rope.size", "4k", "--hf-overrides.x=null"],
    ["--override-generation-config", '{"top_p": 0.5, "stop": ["7"]}'],
    ["--limit-mm-per-prompt.image", "2", "--limit_mm_per_prompt", '{"video": 1}'],
    ["--lora-modules", "a=org/a", '{"name": "b", "path": "org/b"}'],
    ["--middleware", "a.b", "--middleware=c.d"],
    ["--additional-config", '{"a": "1.10"}', "--model-loader-extra-config.threads=4"],
    ["-O3"],
    ["-O", "1", "-qfp8"],
]


def vllm_reads(words):
    """What vLLM makes of a command line, or None if it refuses it."""
    try:
        return vllm_args._parser().parse_args(words)
    except Exception:
        return None


def some_option(rng):
    """An option in one of the ways that it can be spelt, with a value."""
    left_out = {*treatments.NEEDS_ROUTES, *NOT_FOR_VLLM, "config", "model", "download_dir"}
    left_out |= {"allowed_local_media_path", "mm_encoder_fp8_scale_save_path"}  # made absolute
    # These take any word, and a number then fails later. JSON_FLAGS has their real forms.
    left_out |= {"additional_config", "model_loader_extra_config", "optimization_level"}
    left_out |= {"hf_overrides", "hf_token", "pt_load_map_location"}
    flags = vllm_args._parser()._option_string_actions
    flag = rng.choice([f for f, a in flags.items() if a.dest not in {*left_out, "help"}])
    action = flags[flag]
    if flag.startswith("--") and rng.random() < 0.3:
        flag = flag[: -rng.randint(1, 3)]
    if rng.random() < 0.3:
        flag = flag[:2] + flag[2:].replace("-", "_")
    count = {0: 0, "+": rng.randint(1, 3)}.get(action.nargs, 1)
    values = [str(rng.choice(list(action.choices or WORDS))) for _ in range(count)]
    return [f"{flag}={values[0]}"] if count == 1 and rng.random() < 0.3 else [flag, *values]


def some_line(rng, folder):
    """Options that vLLM accepts one by one, a model, and perhaps a file, in any order."""
    groups = []
    while len(groups) < 8:
        group = rng.choice(JSON_FLAGS) if rng.random() < 0.15 else some_option(rng)
        groups += [group] if vllm_reads(group) else []
    file = {"max-model-len": 99, "seed": 3, "hf_overrides": {"a": "1"}, "enforce-eag": True}
    file |= {
        "served-model-name": ["x", "1.10"],
        "enable-prefix-caching": False,
        "middleware": "e.f",
    }
    (folder / "f.yaml").write_text(yaml.safe_dump(dict(rng.sample(sorted(file.items()), 3))))
    groups.insert(rng.randint(0, len(groups)), ["--config", "f.yaml"] * rng.randint(0, 1))
    groups.insert(rng.choice([0, rng.randint(0, len(groups))]), ["org/name"])
    return [word for group in groups for word in group]


@pytest.mark.parametrize("seed", range(4))
def test_a_command_line_means_what_it_means_to_vllm(seed, tmp_path, monkeypatch):
    """From the command line, through the packaged YAML, to what the engine is given."""
    loaded = []
    monkeypatch.setattr(commands, "_check", lambda args: loaded.append(arguments.load_one(args)))
    monkeypatch.setattr(vllm_args, "cpu_defaults", lambda config: {})
    rng, compared = random.Random(seed), 0
    while compared < 50:
        words = some_line(rng, tmp_path)
        theirs = vllm_reads(words)
        if theirs is None or theirs.model_tag is None:  # a list took the model for its own
            continue
        assert cli.main(["check", *words]) is None, words
        (tmp_path / "packaged.yaml").write_text(dump_config(loaded.pop()))
        ours = vllm_reads(vllm_args.command_line(load_config(tmp_path / "packaged.yaml")))
        theirs.model, theirs.model_tag = theirs.model_tag, None
        # The defaults in which we differ, as docs/configuration.md lists them.
        theirs.served_model_name = theirs.served_model_name or ["org/name"]
        theirs.allowed_media_domains = theirs.allowed_media_domains or ["none.invalid"]
        if not any("prompt-tokens-det" in word.replace("_", "-") for word in words):
            theirs.enable_prompt_tokens_details = True
        assert vars(ours) == vars(theirs), words
        compared += 1


def test_dotted_keys_are_all_kept_where_vllm_keeps_those_of_one_spelling():
    words = ["-cc.mode", "0", "--compilation-config.backend", "eager"]
    assert vllm_reads(words).compilation_config.mode is None
    assert parse_options(words) == {"compilation_config": {"mode": 0, "backend": "eager"}}


@pytest.mark.parametrize(
    ("flag", "said"),
    [("--max-num", "could be any of max_num_"), ("--max-modle-len", "is 'max_model_len'")],
)
def test_what_vllm_refuses_is_refused(flag, said, capsys):
    assert vllm_reads(["m", flag, "1"]) is None
    assert cli.main(["package", "m", flag, "1"]) == 2
    assert said in capsys.readouterr().err


def test_an_abbreviated_option_of_the_server_is_handed_to_it():
    words = ["m", "--ssl-ca", "ca.pem", "--root", "/llm", "--no-allow-cred"]
    given = {"targets": [], "flagged": [], "extra_files": [], "handler": None}
    _, server = arguments.load_all(argparse.Namespace(vllm_options=words, **given))
    assert server == {"ssl_ca_certs": "ca.pem", "root_path": "/llm", "allow_credentials": False}


def test_help_shows_vllms_options(capsys):
    assert cli.main(["serve", "--help=all"]) == 0
    assert {"--on-demand", "--max-model-len"} <= set(capsys.readouterr().out.split())


def test_an_option_that_we_have_never_heard_of_goes_to_vllm(monkeypatch):
    parser = vllm_args._parser.__wrapped__()
    parser.add_argument("--brand-new", type=int)
    monkeypatch.setattr(vllm_args, "_parser", lambda: parser)
    _, options = parse_command_line(["--brand-new", "7"], vllm_args.flags)
    assert parsed(**options).brand_new == 7
