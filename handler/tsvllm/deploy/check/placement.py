"""Gives each model's workers their GPUs, and refuses memory shares that cannot fit."""

from dataclasses import replace

from tsvllm.config import ENGINE, Config
from tsvllm.errors import ConfigError
from tsvllm.system.machine import Device

DEFAULT_SHARE = 0.92  # vLLM's
_SHARE = "gpu_memory_utilization"


def share_of(config: Config, default: float = DEFAULT_SHARE) -> float:
    share = config.engine.get(_SHARE, default)
    if _SHARE in config.engine and (type(share) not in (int, float) or not 0 < share <= 1):
        raise config.error(f"'{_SHARE}' must be above 0 and at most 1", *ENGINE, _SHARE)
    return float(share)


def place(configs: list[Config], gpus: list[Device]) -> list[Config]:
    """The configs with `deviceIds` filled in, each worker on the emptiest cards."""
    if not gpus:
        # On a CPU, the share is of the RAM, and only if it is set.
        shares = [(c.served_names[0], share_of(c, 0)) for c in configs for _ in range(c.workers)]
        _check_fits("the memory", [claim for claim in shares if claim[1]])
        return configs
    claims = [[("in use already", 1 - gpu.free_bytes / gpu.total_bytes)] for gpu in gpus]
    # Those that name their cards go first, so that the others fill in around them.
    order = sorted(range(len(configs)), key=lambda i: "deviceIds" not in configs[i].torchserve)
    placed = {index: _place_one(configs[index], claims) for index in order}
    for index, gpu in enumerate(gpus):
        _check_fits(f"GPU {index} ({gpu.name})", claims[index])
    return [placed[index] for index in range(len(configs))]


def _place_one(config: Config, claims: list[list[tuple[str, float]]]) -> Config:
    if config.uses_ray or config.torchserve.get("deviceType") == "cpu":
        return config
    width, named = config.devices_per_worker, config.torchserve.get("deviceIds")
    if any(not 0 <= index < len(claims) for index in named or ()):
        problem = f"deviceIds count the {len(claims)} visible GPUs from 0, so {named} cannot be"
        raise config.error(problem, "deviceIds")
    if width > len(named or claims):
        problem = f"the engine needs {width} GPUs, and has {len(named or claims)}"
        raise config.error(problem, *ENGINE, "tensor_parallel_size")
    chosen: list[int] = []
    for worker in range(config.workers):
        if named:
            cards = [named[(worker * width + rank) % len(named)] for rank in range(width)]
        else:
            by_load = sorted(range(len(claims)), key=lambda i: round(_sum(claims[i]), 1))
            cards = sorted(by_load[:width])
        for card in cards:
            claims[card].append((config.served_names[0], share_of(config)))
        chosen += cards
    return replace(config, torchserve=config.torchserve | {"deviceIds": named or chosen})


def _sum(claims: list[tuple[str, float]]) -> float:
    return sum(share for _, share in claims)


def _check_fits(device: str, claims: list[tuple[str, float]]) -> None:
    if _sum(claims) > 1 + 1e-9:
        listed = ", ".join(f"{who}: {share:.2f}" for who, share in claims if share >= 0.005)
        raise ConfigError(
            f"the shares of {device} add up to {_sum(claims):.2f} ({listed}). "
            f"Lower {_SHARE}; unset, it is {DEFAULT_SHARE} on a GPU."
        )
