"""Checks a batch's input file and orders its requests. Only their offsets stay in memory."""

import base64
import codecs
import json
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tsvllm.controller.batches.records import ANY_ENDPOINT, MESSAGES, Problem

MAX_REQUESTS = 50_000
CHAT = "/v1/chat/completions"
_AUDIO = ("/v1/audio/transcriptions", "/v1/audio/translations")
ENDPOINTS = (
    *(CHAT, "/v1/completions", "/v1/embeddings", "/v1/responses", MESSAGES),
    *("/v1/score", "/v1/rerank", "/classify", "/pooling", *_AUDIO),
)
_MAX_LINE_CHARACTERS = 64 * 1024 * 1024
_MAX_MODELS = 100
_MAX_PROBLEMS = 100
# The fields that make up a prompt, in the order in which a template lays them out.
_PROMPT_FIELDS = ("cache_salt", "tools", "system", "instructions", "messages", "prompt", "input")
# These fields are dropped, since with them the reply would not be one complete result.
_DROPPED_FIELDS = ("stream", "stream_options", "background")
# Windows leaves a byte-order mark in each of several files that were joined, and Ctrl-Z at the end.
_BLANK = "\ufeff\x1a \t\r\n"


class Span(NamedTuple):
    """The bytes of one line of the file."""

    offset: int
    size: int


class BatchRequest(NamedTuple):
    custom_id: str
    url: str
    body: dict[str, Any]

    def encode(self) -> tuple[str, bytes]:
        """The content type and the body to send."""
        fields = {name: value for name, value in self.body.items() if name not in _DROPPED_FIELDS}
        if self.url not in _AUDIO:
            return "application/json", json.dumps(fields, separators=(",", ":")).encode()
        import httpx  # here, as it would slow the start of every command

        audio = _audio_in(fields.pop("file_url"))
        given = {
            f"{name}[]" if name == "timestamp_granularities" else name: value
            for name, value in fields.items()
            if value is not None and not isinstance(value, dict)
        }
        form = httpx.Request("POST", self.url, data=given, files={"file": audio})
        return form.headers["content-type"], form.read()


@dataclass
class Backlog:
    """The requests that have no result yet, in the order in which to send them."""

    total: int = 0  # this also counts the requests that have a result
    by_model: dict[str, list[Span]] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)


class _BadLine(Exception):
    """Its arguments are a code, a message and the field at fault."""


def find_endpoint(url: object) -> str | None:
    """Other services put other prefixes before the same routes, or none, so only the end counts."""
    path = "/" + str(url).partition("?")[0].strip(" /")
    return next((each for each in ENDPOINTS if path.endswith(each.removeprefix("/v1"))), None)


