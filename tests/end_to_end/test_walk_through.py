"""A newcomer follows the manual's walk-through, with its own commands and its real model."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
from pathlib import Path

import tomllib

from servers import (
    BIN,
    PATIENCE_S,
    ROOT,
    Endpoint,
    Process,
    assert_sigkill_leaves_no_orphan,
    environment,
    free_ports,
    wait_for,
)
from walk_through import commands

KOREAN = "안녕하세요, 한국어로 답해 주세요 🙂"


class Shell:
    """Keeps its variables and its folder from one block to the next, as the reader's shell does.

    The home folder is the test's own, and a free port stands in for 8080.
    """

    def __init__(self, home):
        self.home, self.port = home, free_ports()
        caches = os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache"))
        self.at_login = {"HOME": str(home), "XDG_CACHE_HOME": caches, "VLLM_API_KEY": None}
        self.variables = environment(self.at_login | {"PWD": str(home)})

    def run(self, script):
        script = script.replace("8080", str(self.port))
        script = re.sub("tsvllm (status|usage|connect)", rf"\g<0> --port {self.port}", script)
        result = subprocess.run(
            ["bash", "-aec", f"{script}\nenv -0 > ~/variables"],
            cwd=self.variables["PWD"],
            env=self.variables,
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
            check=False,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        pairs = (self.home / "variables").read_text().split("\0")[:-1]
        self.variables = dict(pair.split("=", 1) for pair in pairs)
        return result.stdout


def start_as_systemd_would(shell):
    unit = shell.home / ".config" / "systemd" / "user" / "tsvllm.service"
    if shutil.which("systemd-analyze"):
        said = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, check=True)
        assert unit.name.encode() not in said.stderr  # a wrong setting is only a warning
    text = unit.read_text().replace("%h", str(shell.home))
    settings = dict(re.findall(r"^(\w+)=(.*)", text, re.MULTILINE))
    variables = dict(word.split("=", 1) for word in shlex.split(settings["Environment"]))
    # These two are as vLLM has them, where the other tests make an engine lean.
    variables |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_CPU_OMP_THREADS_BIND": "auto"}
    command = shlex.split(settings["ExecStart"])
    return Process(command, shell.home, shell.port, shell.at_login | variables)


def assert_korean_comes_out_whole(client):
    chat = client.openai.chat.completions.create
    korean = {"model": "assistant", "messages": [{"role": "user", "content": KOREAN}]}
    korean["extra_body"] = {"structured_outputs": {"choice": ["네, 좋아요 🙂"]}}
    assert chat(**korean).choices[0].message.content == "네, 좋아요 🙂"
    pieces = [chunk.choices[0].delta.content or "" for chunk in chat(**korean, stream=True)]
    assert "".join(pieces) == "네, 좋아요 🙂"


def test_from_nothing_to_a_shared_server_and_back_from_its_backup(tmp_path):
    shell = Shell(tmp_path)
    assert commands("Install") == ["scripts/setup\nsource .venv/bin/activate\n"]
    shell.run(f"source {shlex.quote(str(BIN))}/activate")  # scripts/test has set it up
    shell.run(*commands("Describe the server"))
    assert "ok: " in shell.run(*commands("Make the keys"))
    write_unit, enable = commands("Run it as a service")
    shell.run(write_unit)
    assert "systemctl --user enable --now tsvllm\n" in enable

    with start_as_systemd_would(shell) as server:
        [model] = server.wait_ready().named("VLLM::Worker")
        assert set(server.worker.cpu_affinity()).isdisjoint(model.cpu_affinity())
        assert str(tmp_path / "llm-state") in server.output
        assert server.complete().status_code == 401

        said = shell.run(*commands("Get a reply"))
        assert "Paris" in said
        assert re.search(r"^assistant +ready", said, re.MULTILINE)
        assert re.search(r"^bob +1 ", said, re.MULTILINE)
        [printed] = wait_for(lambda: re.findall(r"^curl .*", server.output, re.MULTILINE))
        assert json.loads(shell.run(printed))["choices"][0]["message"]["content"]
        assert_korean_comes_out_whole(Endpoint(server.url, shell.variables["BOB_KEY"]))

        shell.run(*commands("Connect an agent"))
        profile = tomllib.loads((tmp_path / ".codex" / "tsvllm.config.toml").read_text())
        provider = profile["model_providers"][profile["model_provider"]]
        agent = Endpoint(provider["base_url"], shell.variables[provider["env_key"]])
        asked = {"model": profile["model"], "input": "Hi", "max_output_tokens": 2}
        assert agent.post("/responses", asked).json()["usage"]["output_tokens"] == 2

        shell.run("".join(commands("Back it up")))
        assert_sigkill_leaves_no_orphan(server, server.process)

    shell.run("cd; mv llm llm.lost; mv llm-state llm-state.lost")
    shell.run(*commands("If you need the backup"))
    assert "5000000" in shell.run("tsvllm keys list --keys llm/keys.yaml")
    assert re.search(r"^bob +assistant ", shell.run("tsvllm usage --state-dir llm-state"), re.M)


def test_the_readmes_script_serves_its_own_config_with_the_readers_options():
    """A port in use stops it before the start, which the walk-through has made with that model."""
    [model] = re.findall("model: (.*)", (ROOT / "model_config.yaml").read_text())
    assert f"model: {model}\n" in commands("Describe the server")[0]
    with socket.create_server(("127.0.0.1", port := free_ports())):
        command = [ROOT / "scripts" / "serve", "--port", str(port)]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert f"cannot listen on 127.0.0.1:{port}" in result.stderr
