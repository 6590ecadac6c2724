"""What `tune` reads from the user's config, and how it writes the tuned copy."""

import json
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tsvllm.config import ENGINE, Config, dump_config, load_config
from tsvllm.config.document import plain_key
from tsvllm.config.editing import Draft
from tsvllm.config.loader import load_document
from tsvllm.config.rbln import read_compiled
from tsvllm.config.text import read_text
from tsvllm.config.treatments import SERVER
from tsvllm.errors import ConfigError
from tsvllm.measure import progress
from tsvllm.measure.report.results import write_whole
from tsvllm.measure.tune.levels import Level, Setting
from tsvllm.measure.tune.search import LADDER, Space

Section = dict[str, Any]
_WIDE_SEQS = 256
_TOKENS = 2048


def space_of(config: Config, clients: Sequence[int] | None, requests: int | None) -> Space:
    """Where the search begins, and what it may try."""
    ladder = sorted(clients or [n for n in LADDER if n <= (requests or n)])
    folder = config.find(config.engine["model"])
    if folder and (compiled := read_compiled(folder)):
        sizes = compiled.settings
        fixed = Setting(sizes.get("max_num_seqs", 1), sizes.get("max_num_batched_tokens"))
        return Space(fixed, ladder, fixed=True)

    def own(key: str, default: int) -> int:
        value = config.engine.get(key)
        return value if type(value) is int and value > 0 else default

    seqs = ladder[-1] if clients else min(ladder[-1], max(_WIDE_SEQS, own("max_num_seqs", 1)))
    tokens = max(seqs, own("max_num_batched_tokens", _TOKENS))
    if config.engine.get("enable_chunked_prefill") is False:  # then a step must hold any prompt
        least = own("max_model_len", _TOKENS)
        return Space(Setting(seqs, max(least, tokens)), ladder, least_tokens=least)
    return Space(Setting(seqs, tokens), ladder)


def write_tuned(config: Config, choice: Level, output: Path) -> int:
    """Returns the `max_in_flight` that it wrote."""
    if output.resolve().parent != config.folder.resolve():
        config = config.with_full_paths()
    # The limit holds for each worker, and the requests are spread over all of them.
    limits = replace(config.limits, max_in_flight=max(1, choice.clients // config.workers))
    tuned = replace(config.with_engine(**choice.setting.options()), limits=limits)
    server: dict[str, Any] = {}
    text = _text_of(tuned)
    if config.source:
        load_config(config.source, {}, server)
    if server:  # a model's config has no place for these, and without them a server may be open
        text = f"server: {json.dumps(server)}\nmodels:\n  -\n{textwrap.indent(text, '    ')}"
    write_whole(output, text, like=config.source)  # it has the same secrets, so the same readers
    return limits.max_in_flight


def _text_of(wanted: Config) -> str:
    """An edit of the user's own file where that is possible, so that its comments stay."""
    if wanted.source is not None:
        with suppress(ConfigError):
            draft = Draft(wanted.source, read_text(wanted.source))
            if ENGINE[0] not in draft.document().values:
                _move_under_engine(draft)
            before = draft.document()
            old = load_document(before, {}, {}).document()
            for path, value in _changes(before.values, old, wanted.document()):
                draft.set(path, value)
            if load_document(draft.document(), {}, {}) == wanted:
                return draft.text
        # This happens when an anchor gives the edited section to a second key as well.
        progress.say(f"{wanted.source} cannot be edited in place, so its comments are not kept")
    return dump_config(wanted)


def _move_under_engine(draft: Draft) -> None:
    """A file for `vllm serve --config` has no place for `limits`, so it gets our sections."""
    for key in [key for key in draft.document().values if plain_key(key) in SERVER]:
        draft.delete([key])
    lines = [x for x in draft.text.splitlines(keepends=True) if x.rstrip() not in ("---", "...")]
    draft.text = f"{ENGINE[0]}:\n  {ENGINE[1]}:\n{textwrap.indent(''.join(lines), '    ')}"


def _changes(written: Any, old: Section, new: Section) -> Iterator[tuple[list[str], Any]]:
    """Each value that differs between `old` and `new`, with its path as the user has spelled it."""
    spellings = {plain_key(key): key for key in written or ()}
    for key, value in new.items():
        spelled = spellings.get(plain_key(key), key)
        if isinstance(value, dict) and old.get(key) != value:
            inner = _changes((written or {}).get(spelled), old.get(key, {}), value)
            yield from (([spelled, *path], item) for path, item in inner)
        elif old.get(key) != value:
            yield [spelled], value
