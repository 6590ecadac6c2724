"""Refuses models that cannot be on one server together."""

from collections import Counter
from collections.abc import Collection

from tsvllm.config import Config
from tsvllm.errors import ConfigError


def check(configs: list[Config], max_loaded: int) -> None:
    names = Counter(name for config in configs for name in {config.name, *config.names})
    for name, count in names.items():
        if count > 1:
            raise ConfigError(f"two models are named '{name}'; give each a served_model_name")
    on_demand = [config.on_demand for config in configs if not config.remote]
    if 0 < max_loaded < (needed := on_demand.count(False) + any(on_demand)):
        raise ConfigError(
            f"--max-loaded is {max_loaded}, and these models need at least {needed}, since a "
            "model is evicted only if it is on demand. Pass --on-demand, or set handler.on_demand."
        )


def missing_fallbacks(configs: list[Config], names: Collection[str]) -> list[str]:
    """These are only warnings, since models are added and removed one at a time."""
    return [
        f"{config.served_names[0]} cannot fall back to '{name}', as no model has that name"
        for config in configs
        for name in config.fallbacks
        if name not in names
    ]
