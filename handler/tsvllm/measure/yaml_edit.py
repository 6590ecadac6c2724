"""Writes a changed config as an edit of the user's own file, so that its comments stay."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from tsvllm.config import ENGINE, Config, dump_config, load_config
from tsvllm.config.document import plain_key
from tsvllm.config.schema import http_replacement
from tsvllm.config.text import read_text
from tsvllm.errors import ConfigError, KeyPath
from tsvllm.measure import progress


def config_text(wanted: Config) -> str:
    """Text that loads to `wanted`."""
    if wanted.source is None:
        return dump_config(wanted)
    with suppress(ConfigError, yaml.YAMLError):
        text = _in_our_form(read_text(wanted.source).rstrip("\n") + "\n")
        for key, value in _changes(_load(text).document(), wanted.document(), ()):
            text = _with_value(text, key, value)
        if _load(text) == wanted:
            return text
    # As when an anchor gives the value to a second key as well.
    progress.say(f"{wanted.source} cannot be edited in place, so its comments are not kept")
    return dump_config(wanted)


def _load(text: str) -> Config:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "config.yaml")
        path.write_text(text, "utf-8")
        return load_config(path)


def _changes(old: Any, new: dict[str, Any], at: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    for key, value in new.items():
        if isinstance(value, dict) and at != ENGINE:
            yield from _changes(old.get(key, {}), value, (*at, key))
        elif old.get(key) != value:
            yield (*at, key), value


def _root(text: str) -> yaml.MappingNode:
    documents = yaml.compose_all(text, yaml.SafeLoader)
    return next(node for node in documents if isinstance(node, yaml.MappingNode))


def _in_our_form(text: str) -> str:
    """A `vllm serve --config` file has no place for `limits`, so its options move down."""
    pairs = _root(text).value
    if any(key.value == ENGINE[0] for key, _ in pairs):
        return text
    lines = text.split("\n")[:-1]
    for key, value in pairs:
        if http_replacement(plain_key(key.value)):
            progress.say(f"'{key.value}' is commented out; give it to `tsvllm serve` as an option")
            for number in range(key.start_mark.line, text.count("\n", 0, _end(text, value))):
                lines[number] = f"# {lines[number]}"
    body = "".join(f"    {x}".rstrip() + "\n" for x in lines if x.strip() not in ("---", "..."))
    return f"{ENGINE[0]}:\n  {ENGINE[1]}:\n{body}"


def _end(text: str, node: yaml.Node) -> int:
    """Where the line after a value starts. A block's own end mark lies past the next comments."""
    while isinstance(node, yaml.CollectionNode) and not node.flow_style:
        node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
    return text.index("\n", node.end_mark.index - 1) + 1


def _with_value(text: str, key: KeyPath, value: Any) -> str:
    node: yaml.Node = _root(text)
    step = 2
    while key and isinstance(node, yaml.MappingNode):
        inner = next((v for k, v in node.value if plain_key(k.value) == plain_key(key[0])), None)
        if inner is None:
            return _with_new_key(text, node, key, value, step)
        if isinstance(inner, yaml.MappingNode) and not inner.flow_style:
            step = max(1, inner.start_mark.column - node.start_mark.column)
        node, key = inner, key[1:]
    start, end = node.start_mark.index, node.end_mark.index
    if isinstance(node, yaml.CollectionNode) and not node.flow_style:
        end = _end(text, node) - 1
    return text[:start] + " " * (start == end) + _flow(key, value) + text[end:]


def _with_new_key(text: str, section: yaml.MappingNode, key: KeyPath, value: Any, step: int) -> str:
    if section.flow_style:
        at = text.index("{", section.start_mark.index) + 1
        new = _flow(key, value)[1:-1] + ", " * bool(section.value)
    else:
        at = _end(text, section)
        indent = section.value[0][0].start_mark.column
        lines = [" " * (indent + step * depth) + f"{name}:" for depth, name in enumerate(key)]
        new = "\n".join(lines) + f" {_flow((), value)}\n"
    return text[:at] + new + text[at:]


def _flow(key: KeyPath, value: Any) -> str:
    """JSON, which is YAML on one line."""
    for name in reversed(key):
        value = {name: value}
    return json.dumps(value, ensure_ascii=False)
