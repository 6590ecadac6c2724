"""A server's file: reading it, the place of each error, and saving changes to it."""

import argparse
import random
import resource
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tsvllm.commands import serve
from tsvllm.config import Config, load_target
from tsvllm.config.editing import edit_yaml
from tsvllm.config.options import Flag
from tsvllm.config.saving import drop_model, save_adapter, save_model
from tsvllm.config.server_file import FLAGS, is_server_file, read_server_file
from tsvllm.errors import ConfigError, TsvllmError

CHAT = """\
# The chat model.
handler:
    vllm_engine_config:
        model: org/chat   # on the hub
        served_model_name: chat
"""
SERVER = """\
# Our server.
format_version: 1
models:
  - chat.yaml                                                 # any target
  # Ask Ann before you remove this one.
  - handler: {vllm_engine_config: {model: Qwen/Qwen3-8B}}     # in place

  - handler:
      vllm_engine_config:
        model: org/coder  # the small one
        max_model_len: 512

# The flags.
server: { port: 8080, keys: keys.yaml, on-demand: yes, max_num_seqs: 4 }
"""


@pytest.fixture
def path(tmp_path):
    (tmp_path / "chat.yaml").write_text(CHAT)
    (tmp_path / "server.yaml").write_text(SERVER)
    return tmp_path / "server.yaml"


def names(path):
    return [config.served_names[0] for config in read_server_file(path).configs]


def test_flags_and_models_with_paths_from_the_files_folder(path, tmp_path):
    (tmp_path / "weights").mkdir()
    (tmp_path / "v.yaml").write_text("model: weights\nhost: localhost\nport: 1\n")
    path.write_text(SERVER.replace("models:", "models:\n  - weights\n  - v.yaml"))
    file = read_server_file(path, {"seed": "3"})
    keys = str(tmp_path / "keys.yaml")
    assert file.server == {"port": 8080, "keys": keys, "on_demand": True, "host": "localhost"}
    assert [c.model for c in file.configs[:3]] == [str(tmp_path / "weights")] * 2 + ["org/chat"]
    assert {(c.on_demand, c.engine["max_num_seqs"], c.engine["seed"]) for c in file.configs} == {
        (True, 4, 3)
    }
    assert file.watched == [path, tmp_path / "v.yaml", tmp_path / "chat.yaml"]
    assert [is_server_file(str(p)) for p in (*file.watched, "org/x")] == [True, False, False, False]


def test_the_file_takes_every_flag_of_serve():
    commands = argparse.ArgumentParser().add_subparsers()
    serve.add_commands(commands)
    flags = {action.dest for action in commands.choices["serve"]._actions}
    assert flags - FLAGS.keys() == {"help", "targets", "flagged"}


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("port: 8080", "prot: 8080", "server.yaml:14: unknown .* 'prot'. .* 'port'"),
        ("max_num_seqs", "max_num_sqes", "server.yaml:14: .* 'max_num_seqs'"),
        ("port: 8080", "port: 80800", "server.yaml:14: 'port' must be from 1 to 65535"),
        ("port: 8080", "headless: true", "server.yaml:14: 'headless' is not supported"),
        ("keys: keys.yaml", "keys: null", "server.yaml:14: .* would leave the server open"),
        ("version: 1", "version: 2", "server.yaml:2: this tsvllm reads format_version 1 only"),
        ("format_version", "port", "server.yaml:2: .* belongs under 'server'"),
        ("models:", "modles:", "server.yaml:3: .* 'models'"),
        ("chat.yaml ", "gone.yaml", "server.yaml:4: cannot read .*gone.yaml"),
        ("chat.yaml ", "server.yaml", "server.yaml:4: .* describes a whole server"),
        ("chat.yaml ", "", "server.yaml:4: a model is"),
        ("{model: Qwen/Qwen3-8B}", "{}", "server.yaml:6: no model"),
        ("max_model_len", "standby", "server.yaml:11: .* belongs under 'handler'"),
        ("len: 512", "len: 5\n        max-model-len: 6", "server.yaml:12: .* set twice"),
        ("served_model_name", "port", "chat.yaml:5: 'port' is a setting of the server"),
        (SERVER, "", "server.yaml:1: a server's file needs 'models'"),
    ],
)
def test_an_error_names_its_file_and_line(path, old, new, said):
    for file in path.parent.iterdir():
        file.write_text(file.read_text().replace(old, new))
    with pytest.raises(ConfigError, match=said):
        read_server_file(path, ask=lambda: {"max_num_seqs": Flag("max_num_seqs", 1)})


