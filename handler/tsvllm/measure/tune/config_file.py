"""Writes the tuned config as an edit of the user's own file, so that its comments stay."""

import io
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.error import YAMLError

from tsvllm.config import ENGINE, Config, dump_config, load_config
from tsvllm.config.document import plain_key
from tsvllm.config.text import read_text
from tsvllm.config.treatments import SERVER
from tsvllm.errors import ConfigError
from tsvllm.measure import progress
from tsvllm.measure.report.results import write_whole
from tsvllm.measure.tune.levels import Level


def write_tuned(config: Config, choice: Level, output: Path) -> int:
    """Returns the `max_in_flight` that it wrote."""
    if output.resolve().parent != config.folder.resolve():
        config = config.with_full_paths()
    # Each worker keeps its own count, and TorchServe deals requests among them.
    limits = replace(config.limits, max_in_flight=max(1, choice.clients // config.workers))
    tuned = replace(config.with_engine(**choice.setting.options()), limits=limits)
    write_whole(output, _text_of(tuned))
    return limits.max_in_flight


def _text_of(wanted: Config) -> str:
    if wanted.source is not None:
        with suppress(ConfigError, YAMLError):
            text = _edited(read_text(wanted.source), wanted)
            if _load(text) == wanted:
                return text
        # As when an anchor gives the edited section to a second key as well.
        progress.say(f"{wanted.source} cannot be edited in place, so its comments are not kept")
    return dump_config(wanted)


def _load(text: str) -> Config:
    with tempfile.NamedTemporaryFile(suffix=".yaml") as file:
        Path(file.name).write_text(text, "utf-8")
        return load_config(Path(file.name), {}, {})


def _edited(text: str, wanted: Config) -> str:
    yaml, edited = YAML(), io.StringIO()
    yaml.preserve_quotes, yaml.width = True, 10_000
    root = next(document for document in yaml.load_all(text) if document)
    if ENGINE[0] in root:
        step = 2 if root[ENGINE[0]].fa.flow_style() else root[ENGINE[0]].lc.col
        yaml.indent(mapping=step, sequence=step + 2, offset=step)
    else:  # a `vllm serve --config` file has no place for `limits`, so its options move down
        for key in [key for key in root if plain_key(key) in SERVER]:
            progress.say(f"'{key}' is left out; give it to `tsvllm serve` as an option")
            del root[key]
        root = CommentedMap({ENGINE[0]: CommentedMap({ENGINE[1]: root})})
    _apply(root, _load(text).document(), wanted.document())
    yaml.dump(root, edited)
    return edited.getvalue()


def _apply(section: CommentedMap, old: dict[str, Any], new: dict[str, Any]) -> None:
    """Sets what differs between `old` and `new`, under the user's spelling of each key."""
    for key, value in new.items():
        if old.get(key) == value:
            continue
        spelled = next((x for x in section if plain_key(x) == plain_key(key)), key)
        if section.get(spelled) is None:  # at the end, it would part the next key from its comment
            section.insert(0, spelled, CommentedMap())
        if isinstance(value, dict) and isinstance(section[spelled], CommentedMap):
            _apply(section[spelled], old.get(key, {}), value)
        else:
            section[spelled] = value
