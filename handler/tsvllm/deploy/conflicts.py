"""Refuses models that cannot be on one server together."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from tsvllm.config import Config
from tsvllm.errors import ConfigError


def check(configs: list[Config], max_loaded: int, running: Sequence[Any] = ()) -> None:
    others = [model for model in running if model.default]
    names = Counter(name for c in configs for name in {c.name, *c.served_names, *c.adapters})
    names.update(name for model in others for name in {model.name, *model.names})
    for name, count in names.items():
        if count > 1:
            raise ConfigError(f"two models are named '{name}'; give each a served_model_name")
    on_demand = [config.on_demand for config in configs] + [model.on_demand for model in others]
    if 0 < max_loaded < (needed := on_demand.count(False) + any(on_demand)):
        raise ConfigError(
            f"--max-loaded is {max_loaded}, and these models need {needed} places, since one that "
            "is not on demand never gives up its own. Pass --on-demand, or set handler.on_demand."
        )
