"""Parses YAML into plain values, keeping each key's line and each scalar's spelling."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from tsvllm.config.text import read_text
from tsvllm.errors import ConfigError, KeyPath

_MAX_DEPTH = 32
_MAX_NODES = 100_000
_MERGE = "tag:yaml.org,2002:merge"
# Only here do `a-b` and `a_b` mean one key. Anywhere else, as under `custom`, names are the user's.
_SECTIONS: tuple[KeyPath, ...]
_SECTIONS = ((), ("handler",), ("handler", "limits"), ("handler", "vllm_engine_config"))
_SECTIONS += (("server",),)


class Scalar(str):
    """A value as it was spelt. YAML's own typing would turn the name `1.10` into 1.1."""

    quoted = False


@dataclass
class Document:
    path: Path
    values: dict[str, Any] = field(default_factory=dict)
    lines: dict[KeyPath, int] = field(default_factory=dict)


def plain_key(key: str) -> str:
    return key.strip().lstrip("-").replace("-", "_")


def read_document(path: Path) -> Document:
    return parse_document(path, read_text(path))


def parse_document(path: Path, text: str) -> Document:
    document = Document(path)
    try:
        nodes = [n for n in yaml.compose_all(text, yaml.SafeLoader) if not _is_null(n)]
    except yaml.YAMLError as error:
        raise _syntax_error(path, text, error) from None
    except RecursionError:
        raise ConfigError("values are nested too deeply", where=str(path)) from None
    if len(nodes) > 1:
        raise ConfigError("a second YAML document starts here", where=_where(path, nodes[1]))
    if nodes:
        if not isinstance(nodes[0], yaml.MappingNode):
            raise ConfigError("expected 'key: value' lines", where=_where(path, nodes[0]))
        document.values = _Builder(document).build(nodes[0], (), 0)
    return document


def _is_null(node: yaml.Node) -> bool:
    return bool(node.tag == "tag:yaml.org,2002:null")


def _where(path: Path, node: yaml.Node) -> str:
    return f"{path}:{node.start_mark.line + 1}"


def _syntax_error(path: Path, text: str, error: yaml.YAMLError) -> ConfigError:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        line = error.problem_mark.line
        problem = f"not valid YAML: {error.problem}"
        lines = text.split("\n")
        # YAML takes a no-break space after a colon as part of the key, and fails only a line
        # later. Pasted text often has one.
        pasted = [i for i, each in enumerate(lines[: line + 1]) if "\u00a0" in each.split("#")[0]]
        if pasted:
            line, problem = pasted[0], "this line holds a no-break space; use a plain one"
        elif "\t" in lines[min(line, len(lines) - 1)]:
            problem = "YAML does not allow a tab here; use spaces"
        elif "block" in str(error) or "mapping values" in str(error):
            problem += "; check this line's indentation, and quote a value that holds ': '"
    else:
        line = text.count("\n", 0, getattr(error, "position", 0))
        problem = "this line holds a control character"
    return ConfigError(problem, where=f"{path}:{line + 1}")


class _Builder:
    def __init__(self, document: Document) -> None:
        self.document = document
        self.count = 0

    def fail(self, problem: str, node: yaml.Node) -> ConfigError:
        return ConfigError(problem, where=_where(self.document.path, node))

    def build(self, node: yaml.Node, at: KeyPath, depth: int) -> Any:
        self.count += 1
        # With aliases that refer to each other, a short file can expand without end.
        if depth > _MAX_DEPTH or self.count > _MAX_NODES:
            raise self.fail("values are nested too deeply, or there are too many", node)
        if isinstance(node, yaml.MappingNode):
            return self.mapping(node, at, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            items = {(*at, str(index)): item for index, item in enumerate(node.value)}
            self.document.lines |= {key: item.start_mark.line + 1 for key, item in items.items()}
            return [self.build(item, key, depth + 1) for key, item in items.items()]
        if _is_null(node):
            return None
        scalar = Scalar(node.value)
        scalar.quoted = getattr(node, "style", None) is not None
        return scalar

    def mapping(self, node: yaml.MappingNode, at: KeyPath, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        first_lines: dict[str, int] = {}
        for key_node, value_node in node.value:
            if key_node.tag == _MERGE:
                sources = self.build(value_node, at, depth)
                for source in reversed(sources if isinstance(sources, list) else [sources]):
                    if not isinstance(source, dict):
                        raise self.fail("'<<' takes a mapping", key_node)
                    merged |= source
                continue
            if not isinstance(key_node, yaml.ScalarNode):
                raise self.fail("a key must be a plain name", key_node)
            key = plain_key(key_node.value)
            section = at[2:] if at[:1] == ("models",) and at[1:] else at  # of a server's file
            name = key if section in _SECTIONS else key_node.value
            if name in first_lines:
                problem = f"'{key_node.value}' is set twice; line {first_lines[name]} sets it too"
                raise self.fail(problem, key_node)
            first_lines[name] = self.document.lines[(*at, key)] = key_node.start_mark.line + 1
            own[key_node.value] = self.build(value_node, (*at, key), depth)
        return merged | own
