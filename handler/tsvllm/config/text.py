"""Reading text files as editors save them, and values as people type them."""

import difflib
import io
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tsvllm.errors import ConfigError

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,30})")
_FLOAT = re.compile(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]{1,2})?")


def read_text(path: Path) -> str:
    """The file's text, read by JSON's and YAML's rule: it is in UTF-8, UTF-16 or UTF-32."""
    try:
        data = path.read_bytes()
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read().rstrip("\x1a")
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        problem = "this is neither UTF-8 nor UTF-16 text; save the file as UTF-8"
        raise ConfigError(problem, where=f"{path}:{line}") from None


def read_json_object(path: Path, **options: Any) -> dict[str, Any]:
    """The options are those of `json.loads`."""
    try:
        values = json.loads(read_text(path), **options)
    except json.JSONDecodeError as error:
        raise ConfigError(f"not valid JSON: {error.msg}", where=f"{path}:{error.lineno}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"not valid JSON: {error}", where=str(path)) from None
    if not isinstance(values, dict):
        raise ConfigError("expected a JSON object", where=str(path))
    return values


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


def size(value: object) -> int:
    """A count as vLLM's options spell it: 4096, 4k (1000) or 4K (1024). 0 if it is none."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT]?)", str(value))
    if not match:
        return 0
    power = " kmgt".index(match[2].lower() or " ")
    return int(float(match[1]) * (1024 if match[2].isupper() else 1000) ** power)


def nearest(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the choice most like `word`."""
    by_spelling = {choice.lower().replace("_", ""): choice for choice in choices}
    match = difflib.get_close_matches(word.lower().replace("_", ""), by_spelling, n=1, cutoff=0)
    return f"The nearest valid key is '{by_spelling[match[0]]}'." if match else ""
