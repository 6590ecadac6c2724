"""Reading text files as editors save them, and values as people type them."""

import codecs
import difflib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tsvllm.errors import ConfigError

# UTF-32's little-endian mark starts with UTF-16's, so it goes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,30})")
_FLOAT = re.compile(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]{1,2})?")


def read_text(path: Path) -> str:
    """The file's text, with any byte-order mark gone and every line ending in a line feed."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    encoding = _encoding_of(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(
            "this is neither UTF-8 nor UTF-16 text; save the file as UTF-8", where=f"{path}:{line}"
        ) from None
    return re.sub(r"\r*\n|\r", "\n", text.lstrip("\ufeff")).rstrip("\x1a")


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"not valid JSON: {error}", where=str(path)) from None
    if not isinstance(values, dict):
        raise ConfigError("expected a JSON object", where=str(path))
    return values


def _encoding_of(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    if b"\0" in data[:200]:
        return "utf-16-le" if data[1:200:2].count(0) > data[:200:2].count(0) else "utf-16-be"
    return "utf-8"


def typed(text: str) -> Any:
    """The number or boolean that `text` spells, or else the text itself."""
    word = text.strip()
    if word.lower() in _BOOLEANS:
        return _BOOLEANS[word.lower()]
    if _INTEGER.fullmatch(word):
        return int(word)
    if _FLOAT.fullmatch(word):
        return float(word)
    return text


def nearest(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the choice most like `word`."""
    by_spelling = {choice.lower().replace("_", ""): choice for choice in choices}
    match = difflib.get_close_matches(word.lower().replace("_", ""), by_spelling, n=1, cutoff=0)
    return f"The nearest valid key is '{by_spelling[match[0]]}'." if match else ""
