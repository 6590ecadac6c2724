"""`tsvllm chat`: a conversation in the terminal, or one answer to what is piped in."""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TextIO

from tsvllm.commands.client import add_client_flags, client_of
from tsvllm.commands.table import plain
from tsvllm.deploy import arguments
from tsvllm.errors import ConfigError, RequestError, TsvllmError

if TYPE_CHECKING:
    import httpx

_HELP = "Ctrl-C stops a reply, /clear starts afresh, and Ctrl-D or /bye leaves."
_CONTROL_CHARACTERS = dict.fromkeys({*range(0x20), *range(0x7F, 0xA0)} - {ord("\n"), ord("\t")})


def add_commands(commands: Any) -> None:
    summary = "Talk to a model of a running server, or have it answer what is piped in."
    add = arguments.add_command(commands, "chat", _chat, summary, loads_model=False)
    add("model", nargs="?", metavar="MODEL", help="default: the first chat model that is ready")
    add("--system", metavar="TEXT", help="a system prompt")
    add("--temperature", type=float, metavar="X", help="default: the model's own")
    add("--max-tokens", type=int, metavar="N", help="for each reply")
    add_client_flags(add)


def _chat(args: argparse.Namespace) -> int:
    with client_of(args) as client:
        conversation = _Conversation(client, args.model or _default_model(client), args)
        if sys.stdin.isatty():
            _talk(conversation)
        elif question := sys.stdin.buffer.read().decode("utf-8-sig", "replace").strip():
            conversation.ask(question)
        else:
            raise ConfigError("nothing was piped in, so there is nothing to answer")
    return 0


def _default_model(client: "httpx.Client") -> str:
    models = [model for model in client.get("/ui/api/models").json()["models"] if model["can_chat"]]
    if not models:
        raise TsvllmError("the server has no chat model that this key may use")
    return max(models, key=lambda model: model["state"] == "ready")["name"]


def _talk(conversation: "_Conversation") -> None:
    with suppress(ImportError):
        import readline  # noqa: F401 (it gives `input` a history and editing keys)
    _aside(f"Talking to {conversation.model}. {_HELP}\n")
    while True:
        try:
            line = input("\n> ").strip()
            if line in ("/bye", "/exit", "/quit"):
                return
            if line == "/clear":
                conversation.turns.clear()
            elif line in ("/help", "/?"):
                _aside(_HELP)
            elif line:
                _aside(conversation.ask(line))
        except EOFError:
            return print()
        except KeyboardInterrupt:
            print()
        except RequestError as error:
            print(f"tsvllm: {plain(str(error))}", file=sys.stderr)


class _Conversation:
    def __init__(self, client: "httpx.Client", model: str, args: argparse.Namespace) -> None:
        self.model = model
        self.turns: list[dict[str, str]] = []
        self._client = client
        self._system = [{"role": "system", "content": args.system}] if args.system else []
        given = {"temperature": args.temperature, "max_tokens": args.max_tokens}
        self._fields = {name: value for name, value in given.items() if value is not None}

    def ask(self, text: str) -> str:
        """Prints the reply as it comes, and returns a line on its speed."""
        question, reply = {"role": "user", "content": text}, _Reply()
        body = {"model": self.model, "messages": [*self._system, *self.turns, question]}
        try:
            for chunk in _stream(self._client, body | self._fields):
                reply.show(chunk)
        finally:
            reply.end_line()
            # Many chat templates refuse two questions in a row, so one with no answer is left out.
            if reply.answer:
                self.turns += [question, {"role": "assistant", "content": reply.answer}]
        return reply.timings()


def _stream(client: "httpx.Client", body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    path, headers = "/v1/chat/completions", {"content-type": "application/json"}
    with client.stream("POST", path, content=json.dumps(body), headers=headers) as reply:
        unfinished = b""
        for data in reply.iter_bytes():  # `iter_lines` would also break at U+2028 in a model's text
            *lines, unfinished = (unfinished + data).split(b"\n")
            for event in (line[len("data:") :] for line in lines if line.startswith(b"data:")):
                if event.strip() == b"[DONE]":
                    return
                if "error" in (chunk := json.loads(event)):
                    raise RequestError(chunk["error"]["message"], 500)
                yield chunk
    raise RequestError("the reply was cut short", 502)


class _Reply:
    """The answer goes to standard output, and any reasoning to standard error."""

    def __init__(self) -> None:
        self.answer = ""
        self._is_reasoning = False
        self._tokens = 0
        self._sent_at = time.monotonic()
        self._first_at = self._last_at = 0.0

    def show(self, chunk: dict[str, Any]) -> None:
        if usage := chunk.get("usage"):
            self._tokens = usage["completion_tokens"]
        for choice in chunk["choices"]:
            self._last_at = time.monotonic()
            self._first_at = self._first_at or self._last_at
            if reasoning := choice["delta"].get("reasoning"):
                self._is_reasoning = True
                _aside(reasoning)
            if content := choice["delta"].get("content"):
                self._end_reasoning()
                self.answer += content
                _write(content, sys.stdout)

    def end_line(self) -> None:
        self._end_reasoning()
        if self.answer and not self.answer.endswith("\n"):
            print()

    def timings(self) -> str:
        parts = [f"first token in {self._first_at - self._sent_at:.2f} s", f"{self._tokens} tokens"]
        if self._last_at > self._first_at:
            parts.append(f"{(self._tokens - 1) / (self._last_at - self._first_at):.1f} tokens/s")
        return f"({', '.join(parts)})\n"

    def _end_reasoning(self) -> None:
        if self._is_reasoning:
            self._is_reasoning = False
            _aside("\n")


def _aside(text: str) -> None:
    _write(text, sys.stderr, dim=True)


def _write(text: str, stream: TextIO, dim: bool = False) -> None:
    """Strips control characters from a model's text for a terminal, which would obey them."""
    if stream.isatty():
        text = text.translate(_CONTROL_CHARACTERS)
        text = f"\x1b[2m{text}\x1b[0m" if dim else text
    print(text, end="", file=stream, flush=True)
