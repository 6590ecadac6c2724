"""Checks a batch's input file and orders its lines. Only each line's place stays in memory."""

import codecs
import json
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tsvllm.controller.batches.records import Problem

MAX_LINES = 50_000
_MAX_LINE_CHARACTERS = 64 * 1024 * 1024
_MAX_MODELS = 100
_MAX_PROBLEMS = 100
# The fields that make up a prompt, in the order in which a template lays them out.
_PROMPT_FIELDS = ("cache_salt", "tools", "system", "instructions", "messages", "prompt", "input")
# With these the reply would not be the whole result.
_DROPPED_FIELDS = ("stream", "stream_options", "background")
# Windows leaves a byte-order mark in each of several files that were joined, and Ctrl-Z at the end.
_BLANK = "\ufeff\x1a \t\r\n"


class Line(NamedTuple):
    offset: int
    size: int


@dataclass
class Plan:
    """What is left to do. A model's lines are in the order in which to send them."""

    total: int = 0
    lines_by_model: dict[str, list[Line]] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)


class _BadLine(Exception):
    """Its arguments are a code, a message and the field at fault."""


class InputFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("rb") as file:
            start = file.read(4)
        self._encoding = json.detect_encoding(start).removesuffix("-sig")
        if self._encoding in ("utf-16", "utf-32"):  # a line has no mark of its own
            self._encoding += "-le" if start.startswith(codecs.BOM_LE) else "-be"

    def _texts(self) -> Iterator[tuple[int, Line, str]]:
        """The number, the place and the text of each line that is not blank."""
        errors = "surrogateescape" if self._encoding == "utf-8" else "surrogatepass"
        with self._path.open(encoding=self._encoding, errors=errors, newline="") as file:
            offset = 0
            for number, text in enumerate(iter(lambda: file.readline(_MAX_LINE_CHARACTERS), ""), 1):
                size = len(text.encode(self._encoding, errors))
                if text.strip(_BLANK):
                    yield number, Line(offset, size), text
                offset += size

    def has_too_many_lines(self) -> bool:
        try:
            return any(count > MAX_LINES for count, _ in enumerate(self._texts(), 1))
        except UnicodeError:
            return False  # `plan` says so

    def requests(self) -> Iterator[dict[str, Any]]:
        """Each line that is a JSON object, in the file's order."""
        with suppress(UnicodeError):
            for _, _, text in self._texts():
                with suppress(_BadLine):
                    yield _parse(text)

    def plan(self, endpoint: str, done: frozenset[str] = frozenset()) -> Plan:
        """Leaves out the lines whose `custom_id` is in `done`."""
        plan, numbers = Plan(), dict[str, int]()
        keyed: dict[str, list[tuple[bytes, Line]]] = {}
        try:
            for number, line, text in self._texts():
                plan.total += 1
                try:
                    custom_id, body = _check(text, endpoint)
                    if (first := numbers.setdefault(custom_id, number)) != number:
                        problem = f"its custom_id is that of line {first}"
                        raise _BadLine("duplicate_custom_id", problem, "custom_id")
                    lines = keyed.setdefault(body.get("model") or "", [])
                    if len(keyed) > _MAX_MODELS:
                        problem = f"a batch may name {_MAX_MODELS} models at most"
                        raise _BadLine("too_many_models", problem, "body.model")
                    if custom_id not in done:
                        lines.append((_prefix_key(body), line))
                except _BadLine as error:
                    code, problem, param = error.args
                    plan.problems.append(Problem(code, f"Line {number}: {problem}.", number, param))
                if len(plan.problems) == _MAX_PROBLEMS:
                    break
        except UnicodeError:
            plan.problems.append(Problem("invalid_file", "The file is not text. Save it as UTF-8."))
        if not (plan.total or plan.problems):
            plan.problems.append(Problem("empty_file", "The file holds no request."))
        plan.lines_by_model = {m: [line for _, line in sorted(keyed[m])] for m in keyed}
        return plan

    def read(self, line: Line) -> tuple[str, bytes]:
        """The line's `custom_id`, and the body to send."""
        with self._path.open("rb", buffering=0) as file:
            file.seek(line.offset)
            request = json.loads(file.read(line.size).decode(self._encoding).strip(_BLANK))
        body = {name: v for name, v in request["body"].items() if name not in _DROPPED_FIELDS}
        return request["custom_id"], json.dumps(body, separators=(",", ":")).encode()


def _check(text: str, endpoint: str) -> tuple[str, dict[str, Any]]:
    request = _parse(text)
    custom_id, body = request.get("custom_id"), request.get("body")
    if not isinstance(custom_id, str) or not 0 < len(custom_id) <= 512 or not _is_text(custom_id):
        problem = "custom_id must be text in quotes, of 1 to 512 characters"
        raise _BadLine("invalid_custom_id", problem, "custom_id")
    if str(request.get("method", "POST")).upper() != "POST":
        raise _BadLine("invalid_method", "method must be POST", "method")
    if request.get("url", endpoint) != endpoint:
        raise _BadLine("mismatched_url", f"url must be the batch's endpoint, {endpoint}", "url")
    if not isinstance(body, dict):
        raise _BadLine("invalid_body", "body must be a JSON object", "body")
    if not isinstance(model := body.get("model") or "", str) or not _is_text(model):
        raise _BadLine("invalid_body", "the model must be a name", "body.model")
    return custom_id, body


def _parse(text: str) -> dict[str, Any]:
    if len(text) == _MAX_LINE_CHARACTERS:
        raise _BadLine("line_too_long", "it is longer than 64 MiB", None)
    if not _is_text(text):
        raise _BadLine("invalid_json_line", "it is not UTF-8 text; save the file as UTF-8", None)
    try:
        request = json.loads(text.strip(_BLANK))
    except (ValueError, RecursionError) as error:
        cause = str(error).replace("line 1 ", "").partition(" (char")[0]
        problem = f"it is not valid JSON ({cause}); each line must hold one whole request"
        raise _BadLine("invalid_json_line", problem, None) from None
    if not isinstance(request, dict):
        raise _BadLine("invalid_json_line", "it must be one JSON object, in braces", None)
    return request


def _is_text(text: str) -> bool:
    """False if it holds a byte that could not be decoded, or half of a UTF-16 pair."""
    return text.isascii() or text.encode(errors="replace").decode() == text


def _prefix_key(body: dict[str, Any]) -> bytes:
    """Sorts prompts that start alike next to each other, in a few bytes however long they are.

    It has a checksum for each piece of the prompt, and each piece is longer than the one before.
    """
    prompt = json.dumps([body.get(name) for name in _PROMPT_FIELDS], sort_keys=True).encode()
    key, start = bytearray(), 0
    while start < len(prompt):
        end = start + max(64, start // 8)
        key += zlib.crc32(prompt[start:end]).to_bytes(4, "big")
        start = end
    return bytes(key)
