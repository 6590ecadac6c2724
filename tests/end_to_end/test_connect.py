"""`tsvllm connect`, and real coding agents that have nothing but what it printed."""

import json
import os
import re
import shlex
import shutil
import subprocess
import threading
from pathlib import Path

import pytest
import tomllib
import yaml

from chat_templates import TEMPLATES
from models import make_adapter, make_thinking_tokenizer, make_tiny_model
from servers import PATIENCE_S, ROOT, Endpoint, Server, free_ports, write_config
from teams import add_key
from tsvllm.cli import main

AGENTS = ROOT / ".venv-agents" / "node_modules" / ".bin"
CONTEXT = 32768  # pi keeps the last 20,000 tokens when it compacts, so it needs about this much
ODD = 'o\'dd "서울" 🙂 \\n $(id) {env:HOME} #: x'
STEP = """#!/bin/sh
echo >> steps
if [ $(wc -l < steps) -gt {steps} ]; then echo FINISHED; else printf '{output}'; fi
"""
# Agents take four bytes for a token. That overrates these words, and a digit is a whole token.
WORDS, DIGITS = (18, " word" * 1900), (4, "1" * 9500)


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("connect")
    coder = make_tiny_model(folder / "coder", max_length=CONTEXT)
    for file in make_thinking_tokenizer(folder / "thinking").glob("tokenizer*"):
        shutil.copy(file, coder)
    script = {"logits_processors": ["scripted_coder:Coder"]}
    script["chat_template"] = str(TEMPLATES / "qwen3.jinja")
    presets = {"quick": {"reasoning_effort": "none"}, "deep": {"reasoning_effort": "high"}}
    idle = {"on_demand": True}
    adapters = {"adapters": {ODD: str(make_adapter(folder / "tuned", width=64, layers=1))}}
    configs = [
        write_config(folder / "e.yaml", tiny_model, "embedder", handler=idle, runner="pooling"),
        write_config(folder / "plain.yaml", tiny_model, "plain", handler=idle | adapters),
        write_config(folder / "coder.yaml", coder, "coder", handler={"presets": presets}, **script),
    ]
    unused = f"http://127.0.0.1:{free_ports(1)}/v1"
    for name, length in (("far", {"max_model_len": 9000}), ("vague", {})):
        handler = idle | {"remote": {"name": name, "url": unused, **length}}
        configs.append(folder / f"{name}.yaml")
        configs[-1].write_text(yaml.safe_dump({"handler": handler}))
    keys = folder / "keys.yaml"
    user, narrow = add_key(keys, "ann"), add_key(keys, "bob", "--models", "plain")
    admin = add_key(keys, "boss", "--role", "admin")
    env = {"PYTHONPATH": f"{ROOT / 'tests' / 'support'}:{os.environ['PYTHONPATH']}"}
    with Server(folder, *configs, "--keys", keys, key=user, env=env) as server:
        server.narrow_key, server.for_metrics = narrow, Endpoint(server.url, admin)
        yield server.wait_ready()


@pytest.fixture
def connect(server, capsys):
    """Runs the command as a colleague would, with a user's key. Gives its status and its output."""

    def run(*words, key=server.key):
        status = main(["connect", *words, "--url", server.url, "--api-key", key])
        out, err = capsys.readouterr()
        assert key not in out + err
        return status, out, err

    return run


@pytest.mark.parametrize(
    ("words", "name", "context", "reasons", "sends_effort"),
    [
        ([], "coder", CONTEXT, True, True),
        (["quick"], "quick", CONTEXT, False, False),
        (["deep"], "deep", CONTEXT, True, False),
        (["plain"], "plain", 4096, False, False),
        ([ODD], ODD, 4096, False, False),
        (["far"], "far", 9000, False, False),
        (["vague", "--max-model-len", "8000"], "vague", 8000, False, False),
    ],
)
def test_a_config_has_the_models_context_and_how_it_reasons(
    server, connect, words, name, context, reasons, sends_effort
):
    [model] = json.loads(connect("pi", *words)[1])["providers"]["tsvllm"]["models"]
    assert (model["id"], model["contextWindow"], model["reasoning"]) == (name, context, reasons)
    assert model.get("compat", {}).get("supportsReasoningEffort", False) == sends_effort
    assert len(server.engines) == 1  # no model was loaded to find that out


