"""Takes whatever an error's message quotes of a prompt or a reply out of it, so it can be stored.

Hooks, chat templates and other servers word their errors as they like, so no list of patterns
would do. The message is compared with the text itself.
"""

import json
import re
from collections.abc import Iterator

from tsvllm.engine import full_context
from tsvllm.redaction import HIDDEN

_MESSAGE_CHARS = 1000
# A search of this much text holds up the worker's streams for about a tenth of a second.
_SEARCHED_CHARS = 1_000_000
_TOO_LARGE = "(The message is not kept: the request is too large to search for what it may quote.)"
# These fields hold no prose, and messages are of little use without their values.
_NAMES = frozenset({"model", "role", "type", "tool_choice", "name", "required", "finish_reason"})
# Pydantic's `input`, unless vLLM has put its size there; and words with escaped bytes.
_ALWAYS = re.compile(
    r"""(?:(?<=, 'input': )(?!'<\w+ of \d)|(?<=,"input":)|(?<=, "input": )|(?<=input_value=)).+"""
    r"|\w*\\x[0-9a-f]{2}\w*"
)
_MEDIA = re.compile(r"data:[^,]*;base64,|[A-Za-z0-9+/]{1000}")  # only its start is searched
_ESCAPES = re.compile(r"\\*((?:\\u[0-9a-fA-F]{4})+)")
_WORD = re.compile(r"((?<!\\)[^\W_]+)")  # the n of an escaped newline is no part of a word
# Such a word may be in both the message and the text by chance.
_ORDINARY = re.compile(r"[A-Z]?[a-z]{1,12}|[A-Za-z0-9]{1,4}")
_MARKED = re.compile(r"\0(?:(?:\\\w|[\W_])*\0)?")


def without_quotes(message: str, *sources: object) -> str:
    """Hides what the message shares with the strings in `sources`, which may be nested.

    That is any three words in a row, any shorter string that it has whole, and any unusual word.
    """
    # The errors for a full context quote nothing, and their requests are the largest of all.
    if message.startswith(full_context.BEGINNINGS):
        return message[:_MESSAGE_CHARS]
    long_enough = (text for text in strings(*sources) if len(text) > 2)
    texts = {text[:_MESSAGE_CHARS] if _MEDIA.match(text) else text for text in long_enough}
    if sum(map(len, texts)) > _SEARCHED_CHARS:
        return _TOO_LARGE
    message = _ESCAPES.sub(lambda found: json.loads(f'"{found[1]}"'), message[:_MESSAGE_CHARS])
    parts = _WORD.split(_ALWAYS.sub("\0", message))
    words, everything = parts[1::2], "\n".join(texts)
    runs: set[tuple[str, ...]] = set()
    for text in texts:
        said = _WORD.findall(text.lower())
        runs.update(zip(said, said[1:], said[2:], strict=False) if said[2:] else [tuple(said)])
    for at, word in enumerate(words):
        if not _ORDINARY.fullmatch(word) and word in everything:
            parts[2 * at + 1] = "\0"
        for run in (words[at : at + length] for length in (1, 2, 3)):
            if tuple(map(str.lower, run)) in runs:
                parts[2 * at + 1 : 2 * (at + len(run)) : 2] = "\0" * len(run)
    return _MARKED.sub(HIDDEN, "".join(parts))[:_MESSAGE_CHARS]


def strings(*nested: object) -> Iterator[str]:
    values = list(nested)
    while values:
        value = values.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict):
            values += [item for name, item in value.items() if name not in _NAMES]
        elif isinstance(value, list):
            values += value
