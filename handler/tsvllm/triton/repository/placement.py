"""TorchServe's workers and devices as Triton's instance groups, and back."""

from collections import Counter
from typing import Any

from tsvllm.config import Config

Group = dict[str, Any]
KEYS = ("minWorkers", "maxWorkers", "deviceIds", "deviceType")


def instance_groups(config: Config) -> tuple[list[Group], list[str]]:
    """One instance for each worker, and notes on the settings that Triton cannot express."""
    settings, workers, notes = config.torchserve, config.workers, []
    if settings.get("maxWorkers", workers) != workers:
        notes.append(f"maxWorkers: Triton runs a fixed number of instances, here {workers}")
    if settings.get("deviceType") == "cpu":
        notes.append("deviceType: under Triton, vLLM takes the device that it was built for")
        return [{"count": workers, "kind": "KIND_CPU"}], notes
    devices = settings.get("deviceIds")
    if devices and config.devices_per_worker == 1:
        counts = Counter(devices[worker % len(devices)] for worker in range(workers))
        return [{"count": n, "gpus": [gpu], "kind": "KIND_GPU"} for gpu, n in counts.items()], notes
    if devices:
        notes.append(
            "deviceIds: Triton cannot pin an instance to several GPUs; "
            "start it with CUDA_VISIBLE_DEVICES"
        )
    if workers > 1:
        advice = "" if config.devices_per_worker > 1 else "; set deviceIds to spread them"
        notes.append(f"minWorkers: all {workers} instances will take the same GPUs{advice}")
    return [{"count": workers, "kind": "KIND_MODEL"}], notes


def worker_settings(groups: list[Group]) -> tuple[dict[str, Any], list[str]]:
    """TorchServe's keys for these groups, and notes on what those keys cannot express."""
    workers, notes = 0, []
    pinned: Counter[int] = Counter()
    kinds = set()
    for group in groups or [{}]:
        count, gpus = max(1, group.get("count", 1)), group.get("gpus", [])
        kinds.add(kind := group.get("kind", "KIND_AUTO"))
        workers += count * max(1, len(gpus))
        pinned.update(dict.fromkeys(gpus, count))
        if kind in ("KIND_AUTO", "KIND_GPU") and not gpus:
            notes.append(
                f"instance_group: Triton starts {count} instance(s) on every GPU that it finds; "
                f"this gives {count} worker(s) in all, so raise minWorkers to use more GPUs"
            )
        unknown = sorted(set(group) - {"count", "gpus", "kind"})
        notes += [f"instance_group.{field} has no equivalent" for field in unknown]
    settings: dict[str, Any] = {"minWorkers": workers, "maxWorkers": workers}
    if kinds == {"KIND_CPU"}:
        settings["deviceType"] = "cpu"
        notes.append("instance_group: KIND_CPU became deviceType cpu; remove it to use a GPU")
    elif "KIND_CPU" in kinds:
        notes.append("instance_group: all workers use one kind of device, so KIND_CPU is left out")
    if pinned:
        settings["deviceIds"] = list(pinned)
        if len(set(pinned.values())) > 1 or pinned.total() != workers:
            notes.append("instance_group: the workers are spread evenly over deviceIds")
    return settings, notes
