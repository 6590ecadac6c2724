"""What a model says when it calls tools, as its own chat template writes it."""

import argparse
import copy
import json
from itertools import takewhile
from operator import eq
from typing import Any

QUESTION = {"role": "user", "content": "What is the weather?"}
ANSWER = "It is sunny, and 3 degrees."
# One value of each kind that parsers tell apart.
ARGUMENTS = {"city": "São Paulo, Brazil", "days": 3, "metric": True, "hours": [6, 18]}
_TYPES: dict[str, dict[str, Any]] = {
    "city": {"type": "string"},
    "days": {"type": "integer"},
    "metric": {"type": "boolean"},
    "hours": {"type": "array", "items": {"type": "integer"}},
}
_SCHEMA = {
    "type": "object",
    "properties": {name: kind | {"description": name} for name, kind in _TYPES.items()},
    "required": list(_TYPES),
}
NAMES = ["get_weather", "get_forecast"]
TOOLS = [
    {"type": "function", "function": {"name": name, "description": name, "parameters": _SCHEMA}}
    for name in NAMES
]


class Samples:
    """Each is a list of token ids. `renderer` is vLLM's, and its template's errors are raised."""

    def __init__(self, renderer: Any, args: argparse.Namespace) -> None:
        from vllm.entrypoints.launchers.api_server.app_state import load_chat_template

        self._renderer, self._args = renderer, args
        self._template = load_chat_template(args.chat_template)
        self.prompt = self._encode(self._render([QUESTION]))
        self.answer = self._encode(ANSWER)
        answered = self._render([QUESTION, {"role": "assistant", "content": ANSWER}])
        self._before, _, self._after = answered.rpartition(ANSWER)

    def calls(self, names: list[str]) -> list[int]:
        """The assistant's turn, without what begins and ends every turn."""
        calls = [
            {"id": f"call0000{number}", "type": "function"}
            | {"function": {"name": name, "arguments": json.dumps(ARGUMENTS)}}
            for number, name in enumerate(names)
        ]
        turn = {"role": "assistant", "content": "", "tool_calls": calls}
        text = self._render([QUESTION, turn])
        tokens = self._encode(text.removeprefix(self._before))
        if not text.startswith(self._before):  # a call's turn begins in another way
            starts = (self._encode(self._before), self.prompt)
            tokens = tokens[max(_shared(tokens, start) for start in starts) :]
        tokens = tokens[: len(tokens) - _shared(tokens[::-1], self._encode(self._after)[::-1])]
        ends = self._renderer.model_config.try_get_generation_config().get("eos_token_id") or []
        ends = {self._renderer.tokenizer.eos_token_id, *(ends if type(ends) is list else [ends])}
        return tokens[: next((at for at, token in enumerate(tokens) if token in ends), None)]

    def _render(self, messages: list[Any]) -> str:
        from vllm.renderers import ChatParams

        variables = {"tools": TOOLS, "add_generation_prompt": len(messages) == 1, "tokenize": False}
        params = ChatParams(
            self._template,
            self._args.chat_template_content_format,
            (self._args.default_chat_template_kwargs or {}) | variables,
        )
        _, prompt = self._renderer.render_messages(copy.deepcopy(messages), params)
        return prompt.get("prompt") or self._renderer.tokenizer.decode(prompt["prompt_token_ids"])

    def _encode(self, text: str) -> list[int]:
        return self._renderer.tokenizer.encode(text, add_special_tokens=False)


def _shared(one: list[int], other: list[int]) -> int:
    return len(list(takewhile(bool, map(eq, one, other))))
