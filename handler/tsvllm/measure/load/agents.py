"""The agent load: long conversations with tools, sent again with one more turn each time."""

import random
from typing import Any

from tsvllm.measure.load.workload import Body, Load, Prompt, Workload

_TURN_TOKENS = 32  # what the user adds in each turn
_HISTORY_MESSAGES = 21  # a system prompt, and ten exchanges


class Agents:
    """One conversation for each client of a load. Each is distinct from its first word.

    The replies in them are scripted, so that every server is asked the very same.
    """

    def __init__(self, workload: Workload, load: Load) -> None:
        assert load.clients and load.input_len
        self._workload = workload
        self._load = load
        self._rng = random.Random(f"{workload.seed} {load}")
        self._tools = [self._tool(number) for number in range(load.tools)]
        self._conversations = [self._history(load.input_len) for _ in range(load.clients)]

    def next_bodies(self, count: int) -> list[Body]:
        """The next turns of all conversations. Of n agents, agent i has every n-th, from i."""
        fields = {"ignore_eos": True} | ({"tools": self._tools} if self._tools else {})
        bodies = []
        for number in range(count):
            messages = self._conversations[number % len(self._conversations)]
            messages.append(self._message("user", _TURN_TOKENS))
            bodies.append(self._workload.body(Prompt(list(messages)), self._load, **fields))
            messages.append(self._message("assistant", self._load.output_len))
        return bodies

    def _history(self, tokens: int) -> list[dict[str, str]]:
        each, rest = divmod(tokens, _HISTORY_MESSAGES)
        roles = ["user", "assistant"] * (_HISTORY_MESSAGES // 2) if each else []
        return [self._message("system", each + rest), *(self._message(x, each) for x in roles)]

    def _message(self, role: str, tokens: int) -> dict[str, str]:
        return {"role": role, "content": self._text(tokens)}

    def _text(self, tokens: int) -> str:
        return self._workload.words.text(tokens, self._rng)

    def _tool(self, number: int) -> dict[str, Any]:
        kinds = {"path": "string", "query": "string", "limit": "integer"}
        properties = {name: {"type": kinds[name], "description": self._text(8)} for name in kinds}
        parameters = {"type": "object", "properties": properties, "required": ["path"]}
        function = {"name": f"tool_{number}", "description": self._text(24)}
        return {"type": "function", "function": function | {"parameters": parameters}}
