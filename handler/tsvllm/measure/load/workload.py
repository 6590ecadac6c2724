"""What to send: loads, and the request bodies that make them up."""

import random
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle
from typing import Any

Body = dict[str, Any]
AGENT = "agent"  # chats with tools, each of which is sent again with one more turn
TASKS = "tasks"  # agents that play traces, in which they pause and begin new conversations
ENDPOINTS = ("completions", "chat", AGENT, TASKS)
_AGENT_TURN_TOKENS = 32  # what the user adds in each turn
_AGENT_MESSAGES = 21  # at first: a system prompt, and ten exchanges

# Nearly every tokenizer spells each of these, after a space, with one token.
_WORDS = """
the of and to in is that it for was on are as with his they at be this from have or by one had not
but what all were when we there can an your which their said if do will each about how up out them
then she many some so these would other into has more her two like him see time could no make than
first been its who now people my made over did down only way find use may water long little very
after words called just where most know get through back much before go good new write our used me
man too any day same right look think also around another came come work three word must because
does part even place well such here take why things help put years different away again off went old
number great tell men say small every found still between name should home big give air line set own
under read last never us left end along while might next sound below saw something thought both few
those always show large often together asked house world going want school important until form food
keep children feet land side without boy once life enough took four head above kind began almost
""".split()  # noqa: SIM905


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


@dataclass(frozen=True)
class Load:
    """`clients` requests at a time; or, with `rate`, arrivals a second and `clients` as a cap."""

    clients: int | None
    input_len: int | None  # None: the prompts come from a file
    output_len: int
    requests: int  # 0: as many as `duration_s` allows
    rate: float | None = None
    endpoint: str = "completions"
    turn_away: bool = False  # an arrival at the cap is dropped, as `max_in_flight` drops it
    # The repr seeds the prompts and identifies a saved search, so later fields stay out of it.
    tools: int = field(default=0, repr=False)
    pause_s: float = field(default=0, repr=False)
    max_pause_s: float | None = field(default=None, repr=False)
    duration_s: float | None = field(default=None, repr=False)
    scale: float | None = field(default=None, repr=False)  # None: whatever fits the context

    @property
    def shape(self) -> str:
        scale = f", scale {self.scale:g}" if self.scale not in (None, 1) else ""
        scale += f", pauses up to {self.max_pause_s:g} s" if self.max_pause_s else ""
        if self.endpoint == TASKS and self.input_len is None:
            return f"trace{scale}"
        prompts = "file" if self.input_len is None else f"{self.input_len} in"
        tools = f", {counted(self.tools, 'tool')}" * (self.endpoint == AGENT)
        pauses = f", {self.pause_s:.3g} s pauses" * (self.endpoint == TASKS)
        return f"{self.endpoint}, {prompts}{tools}, {self.output_len} out{pauses}{scale}"

    @property
    def label(self) -> str:
        parts = [f"{self.rate:g}/s"] if self.rate else []
        if self.clients:
            parts.append(counted(self.clients, "client"))
        return ", ".join([*parts, self.shape])

    def warmup(self, requests: int | None) -> "Load | None":
        """The load that runs before this one, unmeasured. By default each client sends one."""
        if self.endpoint == AGENT:  # the first turn fills the prefix cache, and the second uses it
            requests = max(requests or 0, (2 if requests is None else 1) * (self.clients or 1))
        elif requests is None and self.endpoint != TASKS:  # traces begin with an empty cache
            requests = min(max(2, self.clients or 0), self.requests)
        clients = self.clients or requests
        return replace(self, requests=requests, rate=None, clients=clients) if requests else None


def default_requests(clients: int | None, rate: float | None = None) -> int:
    return max(16, round(20 * rate) if rate else 4 * (clients or 1))


@dataclass(frozen=True)
class Prompt:
    """A line of the user's file: text, or chat messages."""

    content: str | list[Any]
    max_tokens: int | None = None