class InputFile:
    def __init__(self, path: Path, endpoint: str = ANY_ENDPOINT) -> None:
        self._path = path
        self._endpoint = endpoint
        with path.open("rb") as file:
            start = file.read(4)
        self._encoding = json.detect_encoding(start).removesuffix("-sig")
        if self._encoding in ("utf-16", "utf-32"):  # a line has no byte-order mark of its own
            self._encoding += "-le" if start.startswith(codecs.BOM_LE) else "-be"

    def _lines(self) -> Iterator[tuple[int, Span, str]]:
        """The number, the span and the text of each line that is not blank."""
        errors = "surrogateescape" if self._encoding == "utf-8" else "surrogatepass"
        with self._path.open(encoding=self._encoding, errors=errors, newline="") as file:
            offset = 0
            for number, text in enumerate(iter(lambda: file.readline(_MAX_LINE_CHARACTERS), ""), 1):
                size = len(text.encode(self._encoding, errors))
                if text.strip(_BLANK):
                    yield number, Span(offset, size), text
                offset += size

    def has_too_many_requests(self) -> bool:
        try:
            return any(count > MAX_REQUESTS for count, _ in enumerate(self._lines(), 1))
        except UnicodeError:
            return False  # `backlog` reports it

    def requests(self) -> Iterator[BatchRequest]:
        """In the file's order. Call it only if `backlog` finds no problem."""
        return (self._check(text) for _, _, text in self._lines())

    def read(self, span: Span) -> BatchRequest:
        with self._path.open("rb", buffering=0) as file:
            file.seek(span.offset)
            return self._check(file.read(span.size).decode(self._encoding))

    def backlog(self, done: frozenset[str] = frozenset()) -> Backlog:
        """Checks every line, and leaves out the requests whose `custom_id` is in `done`."""
        backlog, numbers = Backlog(), dict[str, int]()
        problems = backlog.problems
        keyed: dict[str, list[tuple[bytes, Span]]] = {}
        try:
            for number, span, text in self._lines():
                backlog.total += 1
                try:
                    custom_id, _, body = self._check(text)
                    if (first := numbers.setdefault(custom_id, number)) != number:
                        problem = f"its custom_id is that of line {first}"
                        raise _BadLine("duplicate_custom_id", problem, "custom_id")
                    spans = keyed.setdefault(body.get("model") or "", [])
                    if len(keyed) > _MAX_MODELS:
                        problem = f"a batch may name {_MAX_MODELS} models at most"
                        raise _BadLine("too_many_models", problem, "body.model")
                    if custom_id not in done:
                        spans.append((_prefix_key(body), span))
                except _BadLine as error:
                    code, problem, param = error.args
                    problems.append(Problem(code, f"Line {number}: {problem}.", number, param))
                if len(problems) == _MAX_PROBLEMS:
                    break
        except UnicodeError:
            problems.append(Problem("invalid_file", "The file is not text. Save it as UTF-8."))
        if not (backlog.total or problems):
            problems.append(Problem("empty_file", "The file holds no request."))
        backlog.by_model = {model: [span for _, span in sorted(keyed[model])] for model in keyed}
        return backlog

    def _check(self, text: str) -> BatchRequest:
        line = _parse(text)
        custom_id = line.get("custom_id")
        if not (isinstance(custom_id, str) and 0 < len(custom_id) <= 512 and _is_text(custom_id)):
            problem = "custom_id must be text in quotes, of 1 to 512 characters"
            raise _BadLine("invalid_custom_id", problem, "custom_id")
        if str(line.get("method") or "POST").strip().upper() != "POST":
            raise _BadLine("invalid_method", "method must be POST", "method")
        if "body" not in line and "params" in line:  # a request as Anthropic writes it
            line = {"url": MESSAGES, "body": line["params"]}
        url, body = self._check_url(line.get("url")), line.get("body")
        if not isinstance(body, dict):
            raise _BadLine("invalid_body", "body must be a JSON object", "body")
        if not isinstance(model := body.get("model") or "", str) or not _is_text(model):
            raise _BadLine("invalid_body", "the model must be a name", "body.model")
        if url in _AUDIO:
            _audio_in(body.get("file_url"))
        return BatchRequest(custom_id, url, body)

    def _check_url(self, url: object) -> str:
        if self._endpoint == ANY_ENDPOINT:
            if found := find_endpoint(url or CHAT):
                return found
            raise _BadLine("invalid_url", f"url must be one of {', '.join(ENDPOINTS)}", "url")
        if url and find_endpoint(url) != self._endpoint:
            problem = f"url must be the batch's endpoint, {self._endpoint}"
            advice = f"to mix several, make the endpoint '{ANY_ENDPOINT}'"
            raise _BadLine("mismatched_url", f"{problem}; {advice}", "url")
        return self._endpoint


def _parse(text: str) -> dict[str, Any]:
    if len(text) == _MAX_LINE_CHARACTERS:
        raise _BadLine("line_too_long", "it is longer than 64 MiB", None)
    if not _is_text(text):
        raise _BadLine("invalid_json_line", "it is not UTF-8 text; save the file as UTF-8", None)
    try:
        line = json.loads(text.strip(_BLANK))
    except (ValueError, RecursionError) as error:
        cause = str(error).replace("line 1 ", "").partition(" (char")[0]
        problem = f"it is not valid JSON ({cause}); each line must hold one whole request"
        raise _BadLine("invalid_json_line", problem, None) from None
    if not isinstance(line, dict):
        raise _BadLine("invalid_json_line", "it must be one JSON object, in braces", None)
    return line


def _audio_in(file_url: object) -> bytes:
    """`vllm run-batch` takes a transcription's audio as a URL, but the route takes a form."""
    kind, _, data = str(file_url).partition(";base64,")
    with suppress(ValueError):
        if kind.startswith("data:") and data:
            return base64.b64decode(data)
    problem = "file_url must be a data: URL in base64, since a batch downloads nothing"
    raise _BadLine("invalid_body", problem, "body.file_url")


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
