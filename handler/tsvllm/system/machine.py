"""The devices that an engine could run on."""

import importlib.util
import os
import shutil
import subprocess
from dataclasses import dataclass

import psutil

GIB = 1024**3
_COLUMNS = "index,uuid,memory.total,memory.free,compute_cap,name"


@dataclass(frozen=True)
class Device:
    name: str
    total_bytes: int
    free_bytes: int
    # None for the CPU's memory.
    capability: float | None = None


def gpus() -> list[Device]:
    """NVIDIA's cards, in the order that an outer CUDA_VISIBLE_DEVICES gives them."""
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", f"--query-gpu={_COLUMNS}", "--format=csv,noheader,nounits"]
    listing = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    cards = {}
    for row in listing.splitlines():
        try:
            index, uuid, total, free, capability, name = row.split(", ", 5)
            cards[index, uuid] = Device(name, int(total) << 20, int(free) << 20, float(capability))
        except ValueError:  # a card with shared memory gives no sizes
            continue
    if (outer := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return list(cards.values())
    return [
        card
        for wanted in map(str.strip, outer.split(","))
        for (index, uuid), card in cards.items()
        if wanted == index or (wanted.startswith("GPU-") and uuid.startswith(wanted))
    ]


def cpu() -> Device:
    memory = psutil.virtual_memory()
    return Device("this machine's RAM", memory.total, memory.available)


def has_other_accelerator() -> bool:
    """Whether the engine will run on a device whose memory we cannot read."""
    has_npu_plugin = importlib.util.find_spec("vllm_rbln") is not None
    tools = ["rocm-smi", "xpu-smi"]
    if os.environ.get("CUDA_VISIBLE_DEVICES") != "" and not gpus():
        tools.append("nvidia-smi")
    return has_npu_plugin or any(map(shutil.which, tools))
