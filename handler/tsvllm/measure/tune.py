"""Sets up the search from a config, and turns its end into a verdict and a new config."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tsvllm.config import Config, dump_config
from tsvllm.config.rbln import compiled_settings
from tsvllm.measure.bench import setting_label
from tsvllm.measure.levels import Level, Setting
from tsvllm.measure.paths import anchored
from tsvllm.measure.results import write_whole
from tsvllm.measure.search import CONFIRM, LADDER, SEARCH, Search, Space
from tsvllm.measure.stats import Figures, middle
from tsvllm.measure.yaml_edit import config_text

_WIDE_SEQS = 256
_TOKENS = 2048


def space_of(config: Config, clients: Sequence[int] | None, requests: int | None) -> Space:
    ladder = sorted(clients or [n for n in LADDER if n <= (requests or n)])
    folder = config.find(config.engine["model"])
    if folder and (compiled := compiled_settings(folder)):
        fixed = Setting(compiled.get("max_num_seqs", 1), compiled.get("max_num_batched_tokens"))
        return Space(fixed, ladder, fixed=True)

    def own(key: str, default: int) -> int:
        value = config.engine.get(key)
        return value if type(value) is int and value > 0 else default

    seqs = ladder[-1] if clients else min(ladder[-1], max(_WIDE_SEQS, own("max_num_seqs", 1)))
    space = Space(Setting(seqs, max(seqs, own("max_num_batched_tokens", _TOKENS))), ladder)
    if config.engine.get("enable_chunked_prefill") is False:  # then a step must hold any prompt
        least = own("max_model_len", _TOKENS)
        tokens = max(least, space.first.max_num_batched_tokens or 0)
        return Space(Setting(seqs, tokens), ladder, least_tokens=least)
    return space


def fingerprint(config: Config, *more: Any) -> str:
    """Measurements are taken over only by a search whose fingerprint is the same."""
    return hashlib.sha256(ascii((dump_config(anchored(config)), more)).encode()).hexdigest()


def _entry(level: Level | None) -> Figures | None:
    if level is None:
        return None
    entry = {"setting": setting_label(level.setting.options()), "clients": level.clients}
    entry |= {key: middle(level.runs, key) for key in ("tokens_per_s", *vars(level.targets))}
    worst = level.worst
    return entry | {
        "runs": len(level.runs),
        "met": level.strain <= 1,
        "overload": level.overload and {key: level.overload[key] for key in vars(level.targets)},
        "worst_is_overload": worst is level.overload,
        "binding": level.binding,
        "worst": next(iter(worst["errors"])) if worst["failed"] else worst[level.binding],
    }


def verdict(search: Search) -> dict[str, Any]:
    choice, winner = search.choice, search.winner
    confirmed = list(search.levels[CONFIRM].values())
    nearest = min(confirmed, key=lambda x: x.targets.strain(x.worst)) if confirmed else winner
    return {
        "choice": _entry(choice),
        "beyond_choice": _entry(choice and search.limit(choice, CONFIRM)),
        "winner": _entry(winner),
        "beyond_winner": _entry(winner and search.limit(winner, SEARCH)),
        "nearest": None if choice else _entry(nearest),
        "best_by_setting": [_entry(search.best(setting)) for setting in search.settings()],
        "tie": search.tie,
        "out_of_time": search.out_of_time,
    }


def write_tuned(config: Config, choice: Level, output: Path) -> int:
    """Returns the `max_in_flight` that it wrote."""
    if output.resolve().parent != config.folder.resolve():
        config = anchored(config)
    # Each worker keeps its own count, and TorchServe deals requests among them.
    limits = replace(config.limits, max_in_flight=max(1, choice.clients // config.workers))
    tuned = replace(config.with_engine(**choice.setting.options()), limits=limits)
    write_whole(output, config_text(tuned))
    return limits.max_in_flight
