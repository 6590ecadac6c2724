"""Sets up the search from a config, and turns its end into a verdict."""

import hashlib
from collections.abc import Sequence
from typing import Any

from tsvllm.config import Config, dump_config
from tsvllm.config.rbln import compiled_settings
from tsvllm.measure.bench.rounds import setting_label
from tsvllm.measure.load.stats import Figures, middle
from tsvllm.measure.tune.levels import Level, Setting
from tsvllm.measure.tune.search import CONFIRM, LADDER, SEARCH, Search, Space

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
    return hashlib.sha256(ascii((dump_config(config.with_full_paths()), more)).encode()).hexdigest()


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
