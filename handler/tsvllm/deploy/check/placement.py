"""Gives each model's workers their devices, and refuses memory shares that cannot fit."""

import sys
from collections.abc import Callable
from dataclasses import replace

from tsvllm.config import ENGINE, Config
from tsvllm.config.shape import read_shape
from tsvllm.engine.options import probe
from tsvllm.engine.options.releases import has_option
from tsvllm.errors import ConfigError
from tsvllm.system import machine
from tsvllm.system.machine import Device

_SHARE = "gpu_memory_utilization"
_CACHE_BYTES = "kv_cache_memory_bytes"
_FIXED_CACHE = {_CACHE_BYTES, "num_gpu_blocks_override"}
# An engine ends up a little below its share, so a sum this close to 1 may still start.
_SLACK = 0.02
Warn = Callable[[str], None]


def _print_warning(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)


def takes_what_is_free(config: Config) -> bool:
    """Whether the KV cache grows on demand, which makes the memory share only a ceiling.

    Otherwise the whole share must be free when the engine starts.
    """
    option = "enable_extensible_kv_cache"
    is_off = config.engine.get(option) is False or _CACHE_BYTES in config.engine
    return not is_off and has_option(option) and not machine.runs_on_cpu()


def share_of(config: Config) -> float:
    share = config.engine.get(_SHARE, 1.0 if takes_what_is_free(config) else 0.92)
    if type(share) not in (int, float) or not 0 < share <= 1:
        raise config.error(f"'{_SHARE}' must be above 0 and at most 1", *ENGINE, _SHARE)
    return float(share)


def place(configs: list[Config], gpus: list[Device], warn: Warn = _print_warning) -> list[Config]:
    """The configs with `deviceIds` filled in, each worker on the emptiest devices."""
    if not gpus and machine.runs_on_cpu():
        # On a CPU, vLLM goes by a share only if it is set and the cache's size is not.
        sharing = [c for c in configs if c.engine.keys() & {_SHARE, _CACHE_BYTES} == {_SHARE}]
        _check_shares("the memory", 0, [c for c in sharing for _ in range(c.workers)], warn)
        return configs
    # Asking vLLM for other accelerators takes seconds, so that is skipped for a single engine,
    # which needs no choice of device.
    if not gpus and sum(config.workers for config in configs) > 1:
        found = probe.platform()
        gpus = [Device(found.name)] * found.device_count
    if not gpus or (not gpus[0].capability and max(c.devices_taken for c in configs) > len(gpus)):
        return configs
    loads = [_in_use(gpu) for gpu in gpus]
    # Those that name their devices go first, so that the others fill in around them.
    order = sorted(
        range(len(configs)), key=lambda i: (not named_devices(configs[i]), configs[i].on_demand)
    )
    chosen = {index: _choose(configs[index], loads) for index in order}
    for number, gpu in enumerate(gpus):
        engines = [c for i, c in enumerate(configs) for card in chosen[i] if card == number]
        if gpu.total_bytes:
            _check_shares(f"GPU {number} ({gpu.name})", _in_use(gpu), engines, warn)
    return [
        replace(config, torchserve={"deviceIds": chosen[index]} | config.torchserve)
        if chosen[index] and not config.chooses_own_devices
        else config
        for index, config in enumerate(configs)
    ]


def _in_use(gpu: Device) -> float:
    return 1 - gpu.free_bytes / gpu.total_bytes if gpu.total_bytes else 0


def named_devices(config: Config) -> list[int]:
    """The visible devices that the config asks for by number."""
    if "device_ids" not in config.engine:
        return config.torchserve.get("deviceIds", [])
    words = str(config.engine["device_ids"]).split(",")
    return [int(word) for word in words if word.strip().isdigit()]


def _choose(config: Config, loads: list[float]) -> list[int]:
    """The devices of each worker in turn."""
    width, named = config.devices_taken, named_devices(config)
    by_uuid = config.chooses_own_devices and not named
    if config.uses_ray or by_uuid or config.torchserve.get("deviceType") == "cpu":
        return []
    key = (*ENGINE, "device_ids") if config.chooses_own_devices else ("deviceIds",)
    if any(not 0 <= index < len(loads) for index in named):
        problem = f"{key[-1]} count the {len(loads)} visible GPUs from 0, so {named} cannot be"
        raise config.error(problem, *key)
    if width > len(named or loads):
        problem = f"the engine needs {width} GPUs, and has {len(named or loads)}"
        raise config.error(problem, *ENGINE, "tensor_parallel_size")
    chosen: list[int] = []
    for worker in range(config.workers):
        if config.chooses_own_devices:
            cards = named[:width]
        elif named:
            cards = [named[(worker * width + rank) % len(named)] for rank in range(width)]
        else:
            cards = sorted(sorted(range(len(loads)), key=lambda i: round(loads[i], 1))[:width])
        for card in cards:
            loads[card] += share_of(config)
        chosen += cards
    return chosen


def _check_shares(device: str, in_use: float, engines: list[Config], warn: Warn) -> None:
    """Goes through the engines of one device in the order in which they start."""
    resident = [config for config in engines if not config.on_demand]
    for count, config in enumerate(resident):
        _check_start(device, in_use, resident[:count], config, warn)
    # On-demand models load one at a time. The memory in use now is not counted, since it may belong
    # to one of them, which would be evicted.
    for config in engines:
        if config.on_demand:
            _check_start(device, 0, resident, config, warn)


def _check_start(
    device: str, in_use: float, earlier: list[Config], config: Config, warn: Warn
) -> None:
    needs = share_of(config)
    if takes_what_is_free(config):
        needs = 2 * _SLACK if earlier else 0
    if in_use + sum(map(share_of, earlier)) + needs <= 1 + 1e-9:
        return
    claims = [("in use already", in_use)]
    claims += [(each.served_names[0], share_of(each)) for each in (*earlier, config)]
    listed = ", ".join(f"{who}: {share:.2f}" for who, share in claims if share >= 0.005)
    total = sum(share for _, share in claims)
    problem = f"the shares of {device} add up to {total:.2f} ({listed})"
    advice = f"Lower {_SHARE}, or pass --on-demand so that the models take turns."
    filled = sum(share_of(each) - _SLACK for each in earlier if _fills_its_share(each))
    if in_use + filled + needs > 1:
        raise ConfigError(f"{problem}. {advice if earlier else f'Lower {_SHARE}.'}")
    warn(f"{problem}. It starts only if the earlier ones take less than theirs. {advice}")


def _fills_its_share(config: Config) -> bool:
    """A decoder gives its KV cache all that its weights leave."""
    return not _FIXED_CACHE & config.engine.keys() and read_shape(config).is_decoder
