"""`tsvllm connect`: prints a coding agent's config for a model of a running server."""

import argparse
import json
import re
import shlex
import sys
from dataclasses import dataclass
from typing import Any

from tsvllm.commands.client import Unreachable, add_client_flags, client_of
from tsvllm.commands.table import plain
from tsvllm.deploy import arguments
from tsvllm.errors import ConfigError

_KEY = "VLLM_API_KEY"
_MAX_OUTPUT_TOKENS = 32_000  # what most agents ask for when they are not told


@dataclass
class Target:
    url: str
    needs_key: bool
    model: str
    context: int | None
    reasons: bool
    fixes_effort: bool  # the model's preset says how hard to think, so the agent must not

    def limits(self, context: str, output: str) -> dict[str, int]:
        """The context's length and a reply's, under the agent's names for them."""
        if not self.context:
            return {}
        return {context: self.context, output: min(self.context // 4, _MAX_OUTPUT_TOKENS)}


def add_commands(commands: Any) -> None:
    summary = "Print a coding agent's config for a model of a running server."
    add = arguments.add_command(commands, "connect", _connect, summary, loads_model=False)
    add("agent", choices=AGENTS)
    add("model", nargs="?", metavar="MODEL", help="default: the first chat model that is ready")
    add("--max-model-len", type=int, metavar="N", help="default: the model's own context length")
    add_client_flags(add)


def _connect(args: argparse.Namespace) -> int:
    if args.max_model_len is not None and args.max_model_len < 4:
        raise ConfigError(f"a context of {args.max_model_len} tokens has no room for a reply")
    with client_of(args) as client:
        url = str(client.base_url.copy_with(userinfo=b"")).rstrip("/")
        reply = client.get("/ui/api/chat-model", params={"name": args.model or ""})
    try:
        target = Target(url, "authorization" in client.headers, **reply.json())
    except (ValueError, TypeError):
        raise Unreachable(f"{url} is no server of this tsvllm release") from None
    target.context = args.max_model_len or target.context
    write, file, command = AGENTS[args.agent]
    print(write(target), flush=True)
    notes = [f"Save this as {file}, or merge it into that file. Then run:"]
    notes += ["    " + command.replace("MODEL", shlex.quote(f"tsvllm/{target.model}"))]
    if target.needs_key:
        notes += [f"The agent reads your key from {_KEY}, so export that."]
    if not target.context:
        notes += ["The model's context length is unknown. Give --max-model-len to include it."]
    print("", *map(plain, notes), sep="\n", file=sys.stderr)
    return 0


def _codex(target: Target) -> str:
    lines = [f"model = {_quoted(target.model)}", 'model_provider = "tsvllm"']
    if limits := target.limits("context", "output"):
        lines += [f"model_context_window = {limits['context']}"]
        lines += [f"model_auto_compact_token_limit = {limits['context'] - limits['output']}"]
    lines += [f"show_raw_agent_reasoning = {json.dumps(target.reasons)}"]
    lines += ['web_search = "disabled"  # only OpenAI can run this tool', ""]
    lines += ["[model_providers.tsvllm]", 'name = "tsvllm"', 'wire_api = "responses"']
    lines += [f"base_url = {_quoted(target.url + '/v1')}"]
    if target.needs_key:  # Codex refuses to start if a variable that it is told of is not set
        lines += [f'env_key = "{_KEY}"']
    return "\n".join(lines)


def _claude(target: Target) -> str:
    # Claude Code asks for a model of one of these families for its subagents and its chores.
    families = (f"ANTHROPIC_DEFAULT_{each}_MODEL" for each in ("FABLE", "OPUS", "SONNET", "HAIKU"))
    limits = target.limits("CLAUDE_CODE_MAX_CONTEXT_TOKENS", "CLAUDE_CODE_MAX_OUTPUT_TOKENS")
    env = {"ANTHROPIC_BASE_URL": target.url}
    env |= dict.fromkeys(["ANTHROPIC_MODEL", *families], target.model)
    env |= {name: str(tokens) for name, tokens in limits.items()}
    config = {"apiKeyHelper": f'echo "${{{_KEY}:-none}}"', "alwaysThinkingEnabled": target.reasons}
    return json.dumps(config | {"env": env}, indent=2)


def _opencode(target: Target) -> str:
    model: dict[str, Any] = {"reasoning": target.reasons}
    if limits := target.limits("context", "output"):
        model["limit"] = limits
    options = {"baseURL": f"{target.url}/v1", "apiKey": f"{{env:{_KEY}}}"}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": options}
    providers = {"tsvllm": provider | {"models": {target.model: model}}}
    text = json.dumps({"model": f"tsvllm/{target.model}", "provider": providers}, indent=2)
    # opencode fills these marks in before it parses the file, even within a model's name.
    return re.sub(r'(?<!"apiKey": ")\{(?=env:|file:)', r"\\u007b", text)


def _pi(target: Target) -> str:
    model: dict[str, Any] = {"id": target.model, "reasoning": target.reasons}
    model |= target.limits("contextWindow", "maxTokens")
    if target.reasons:
        model["thinkingLevelMap"] = {"off": "none"}
        model["compat"] = {"supportsReasoningEffort": not target.fixes_effort}
    provider = {"baseUrl": f"{target.url}/v1", "api": "openai-completions", "apiKey": _KEY}
    return json.dumps({"providers": {"tsvllm": provider | {"models": [model]}}}, indent=2)


def _aider(target: Target) -> str:
    name = f"openai/{target.model}"
    lines = [f"model: {_quoted(name)}", f"openai-api-base: {_quoted(target.url + '/v1')}"]
    lines += ["show-model-warnings: false", f"# The key: export AIDER_OPENAI_API_KEY=${_KEY}"]
    if limits := target.limits("max_input_tokens", "max_output_tokens"):
        lines += [f"max-chat-history-tokens: {limits['max_output_tokens']}"]
        lines += [
            "# For a warning before files overflow, put this in ~/.aider.model.metadata.json:"
        ]
        lines += [f"# {json.dumps({name: limits})}"]
    return "\n".join(lines)


def _quoted(text: str) -> str:
    """A string of TOML or YAML. JSON's would not do, since they take no surrogate pairs."""
    return '"' + re.sub(r'["\\]|[^ -~]', lambda odd: f"\\U{ord(odd[0]):08x}", text) + '"'


# For each agent: what writes its config, where that goes, and the command that then uses it.
AGENTS = {
    "codex": (_codex, "~/.codex/tsvllm.config.toml", "codex --profile tsvllm"),
    "claude": (_claude, "~/.claude/tsvllm.json", "claude --settings ~/.claude/tsvllm.json"),
    "opencode": (_opencode, "~/.config/opencode/opencode.json", "opencode"),
    "pi": (_pi, "~/.pi/agent/models.json", "pi --model MODEL"),
    "aider": (_aider, "~/.aider.conf.yml", f"AIDER_OPENAI_API_KEY=${{{_KEY}:-none}} aider"),
}