def test_a_model_is_saved_in_its_shortest_form(path, tmp_path):
    (tmp_path / "new.yaml").write_text(CHAT.replace("chat", "new"))
    from_file = load_target(str(tmp_path / "new.yaml"))
    save_model(path, from_file)
    save_model(path, replace(load_target("org/word"), on_demand=True))
    save_model(path, from_file.with_engine(served_model_name=["1.10"]))
    added = """\
  - new.yaml
  - org/word
  - handler:
      vllm_engine_config:
        model: org/new
        served_model_name:
          - "1.10"
"""
    assert path.read_text() == SERVER.replace("512\n", "512\n" + added)


def test_other_lines_stay_as_they_are(path, tmp_path):
    path.write_bytes(SERVER.replace("\n", "\r\n").encode())
    save_adapter(path, "chat", "sql", "/sql")
    assert (tmp_path / "chat.yaml").read_text() == CHAT + "    adapters:\n      sql: /sql\n"
    save_adapter(path, "Qwen-Qwen3-8B", "no", "/no")
    save_model(path, Config({"model": "org/big", "seed": 1}), replaces="org/coder")
    drop_model(path, "chat")
    drop_model(path, "never-saved")
    expected = (
        SERVER.replace(SERVER.splitlines(True)[3], "")
        .replace("8B}}", "8B}, adapters: {no: /no}}")
        .replace("org/coder", "org/big")
        .replace("max_model_len: 512", "seed: 1")
    )
    assert path.read_bytes().decode() == expected.replace("\n", "\r\n")


LAYOUTS = [
    SERVER,
    "models:\n- chat.yaml\n- model: org/a # vLLM's format\n  seed: 1\nserver:\n  dtype: half",
    "---\nmodels: []  # none yet\n...\n",
    "models:\n# nothing\nserver:\n",
    '{"server": {"access_log": true},\n "models": [\n  "chat.yaml",\n  "org/a"\n ]\n}\n',
    "models: [\n  chat.yaml,\n  org/a\n]\n",
    "models:\n    -   # first\n        minWorkers: 2\n        handler: {model_path: org/a}\n",
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_run_of_changes_reads_back_equal(path, layout):
    path.write_text(layout)
    draw, file = random.Random(layout), read_server_file(path)
    wanted = {config.name: config for config in file.configs}
    for step in range(25):
        name = draw.choice([*wanted, f"m{step}"])
        text = draw.choice(["yes", "1e3", "a: b # c", "{{ x }}\n# y\n", "翻译", "a, b]", "null"])
        if name in wanted and draw.random() < 0.3:
            drop_model(path, name)
            del wanted[name]
        elif name in wanted and draw.random() < 0.5:
            folder = None if "a" in wanted[name].adapters else text
            save_adapter(path, name, "a", folder)
            wanted[name] = replace(wanted[name], adapters={"a": folder} if folder else {})
        else:
            config = Config({"model": f"n{step}"}, custom=draw.choice([{}, {"x": [text, 1.5]}]))
            save_model(path, config, replaces=name)
            wanted = {n: c for n, c in wanted.items() if n != name}
            wanted[config.name] = file.apply(config)
        assert {config.name: config for config in read_server_file(path).configs} == wanted


def test_an_entry_that_others_lean_on_is_left_alone(path):
    text = "models:\n- handler: &h {model_path: a/a}\n- handler: {<<: *h, model_path: a/b}\n"
    path.write_text(text)
    with pytest.raises(ConfigError, match="by hand"):
        drop_model(path, "a/a")
    assert path.read_text() == text


def test_edits_at_once_all_last(path):
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda n: save_model(path, load_target(f"org/m{n}")), range(6)))
    assert sorted(names(path)[3:]) == [f"org/m{n}" for n in range(6)]


def test_a_file_that_cannot_grow_stays_as_it_was(path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(SERVER) + 5, limits[1]))
    try:
        with pytest.raises(TsvllmError, match="unchanged"), edit_yaml(path) as draft:
            draft.set(("models", 3), "org/a-name-that-does-not-fit")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_text() == SERVER
