"""Tries each of vLLM's parsers of one kind, and ranks those that pass."""

import logging
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal
from unittest import mock

from tsvllm.engine.parsers.samples import shared_length
from tsvllm.errors import TsvllmError

Kind = Literal["reasoning", "tool"]
_ADVICE = {
    "reasoning": "If the model thinks, pass --reasoning-parser NAME.",
    "tool": "For tools, pass --enable-auto-tool-choice --tool-call-parser NAME.",
}
_CHOSEN = {
    "reasoning": "which tells the model's thoughts from its answer{}. "
    "--reasoning-parser names another, and --reasoning-parser none gives the raw text.",
    "tool": "which reads the model's tool calls{}. --tool-call-parser names another.",
}


class NoParser(TsvllmError):
    def __init__(self, kind: Kind, reason: str) -> None:
        super().__init__(f"no {kind} parser was chosen: {reason}. {_ADVICE[kind]}")


@dataclass(frozen=True)
class Choice:
    kind: Kind
    parser: str
    others: list[str]  # these passed too
    is_a_tie: bool  # one of the others did just as well

    def __str__(self) -> str:
        names = ", ".join(self.others[:4]) + " and others" * (len(self.others) > 4)
        others = f" (and so can {names})" if names else ""
        return f"the {self.kind} parser is '{self.parser}', {_CHOSEN[self.kind].format(others)}"


def best_parser(
    kind: Kind, family: str, trial: Callable[[str], list[bool] | None]
) -> Choice | None:
    """`trial` tries a parser, and the one that does best is returned.

    It returns which optional tests the parser passed, the most important first. For a wrong parser
    it raises or returns None. A parser that is named after the model's `family` comes before any
    other that passes.
    """
    names: defaultdict[type, list[str]] = defaultdict(list)  # one parser can have several names
    merits = {}
    with unlogged():
        for name, parser in registered(kind):
            with suppress(Exception):
                if parser not in merits and (outcome := trial(name)) is not None:
                    merits[parser] = outcome
            if parser in merits:
                names[parser].append(name)

    def likeness(name: str) -> int:
        stem = re.split("[^a-z]", name)[0]
        return shared_length(name, family) if stem and family.startswith(stem) else 0

    def rank(parser: type) -> tuple[bool, list[bool], int, int]:
        """Last comes the number of its names, since a parser with many serves many models."""
        alike = max(map(likeness, names[parser]))
        return alike > 0, merits[parser], alike, len(names[parser])

    ranked = sorted(names, key=rank, reverse=True)
    if not ranked:
        return None
    best, *others = (min(names[parser], key=len) for parser in ranked)
    return Choice(kind, best, others, is_a_tie=bool(others) and rank(ranked[0]) == rank(ranked[1]))


def registered(kind: Kind) -> Iterator[tuple[str, Any]]:
    """Each parser's name and class, but for those that need a package which is not installed."""
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager

    manager = ToolParserManager if kind == "tool" else ReasoningParserManager
    for name in manager.list_registered():
        with suppress(ImportError):
            yield name, getattr(manager, f"get_{kind}_parser")(name)


@contextmanager
def unlogged() -> Iterator[None]:
    """Drops what this thread logs, since the wrong parsers log errors at what they are given."""
    thread, handle = threading.get_ident(), logging.Logger.handle

    def handle_others(logger: logging.Logger, record: logging.LogRecord) -> None:
        if record.thread != thread:
            handle(logger, record)

    with mock.patch.object(logging.Logger, "handle", handle_others):
        yield
