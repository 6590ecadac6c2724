"""Reads the user's prompts: JSON Lines, or what editors and exports make of them."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tsvllm.config.schema import Count
from tsvllm.config.text import read_text
from tsvllm.config.values import convert
from tsvllm.errors import ConfigError
from tsvllm.measure.load.workload import Prompt

_LENGTH_KEYS = ("max_tokens", "max_completion_tokens", "output_tokens")
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")
_FORM = 'each line is a JSON object with either "prompt" or "messages"'


def read_prompts(path: Path) -> list[Prompt]:
    prompts = []
    for line, value in json_values(path, _FORM):
        is_array = isinstance(value, list)
        for number, record in enumerate(value if is_array else [value], 1):
            try:
                prompts.append(_prompt(record))
            except ConfigError as error:
                where = f"{path}:{line}" + (f", item {number}" if is_array else "")
                raise ConfigError(error.problem, where=where) from None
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


def _prompt(record: Any) -> Prompt:
    if isinstance(record, str):
        record = {"prompt": record}
    if not isinstance(record, dict):
        raise ConfigError(_FORM)
    if isinstance(record.get("body"), dict):  # a line of an OpenAI batch file
        record = record["body"]
    # `maxTokens`, `max-tokens` and `Max tokens` all mean `max_tokens`.
    fields = {
        re.sub(r"(?<=[a-z])(?=[A-Z])|[- ]", "_", key.strip()).lower(): value
        for key, value in record.items()
        if value is not None
    }
    lengths = (convert(fields[x], Count, (x,)) for x in _LENGTH_KEYS if fields.get(x, "") != "")
    return Prompt(_content(fields), next(lengths, None))


def _content(fields: dict[str, Any]) -> str | list[Any]:
    if ("prompt" in fields) == ("messages" in fields):
        raise ConfigError(f"{_FORM}; this one has {', '.join(map(repr, fields)) or 'no key'}")
    if "prompt" in fields:
        if not isinstance(fields["prompt"], str) or not fields["prompt"]:
            raise ConfigError('"prompt" must be text, and not empty')
        return fields["prompt"]
    messages = fields["messages"] if isinstance(fields["messages"], list) else [fields["messages"]]
    if not messages or not all(isinstance(each, dict) and "role" in each for each in messages):
        raise ConfigError('"messages" must be a list of objects with a "role"')
    return messages
