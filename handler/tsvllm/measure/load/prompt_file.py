"""Reads the user's prompts: JSON Lines, or what editors and exports make of them."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tsvllm.config.text import read_text, typed
from tsvllm.errors import ConfigError
from tsvllm.measure.load.workload import Prompt

_LENGTH_KEYS = ("max_tokens", "max_completion_tokens", "output_tokens")
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")
_FORM = 'each line is a JSON object with "prompt" or "messages"'


def read_prompts(path: Path) -> list[Prompt]:
    prompts = []
    for line, value in json_values(path, _FORM):
        is_array = isinstance(value, list)
        for number, record in enumerate(value if is_array else [value], 1):
            where = f"{path}:{line}" + (f", item {number}" if is_array else "")
            prompts.append(_prompt(record, where))
    if not prompts:
        raise ConfigError(f"there is no prompt here; {_FORM}", where=str(path))
    return prompts


def json_values(path: Path, form: str) -> Iterator[tuple[int, Any]]:
    """Each JSON value with its first line. One may span lines, as after pretty-printing."""
    text, decoder = read_text(path.expanduser()), json.JSONDecoder(strict=False)
    line, counted, at = 1, 0, 0
    while (gap := _BETWEEN_RECORDS.match(text, at)) and gap.end() < len(text):
        line += text.count("\n", counted, gap.end())
        counted = gap.end()
        try:
            value, at = decoder.raw_decode(text, counted)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "too large or too deeply nested")
            raise ConfigError(f"not JSON ({reason}); {form}", where=f"{path}:{line}") from None
        yield line, value


def _prompt(record: Any, where: str) -> Prompt:
    if isinstance(record, str):
        record = {"prompt": record}
    if not isinstance(record, dict):
        raise ConfigError(_FORM, where=where)
    if isinstance(record.get("body"), dict):  # a line of an OpenAI batch file
        record = record["body"]
    fields = {
        re.sub(r"(?<=[a-z])(?=[A-Z])|[- ]", "_", key.strip()).lower(): value
        for key, value in record.items()
        if value is not None
    }
    return Prompt(_content(fields, where), _length(fields, where))


def _content(fields: dict[str, Any], where: str) -> str | list[Any]:
    if "prompt" in fields and "messages" in fields:
        raise ConfigError(f"{_FORM}, not both", where=where)
    if "prompt" not in fields and "messages" not in fields:
        found = ", ".join(map(repr, fields)) or "no key"
        raise ConfigError(f"{_FORM}; this one has {found}", where=where)
    if "prompt" in fields:
        if not isinstance(fields["prompt"], str) or not fields["prompt"]:
            raise ConfigError('"prompt" must be text, and not empty', where=where)
        return fields["prompt"]
    messages = fields["messages"]
    if not isinstance(messages, list):
        messages = [messages]
    if not messages or not all(isinstance(each, dict) and "role" in each for each in messages):
        raise ConfigError('"messages" must be a list of objects with a "role"', where=where)
    return messages


def _length(fields: dict[str, Any], where: str) -> int | None:
    for key in _LENGTH_KEYS:
        value = fields.get(key, "")
        if value == "":
            continue
        number = typed(value) if isinstance(value, str) else value
        if type(number) not in (int, float) or not number >= 1 or number % 1 != 0:
            raise ConfigError(f'"{key}" must be a whole number above 0, not {value!r}', where=where)
        return int(number)
    return None
