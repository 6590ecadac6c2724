"""Changes a YAML file that people also edit, completely or not at all.

Only the lines of the entry that changes are written again. A round trip of the whole file would
drop the comment that follows a deleted entry, and would indent every list alike.
"""

import fcntl
import io
import os
import re
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from tsvllm.config.document import Document, parse_document
from tsvllm.config.text import read_text, typed
from tsvllm.errors import ConfigError, TsvllmError

# Keys of mappings and indexes of lists, from the top of the file down.
Keys = Sequence[str | int]
_DELETED = object()


@contextmanager
def edit_yaml(path: Path, new_text: str | None = None) -> Iterator["Draft"]:
    """Locks the file, and saves the draft unless the block raises.

    With `new_text`, a missing or empty file starts as that, and only its owner can read it.
    """
    descriptor = os.open(path, os.O_RDWR | (os.O_CREAT if new_text else 0), 0o600)
    with os.fdopen(descriptor, "rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        before = read_text(path)
        draft = Draft(path, before or new_text or "")
        yield draft
        if draft.text != before:
            _overwrite(path, descriptor, draft.text)


def _overwrite(path: Path, descriptor: int, text: str) -> None:
    """In place, so that the file keeps its owner, its links, and its mount in a container."""
    before = path.read_bytes()
    data = text.replace("\n", "\r\n" if b"\r\n" in before else "\n").encode()
    try:
        # The file is first extended with blank lines, so that a full disk fails the write while the
        # text is still unchanged.
        _write_at(descriptor, b"\n" * (len(data) - len(before)), len(before))
        os.fsync(descriptor)
        _write_at(descriptor, data.ljust(len(before), b"\n"), 0)
    except OSError as error:
        os.ftruncate(descriptor, len(before))
        if path.read_bytes() != before:
            _write_at(descriptor, before, 0)
        raise TsvllmError(f"cannot write {path}: {error.strerror}. It is unchanged.") from None
    os.ftruncate(descriptor, len(data))
    os.fsync(descriptor)


def _write_at(descriptor: int, data: bytes, offset: int) -> None:
    while data:
        written = os.pwrite(descriptor, data, offset)
        data, offset = data[written:], offset + written


class Draft:
    """A file's text while it is edited.

    Check `document()` at the end, since a YAML alias can make one edit change other entries too.
    """

    def __init__(self, path: Path, text: str) -> None:
        self.path, self.text = path, text

    def document(self) -> Document:
        return parse_document(self.path, self.text)

    def set(self, keys: Keys, value: Any) -> None:
        """Makes the sections that are missing. The index after a list's last item appends."""
        try:
            self._descend(keys, value)
        except YAMLError as error:
            problem = f"{' '.join(str(error).split())}. Make this change by hand."
            raise ConfigError(problem, where=str(self.path)) from None

    def delete(self, keys: Keys) -> None:
        self.set(keys, _DELETED)

    def _descend(self, keys: Keys, value: Any) -> None:
        """Follows `keys` through the file's indented blocks, and rewrites the entry that it finds.

        At each depth, `start` and `end` bound the entry's lines, and `column` is its indentation.
        """
        lines = self.text.removesuffix("\n").split("\n")
        roots = [each for each in YAML(typ="safe").compose_all(self.text) if each.value != ""]
        if not roots:
            return self._splice(lines, len(lines), len(lines), _entry(keys, value, 0))
        node, end, column = roots[0], min(roots[0].end_mark.line + 1, len(lines)), -2
        if not node.flow_style and node.end_mark.index < len(self.text):
            end -= 1  # that line holds `...` or `---`
        for depth, key in enumerate(keys):
            if not node.value and depth:  # `key:`, `key: []` or `key: {}` becomes a block
                if node.end_mark.index > node.start_mark.index:
                    self._replace(node, "")
                entry = _entry(keys[depth:], value, column + 2)
                return self._splice(self.text.removesuffix("\n").split("\n"), end, end, entry)
            if isinstance(node, ScalarNode) or node.flow_style:
                return self._change_inline(node, keys[depth:], value)
            entries = _entries(node, lines)
            column = next(iter(entries.values()))[1]
            if key not in entries:
                end = _end_of_text(lines, end, column)
                return self._splice(lines, end, end, _entry(keys[depth:], value, column))
            start, _, node = entries[key]
            later = [line for line, _, _ in entries.values() if line > start]
            end = _end_of_text(lines, min(later, default=end), column)
        is_block = node.style in ("|", ">") if isinstance(node, ScalarNode) else not node.flow_style
        if isinstance(value, dict) and value and isinstance(node, MappingNode) and is_block:
            for inner, item in value.items():  # one by one, so that their comments stay
                self.set([*keys, inner], item)
            for unwanted in _entries(node, lines).keys() - value.keys():
                self.delete([*keys, unwanted])
        elif value is _DELETED or is_block or not node.value:
            entry = _entry(keys[-1:], value, column)
            if entry and (comment := re.search(r":(\s+#.*)", lines[start])):
                entry[0] += comment[1]
            if dash := lines[start][:column].rstrip():  # the first key of a list's item
                entry = [dash + entry[0][len(dash) :], *entry[1:]] if entry else [dash]
            self._splice(lines, start, end, entry)
        else:
            self._change_inline(node, (), value)

    def _splice(self, lines: list[str], start: int, end: int, new: list[str]) -> None:
        self.text = "\n".join([*lines[:start], *new, *lines[end:]]) + "\n"

    def _change_inline(self, node: Node, keys: Keys, value: Any) -> None:
        """Makes a change inside a plain value, or inside one in brackets, and rewrites that."""
        top = [_yaml().load(self.text[node.start_mark.index : node.end_mark.index])]
        section: Any = top
        *parents, key = 0, *keys
        for depth, parent in enumerate(parents):
            if (section.get(parent) if isinstance(section, dict) else section[parent]) is None:
                section[parent] = [] if isinstance(keys[depth], int) else {}
            section = section[parent]
        if value is _DELETED:
            with suppress(LookupError):
                del section[key]
        elif key == len(section):
            section.append(_quoted(value))
        else:
            section[key] = _quoted(value)
        # Only inside a mapping is every kind of value written with its own brackets.
        self._replace(node, _dump({"_": top[0]}, in_brackets=True).strip()[len("{_: ") : -1])

    def _replace(self, node: Node, text: str) -> None:
        before, after = self.text[: node.start_mark.index], self.text[node.end_mark.index :]
        self.text = (before if text else before.rstrip(" ")) + text + after


def _entries(node: Node, lines: list[str]) -> dict[str | int, tuple[int, int, Node]]:
    """The line, the column and the value of each entry of a block."""
    if isinstance(node, MappingNode):
        return {k.value: (k.start_mark.line, k.start_mark.column, v) for k, v in node.value}
    entries: dict[str | int, tuple[int, int, Node]] = {}
    for index, item in enumerate(node.value):
        line = item.start_mark.line
        while line and not re.match(r" *-", lines[line]):
            line -= 1
        entries[index] = (line, lines[line].find("-"), item)
    return entries


def _end_of_text(lines: list[str], end: int, column: int) -> int:
    """Steps back over the blank lines and the comments that lead to whatever comes next."""
    while end and re.match(rf"\s*$| {{0,{column}}}#", lines[end - 1]):
        end -= 1
    return end


def _entry(keys: Keys, value: Any, column: int) -> list[str]:
    """The lines of a new entry that holds `value` under `keys`."""
    if value is _DELETED:
        return []
    for key in reversed(keys):
        value = [value] if isinstance(key, int) else {key: value}
    text = textwrap.dedent(_dump(_quoted(value)))
    return [" " * column + line for line in text.removesuffix("\n").split("\n")]


def _quoted(value: Any) -> Any:
    """Quotes text that our loader, though not YAML, would take for a number or a boolean."""
    if isinstance(value, dict):
        return {key: _quoted(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_quoted(item) for item in value]
    if isinstance(value, str):
        is_plain = typed(value) is value and value.isprintable()
        return str(value) if is_plain else DoubleQuotedScalarString(value)
    return value


def _yaml() -> YAML:
    yaml = YAML()
    yaml.preserve_quotes, yaml.width = True, 10_000
    yaml.indent(mapping=2, sequence=4, offset=2)
    return yaml


def _dump(value: Any, in_brackets: bool = False) -> str:
    yaml, text = _yaml(), io.StringIO()
    yaml.default_flow_style = in_brackets
    yaml.dump(value, text)
    return text.getvalue()