def test_an_odd_name_stays_text_in_every_format(server, connect):
    codex = tomllib.loads(connect("codex", ODD)[1])
    assert (codex["model"], codex["model_context_window"]) == (ODD, 4096)
    env = json.loads(connect("claude", ODD)[1])["env"]
    assert (env["ANTHROPIC_MODEL"], env["ANTHROPIC_BASE_URL"]) == (ODD, server.url)
    assert env["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "4096"
    text = connect("opencode", ODD)[1]
    assert re.findall(r"{env:\w+}", text) == ["{env:VLLM_API_KEY}"]
    assert json.loads(text)["provider"]["tsvllm"]["models"][ODD]["limit"]["context"] == 4096
    aider = yaml.safe_load(connect("aider", ODD)[1])
    assert (aider["model"], aider["openai-api-base"]) == (f"openai/{ODD}", f"{server.url}/v1")
    assert command_in(connect("pi", ODD)[2]) == ["pi", "--model", f"tsvllm/{ODD}"]


@pytest.mark.parametrize("agent", ["codex", "claude", "opencode", "pi", "aider"])
def test_an_unknown_context_length_is_not_guessed(connect, agent):
    status, config, notes = connect(agent, "vague")
    assert status == 0 and not re.search("context|token", config, re.IGNORECASE)
    assert "context length is unknown" in notes


def test_a_model_that_no_agent_can_use_is_refused(server, connect):
    for name, key, words in [
        ("embedder", server.key, "'embedder' cannot chat"),
        ("codr", server.key, "are: plain"),
        ("coder", server.narrow_key, "no model 'coder' that this key may use"),
    ]:
        status, out, err = connect("codex", name, key=key)
        assert (status, out) == (1, "") and words in err
    assert "quick" not in err
    assert tomllib.loads(connect("codex", key=server.narrow_key)[1])["model"] == "plain"


def command_in(notes):
    return shlex.split(re.search(r"Then run:\n(.*)", notes)[1])


@pytest.fixture
def set_up(server, connect, tmp_path, website):
    """Follows what `connect` says. Gives the agent's command, and the options to run it with."""
    home, project = tmp_path / "home", tmp_path / "project"
    project.mkdir()
    proxy, visits = website  # whatever is not for our server goes here, and no further
    env = {"HOME": str(home), "PATH": f"{AGENTS}:{os.environ['PATH']}", "VLLM_API_KEY": server.key}
    env |= dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"], proxy)
    env |= {"NO_PROXY": "127.0.0.1", "PI_OFFLINE": "1", "PI_TELEMETRY": "0"}

    def for_agent(agent, steps, output):
        assert (AGENTS / agent).exists(), "run scripts/test"
        _, config, notes = connect(agent)
        file = home / re.search(r"Save this as ~/(\S+),", notes)[1]
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(config)
        (project / "step").write_text(STEP.format(steps=steps, output=output))
        (project / "step").chmod(0o755)
        return command_in(notes), {"cwd": project, "env": env, "text": True}

    yield for_agent
    assert visits == []


def steps_run(options):
    return len((options["cwd"] / "steps").read_text())


def run_codex(command, options):
    home = Path(options["env"]["HOME"])
    quiet = "check_for_update_on_startup = false\nanalytics.enabled = false\n"
    (home / ".codex" / "config.toml").write_text(quiet + "features.plugins = false\n")
    # Codex cannot set up its sandbox in a HOME under /tmp, and the model runs only ./step.
    flags = ["--json", "--strict-config", "--skip-git-repo-check", "--sandbox=danger-full-access"]
    ran = subprocess.run(
        [*command, "exec", *flags, "Run ./step."],
        **options | {"stdin": subprocess.DEVNULL, "capture_output": True, "timeout": PATIENCE_S},
        check=False,
    )
    events = [json.loads(line) for line in ran.stdout.splitlines()]
    assert events, ran.stderr
    return events


def answers(events):
    items = (event["item"] for event in events if event["type"] == "item.completed")
    return {item["text"].strip() for item in items if item["type"] == "agent_message"} - {""}


def thoughts(options):
    """Codex's JSON output leaves them out, and its record of the session has them."""
    [record] = Path(options["env"]["HOME"]).glob(".codex/sessions/**/*.jsonl")
    items = (json.loads(line)["payload"] for line in record.read_text().splitlines())
    return {item["content"][0]["text"].strip() for item in items if item.get("type") == "reasoning"}


@pytest.mark.parametrize(
    ("work", "overflows"), [(WORDS, False), (DIGITS, True)], ids=["words", "digits"]
)
def test_codex_calls_tools_and_carries_on_past_the_context(server, set_up, work, overflows):
    """It compacts in time where it can count, and otherwise when it gets our error."""
    command, options = set_up("codex", *work)
    before = server.for_metrics.metric("tsvllm_requests_total", status="400")
    events = run_codex(command, options)
    assert events[-1]["type"] == "turn.completed", events[-1]
    assert steps_run(options) > work[0]
    assert answers(events) == {"All done."}
    assert thoughts(options) == {"Pondering."}
    assert (server.for_metrics.metric("tsvllm_requests_total", status="400") > before) == overflows


def test_pi_calls_tools_and_compacts_when_the_context_is_full(set_up):
    command, options = set_up("pi", *WORDS)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    blocks, compactions = [], []
    with subprocess.Popen([*command, "--mode", "rpc"], **options, **pipes) as pi:
        watchdog = threading.Timer(PATIENCE_S, pi.kill)
        watchdog.start()
        print(json.dumps({"type": "prompt", "message": "Run ./step."}), file=pi.stdin, flush=True)
        for event in map(json.loads, pi.stdout):
            if event["type"] == "message_end" and event["message"]["role"] == "assistant":
                blocks += event["message"]["content"]
                if event["message"]["stopReason"] == "stop":
                    break
            elif event["type"] == "compaction_end":
                compactions.append(event)
                if not event["willRetry"]:
                    break
        watchdog.cancel()
        pi.kill()
    assert [(each["reason"], each["willRetry"]) for each in compactions] == [("overflow", True)]
    assert steps_run(options) > WORDS[0]
    assert {block.get("text", "").strip() for block in blocks} - {""} == {"All done."}
    assert {block.get("thinking", "").strip() for block in blocks} - {""} == {"Pondering."}