@dataclass(frozen=True)
class Words:
    """Makes random text of a set length in tokens, without loading a tokenizer."""

    words: Sequence[str] = tuple(_WORDS)
    special_tokens: int = 0

    @classmethod
    def fitted(cls, count_tokens: Callable[[str], int | None]) -> "Words":
        """Keeps the words that are one token each to this server."""
        anchor = count_tokens(" the")
        if anchor is None:
            return cls()

        def single(words: Sequence[str]) -> list[str]:
            if count_tokens(" the " + " ".join(words)) == anchor + len(words):
                return list(words)
            half = len(words) // 2
            return single(words[:half]) + single(words[half:]) if half else []

        words = single(_WORDS)
        # With too few words, prompts would repeat. Results give the true lengths either way.
        return cls(words, anchor - 1) if len(words) >= 16 else cls()

    def text(self, tokens: int, rng: random.Random) -> str:
        return " " + " ".join(rng.choices(self.words, k=max(1, tokens)))


@dataclass(frozen=True)
class Workload:
    seed: int = 0
    prompts: Sequence[Prompt] = ()
    extra_body: Body = field(default_factory=dict)
    words: Words = Words()
    # Keeps a running server from answering out of what it cached in an earlier command.
    salt: str = field(default="", repr=False)
    is_transcript: bool = field(default=False, repr=False)  # each prompt extends the one before

    def fitted_to(self, count_tokens: Callable[[str], int | None]) -> "Workload":
        return self if self.prompts else replace(self, words=Words.fitted(count_tokens))

    def bodies(self, load: Load, draw: str) -> list[Body]:
        """Requests without a model name.

        `draw` names the run, as "round 2" does. The same seed, load and name give the same prompts.
        """
        rng = random.Random(f"{self.seed} {load} {draw}")
        if load.input_len is not None:
            tokens = load.input_len - self.words.special_tokens
            texts = (self.words.text(tokens, rng) for _ in range(load.requests))
            return [self.body(Prompt(text), load, ignore_eos=True) for text in texts]
        # Each pass over the file has a salt of its own: prompts share a prefix as they would in
        # service, but a repeated one finds nothing in the cache.
        salt = secrets.token_hex(8)
        size = len(self.prompts)
        return [
            self.body(self.prompts[n % size], load, cache_salt=f"{salt}-{n // size}")
            for n in range(load.requests)
        ]

    def agent_bodies(self, load: Load) -> Iterator[Body]:
        """The next turn of each client's conversation, round and round without end.

        The replies in the conversations are scripted, so that every server is asked the same.
        """
        assert load.clients and load.input_len
        rng = random.Random(f"{self.seed} {load}")

        def message(role: str, tokens: int) -> dict[str, str]:
            return {"role": role, "content": self.words.text(tokens, rng)}

        tools = [self._tool(f"tool_{number}", rng) for number in range(load.tools)]
        fields = {"ignore_eos": True} | ({"tools": tools} if tools else {})
        each, rest = divmod(load.input_len, _AGENT_MESSAGES)
        roles = ["user", "assistant"] * (_AGENT_MESSAGES // 2) if each else []
        conversations = [
            [message("system", each + rest), *(message(role, each) for role in roles)]
            for _ in range(load.clients)
        ]
        for messages in cycle(conversations):
            messages.append(message("user", _AGENT_TURN_TOKENS))
            yield self.body(Prompt(list(messages)), load, **fields)
            messages.append(message("assistant", load.output_len))

    def _tool(self, name: str, rng: random.Random) -> dict[str, Any]:
        kinds = {"path": "string", "query": "string", "limit": "integer"}
        properties = {x: {"type": kinds[x], "description": self.words.text(8, rng)} for x in kinds}
        parameters = {"type": "object", "properties": properties, "required": ["path"]}
        function = {"name": name, "description": self.words.text(24, rng), "parameters": parameters}
        return {"type": "function", "function": function}

    def body(self, prompt: Prompt, load: Load, **fields: Any) -> Body:
        length = prompt.max_tokens or load.output_len
        content = prompt.content
        if isinstance(content, str) and load.endpoint == "chat":
            content = [{"role": "user", "content": content}]
        if isinstance(content, str):
            fields |= {"prompt": content, "max_tokens": length}
        else:
            fields |= {"messages": content, "max_completion_tokens": length}
        return self.streamed(**fields)

    def streamed(self, **fields: Any) -> Body:
        fields = ({"cache_salt": self.salt} if self.salt else {}) | fields | self.extra_body
        return fields | {"stream": True, "stream_options": {"include_usage": True}}
